"""`inputs="local"` gives the result of one process on the ranks' batches joined."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.compare import (
    SLOW_CORES,
    assert_near,
    assert_same_gradients,
    assert_same_state,
    each_strategy,
    pair,
    rank,
)
from torch import nn

import shardplan as sp

COUNTS = [(2, 2, 2), (3, 1, 2), (0, 4, 1), (1, 0, 0)]


def mine(x, counts):
    return x.split(counts)[rank()]


def my_batch(batch, counts):
    return {name: mine(x, counts) for name, x in batch.items()}


def train_on_own_rows(name, strategy):
    model, batch = models.resnet() if name == "resnet" else models.gpt2(layers=1)
    parallel, plain = pair(model, my_batch(batch, (1, 0, 2)), inputs="local", strategy=strategy)
    for counts in COUNTS[1 : 3 if name == "resnet" else 4]:
        batch = (models.images if name == "resnet" else models.text)(sum(counts), 24)
        got, want = parallel(**my_batch(batch, counts)), plain(**batch)
        assert type(got) is type(want)
        assert_near(got.loss, want.loss)
        assert_near(got.logits.detach(), mine(want.logits, counts))
        got.loss.backward()
        want.loss.backward()
        assert_same_gradients(parallel, plain)
    assert_same_state(parallel, plain)


@each_strategy
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_unequal_and_empty_batches(ranks, name, strategy):
    ranks(3).run(train_on_own_rows, name, strategy)


def accumulated_in_place(y, labels):
    total, y = torch.zeros(()), y.clone()
    y.relu_()
    total += y.square().mean()
    total /= 7
    return total


def ctc(y, labels):
    scores, lengths = torch.stack([y, y.sin()], 1).transpose(0, 1).log_softmax(2), torch.ones_like(labels)
    return F.ctc_loss(scores, labels.clamp(min=1)[:, None], 2 * lengths, lengths) if len(y) else y.sum()


LOSSES = [
    accumulated_in_place,
    ctc,
    lambda y, labels: -(y / 0.07).log_softmax(-1)[torch.arange(len(y)), labels.clamp(min=0)].mean(),
    lambda y, labels: ((y - torch.arange(5.0)).abs() * (labels > 0)[:, None]).sum(),
    lambda y, labels: F.binary_cross_entropy_with_logits(y[:, :1].squeeze(1), (labels > 0).float()),
    lambda y, labels: F.cross_entropy(y, labels),
    lambda y, labels: nn.CrossEntropyLoss(torch.arange(1.0, 6), label_smoothing=0.1)(y, labels) / 8,
    lambda y, labels: 0.3 * F.mse_loss(y, torch.ones_like(y)) + F.cross_entropy(y, labels, reduction="sum"),
    lambda y, labels: y.square().mean(1).mean(),
    lambda y, labels: y.square().mean(0).sum(),
    lambda y, labels: y[labels > 1].mean() + y.sin().sum(),
    lambda y, labels: F.kl_div(y.log_softmax(1), torch.full_like(y, 0.2), reduction="batchmean"),
]


def take_losses_outside(strategy):
    parallel, plain = pair(
        nn.Sequential(nn.Linear(4, 5), nn.Tanh()), torch.ones(2, 4), inputs="local", strategy=strategy
    )
    for counts in COUNTS:
        x, labels = torch.randn(sum(counts), 4), torch.tensor([3, -100, 0, 4, -100, 2])[: sum(counts)]
        for loss in LOSSES:
            rows = mine(x, counts).clone().requires_grad_(), x.clone().requires_grad_()
            for model, each, targets in zip((parallel, plain), rows, (mine(labels, counts), labels), strict=True):
                model.zero_grad()
                (loss(model(each), targets) + model[0].weight.square().sum()).backward()
            assert_same_gradients(parallel, plain)
            assert_near(rows[0].grad, mine(rows[1].grad, counts))


@each_strategy
def test_sums_and_means_outside_the_model_have_the_global_gradient(ranks, strategy):
    ranks(3).run(take_losses_outside, strategy)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, grad):
        return grad + grad


def centered_through_a_view(y, labels):
    y.view(-1).sub_(y.detach().mean())
    return y.square().mean()


def stored(y, labels):
    table = torch.zeros(y.shape)
    table[:] = y
    return table.square().mean()


UNPROVEN = {
    "a sum times 1 / len": lambda y, labels: F.cross_entropy(y, labels, reduction="sum") * (1 / max(len(labels), 1)),
    "a sum over len": lambda y, labels: y.sum() / len(y),
    "rows over len": lambda y, labels: (y / max(len(y), 1)).sum(),
    "rows over a count": lambda y, labels: (y / (labels >= 0).sum()).sum(),
    "a mean times len": lambda y, labels: y.mean() * len(labels),
    "a masked mean": lambda y, labels: (y[:, 0] * (labels > 0)).sum() / (labels > 0).sum(),
    "the root of a mean": lambda y, labels: y.square().mean().sqrt(),
    "a product of means": lambda y, labels: y.mean() * y.square().mean(),
    "a norm": lambda y, labels: torch.norm(y),
    "in-batch negatives": lambda y, labels: F.cross_entropy(y @ y.T, torch.arange(len(y))),
    "pairs by broadcasting": lambda y, labels: (y[:, None] - y).square().mean(),
    "labels that broadcast": lambda y, labels: (y[:, :1] - (labels + rank())).square().mean(),
    "a plain module": lambda y, labels: nn.Linear(5, 2)(y).mean(),
    "a plain module on detached rows": lambda y, labels: nn.Linear(5, 2)(y.detach()).mean(),
    "a plain parameter": lambda y, labels: (y * nn.Parameter(torch.ones(5))).mean(),
    "centering": lambda y, labels: (y - y.mean(0)).square().mean(),
    "centering, detached": lambda y, labels: (y - y.detach().mean(0).expand_as(y)).square().mean(),
    "centering by a number": lambda y, labels: (y - y.mean().item()).square().mean(),
    "centering through a view": centered_through_a_view,
    "batch norm": lambda y, labels: F.batch_norm(y, None, None, training=True).sin().mean(),
    "a softmax over rows": lambda y, labels: y.softmax(0).square().sum(),
    "a softmax over transposed rows": lambda y, labels: y.transpose(0, 1).softmax(1).square().sum(),
    "a softmax over flat rows": lambda y, labels: y.view(1, 5 * len(y)).softmax(1).square().sum(),
    "the first row": lambda y, labels: y[:1].sum(),
    "a custom Function": lambda y, labels: Doubled.apply(y).mean(),
    "a write to a plain tensor": stored,
    "a factor that differs by rank": lambda y, labels: y.mean() * (7 + rank()),
}


def refuse_unproven_losses(counts):
    model, plain = pair(nn.Sequential(nn.Linear(6, 5)), torch.ones(2, 6), inputs="local", strategy="data")
    x, labels = torch.randn(sum(counts), 6), torch.randint(5, (sum(counts),))
    own, own_labels = mine(x, counts), mine(labels, counts)
    for name, loss in UNPROVEN.items():
        losses = [loss(model(own), own_labels), loss(model(own), own_labels) if len(own) else model(own).sum()]
        for each in losses:
            with pytest.raises(sp.ShardplanError, match=r"(?s)only this rank's rows.*x, y = shardplan.join"):
                each.backward()
                raise AssertionError(f"{name} was let through")
        assert all(p.grad is None for p in model.parameters()), name
    with pytest.raises(sp.ShardplanError, match=r"matmul at .*test_local_inputs.py:\d+ \(`\(model"):
        (model(own) @ model[0].weight).sum().backward()
    with pytest.raises(sp.ShardplanError, match="only this rank's rows"):
        torch.autograd.grad(model(own).sum() / 3, list(model.parameters()))

    F.cross_entropy(model(own), own_labels).backward()
    F.cross_entropy(plain(x), labels).backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("counts", [(4, 4), (3, 0, 2)], ids=str)
def test_a_gradient_that_is_not_proven_is_an_error_on_every_rank(ranks, counts):
    ranks(len(counts)).run(refuse_unproven_losses, counts)


def log_beside_the_loss():
    counts, x, labels = (3, 0, 2), torch.randn(5, 4), torch.randint(4, (5,))
    own, own_labels = mine(x, counts), mine(labels, counts)
    model, plain = pair(nn.Sequential(nn.Linear(4, 4)), own, inputs="local", strategy="tensor")
    y, want = model(own), mine(plain(x), counts).detach()
    assert_near((y @ y.T).detach(), want @ want.T)
    assert_near((y @ model[0].weight).detach(), want @ plain[0].weight.detach())
    assert (y.argmax(1) == own_labels).sum().item() == (want.argmax(1) == own_labels).sum().item()
    assert f"{y.sum() / 3:.3f}" == f"{want.sum() / 3:.3f}"
    assert torch.equal(pickle.loads(pickle.dumps(y.detach())), y)
    y.retain_grad()
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(F.cross_entropy(y, own_labels) if len(own) else y.sum()).backward()
    (8 * F.cross_entropy(plain(x), labels)).backward()
    assert_same_gradients(model, plain)
    assert y.grad.shape == y.shape
    with pytest.raises(sp.ShardplanError, match="must call a submodule alike"):
        model[0](own)
    with torch.no_grad():
        assert type(model(own)) is torch.Tensor


def test_metrics_are_free_and_a_rank_without_rows_may_take_another_loss(ranks):
    ranks(3).run(log_beside_the_loss)


def chain_two_models():
    counts, x = (1, 4), torch.randn(5, 4)
    first, second = (pair(nn.Linear(4, 4), x, inputs="local", strategy=each) for each in ("data", "tensor"))
    for index, rows in enumerate((mine(x, counts), x)):
        second[index](first[index](rows).tanh()).square().mean().backward()
    assert_same_gradients(*first)
    assert_same_gradients(*second)

    model, plain = first
    for each, rows in ((model, sp.join(mine(x, counts))), (plain, x)):
        y = each(rows)
        ((y @ y.T).sum() / len(y)).backward()
    assert_same_gradients(model, plain)


def test_rows_may_go_to_another_model_and_a_joined_batch_stays_global(ranks):
    ranks(2).run(chain_two_models)


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.tanh() if y.square().sum() > 0 else y


def branch_on_values():
    counts, x = (0, 3, 1, 2), torch.randn(6, 4)
    own = mine(x, counts)
    parallel, plain = pair(Branching(4, 4), own, inputs="local", strategy="data", mesh=sp.Mesh((2, 2)))
    y = parallel(own)
    assert_near(y.detach(), mine(plain(x), counts).detach())
    y.square().mean().backward()
    plain(x).square().mean().backward()
    assert_same_gradients(parallel, plain)


def test_own_rows_of_a_model_that_branches_on_values_on_two_axes(ranks):
    ranks(4).run(branch_on_values)


def scale_the_models_loss():
    model, batch = models.gpt2(layers=1)
    own = my_batch(batch, (1, 2))
    parallel, plain = pair(model, own, inputs="local", strategy="data")
    with pytest.raises(sp.ShardplanError, match="the model's own loss, with a number or a shape that differs"):
        (parallel(**own).loss * len(own["labels"])).backward()
    for each, rows in ((parallel, own), (plain, batch)):
        output = each(**rows)
        shifted = F.cross_entropy(output.logits[:, :-1].reshape(-1, models.VOCABULARY), rows["labels"][:, 1:].flatten())
        (output.loss / 2 + shifted).backward()
    assert_same_gradients(parallel, plain)


def test_the_models_own_loss_must_be_scaled_alike(ranks):
    ranks(2).run(scale_the_models_loss)


def pass_ragged_batches():
    model, _ = pair(Masked(4, 2), (torch.ones(2, 4), torch.ones(4)), inputs="local")
    x = torch.ones(2, 4)
    for ragged in (torch.ones(3 + rank(), 4), [{"boxes": x}, {"boxes": x}], [x, x], ["a"] * (1 + rank())):
        with pytest.raises(sp.ShardplanError, match=r"shardplan\.join"):
            model(x, ragged)

    offsets = torch.tensor([0, 1])
    bags, _ = pair(nn.EmbeddingBag(9, 4), (torch.arange(2), offsets), inputs="local")
    for length in (2, 5):
        with pytest.raises(sp.ShardplanError, match=r"offsets of an EmbeddingBag.*\n.*shardplan.join"):
            bags(torch.arange(length) + rank(), offsets)


def test_a_ragged_batch_is_sent_to_join(ranks):
    ranks(2).run(pass_ragged_batches)


def generate_from_own_rows():
    model, batch = models.gpt2(layers=1, initializer_range=1.0)
    counts, prompts = (1, 0, 2), batch["input_ids"]
    parallel, plain = pair(model.eval(), mine(prompts, counts), inputs="local", strategy="tensor")
    first = plain.generate(prompts, max_new_tokens=1)[:, -1]
    assert first[0] not in first[1:]
    settings = {"max_new_tokens": 4, "eos_token_id": int(first[0]), "pad_token_id": 0}  # Rank 0's row ends at once.
    want = plain.generate(prompts, **settings)
    assert want.shape[1] > prompts.shape[1] + 1
    for each in (parallel, copy.deepcopy(parallel)):
        assert torch.equal(each.generate(mine(prompts, counts), **settings), mine(want, counts))
    settings |= {"num_beams": 2, "num_return_sequences": 2}
    want = plain.generate(prompts, **settings)
    assert torch.equal(parallel.generate(mine(prompts, counts), **settings), mine(want, (2, 0, 4)))
    with pytest.raises(sp.ShardplanError, match="Pad the prompts of all ranks to one length"):
        parallel.generate(prompts[:, rank() :], **settings)


def test_generate_runs_until_the_rows_of_all_ranks_have_ended(ranks):
    ranks(3).run(generate_from_own_rows)


def pad():
    model, batch = models.gpt2()
    short = my_batch(batch, (1, 1, 1))
    short = {name: x[:, : int(short["attention_mask"].sum())] for name, x in short.items()}
    advice = r"argument input_ids has the shapes \[\(1, 7\), \(1, 4\), \(1, 7\)\].*padding={.*'labels': -100}"
    with pytest.raises(sp.ShardplanError, match=advice):
        sp.parallelize(model, short, inputs="local")
    settings = {"inputs": "local", "padding": {"input_ids": 0, "attention_mask": 0, "labels": -100}}
    sp.verify(model, short, machine=SLOW_CORES, **settings)
    parallel, plain = pair(model, short, **settings)
    batch["labels"][1, 4] = -100
    parallel(**short).loss.backward()
    plain(**batch).loss.backward()
    assert_same_gradients(parallel, plain)


def test_lengths_that_differ_are_padded_or_refused(ranks):
    ranks(3).run(pad)


class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x * mask)


def pass_a_shared_tensor():
    x, mask = torch.randn(5, 4), torch.randn(4)
    parallel, plain = pair(Masked(4, 2), (mine(x, (4, 1)), mask), inputs="local")
    assert_near(parallel(mine(x, (4, 1)), mask).detach(), mine(plain(x, mask), (4, 1)))
    with pytest.raises(sp.ShardplanError, match=r"values of argument 1.*as many rows as the first"):
        parallel(mine(x, (4, 1)), mask + rank())
    for settings, message in [({"inputs": "own"}, "inputs='own' is unknown"), ({"padding": {0: 0}}, "padding is for")]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.parallelize(plain, (x, mask), **settings)


def test_a_tensor_that_is_not_a_batch_must_be_the_same_everywhere(ranks):
    ranks(2).run(pass_a_shared_tensor)
