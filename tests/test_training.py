"""What training scripts really do, under every strategy, against one process."""

import contextlib
import copy
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from support import models
from support.compare import (
    assert_near,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    call,
    each_strategy,
    loss_of,
    pair,
    tensors_of,
    warns_on_the_first_rank,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplan as sp
from shardplan.engine import model as engine
from shardplan.engine import steps
from shardplan.planner import search


@contextlib.contextmanager
def counting_lowerings():
    with (
        mock.patch.object(search, "solve", side_effect=AssertionError("it solves again")),
        mock.patch.object(steps, "Template", wraps=steps.Template) as lowerings,
    ):
        yield lowerings


def change_sizes(name, strategy):
    parallel, plain = pair(*models.MODELS[name](layers=1), strategy=strategy)
    shards = [p.to_local().data_ptr() for p in parallel.parameters()]
    with counting_lowerings() as lowerings:
        for rows, length in [(4, 16), (3, 9), (5, 5), (2, 12), (6, 3), (7, 13)]:
            assert_same_step(parallel, plain, models.text(rows, length))
        # Sizes that are equal by chance, or that the ranks don't divide, may each take a lowering. Then none does.
        for rows, length in [(4, 11), (5, 17), (4, 19), (5, 22)]:
            before = lowerings.call_count
            assert_same_step(parallel, plain, models.text(rows, length))
        assert lowerings.call_count == before <= 6
        if name == "gpt2":
            assert_same_step(parallel, plain, models.text(1, 6))
            batch = models.text(2, 4)
            del batch["attention_mask"]
            assert_same_step(parallel, plain, batch)
    assert [p.to_local().data_ptr() for p in parallel.parameters()] == shards


@each_strategy
def test_sizes_change_and_optional_inputs_come_and_go(ranks, strategy):
    ranks(2).run(change_sizes, "gpt2", strategy)


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_sizes_change_in_other_models(ranks, name):
    ranks(2).run(change_sizes, name, "auto")


def change_image_sizes(strategy):
    parallel, plain = pair(*models.unet(), strategy=strategy)
    for rows, side in [(4, 12), (2, 16)]:
        assert_same_step(parallel, plain, (torch.randn(rows, 3, side, side), torch.randint(5, (rows, side, side))))


@each_strategy
def test_image_sizes_change(ranks, strategy):
    ranks(2).run(change_image_sizes, strategy)


class UsesSizes(nn.Linear):
    def forward(self, x, scale=1.0):
        y = super().forward(x[..., None]).sum(1) / x.shape[1] * scale
        return y.sin() if x.shape[0] % 2 else y * len(x) ** 0.5, x.shape[1]


def use_sizes(strategy):
    parallel, plain = pair(UsesSizes(1, 5), torch.randn(4, 16), strategy=strategy)
    for *shape, scale in [(3, 9, 1.0), (1, 1, 1.0), (4, 16, 2.0), (5, 7, 1.0), (6, 7, 1.0), (8, 2, 1.0)]:
        x = torch.randn(shape)
        assert_same_step(parallel, plain, (x, scale))
        assert parallel(x)[1] == shape[1]


@each_strategy
def test_no_size_or_number_is_baked_into_a_trace(ranks, strategy):
    ranks(2).run(use_sizes, strategy)


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(steps, "MOST_ENTRIES", 1200)
    monkeypatch.setattr(engine, "MOST_TRACED", 20)
    parallel, _ = pair(*models.mlp())
    for rows in range(2, 30):
        parallel(torch.randn(rows, 7))
    assert len(parallel._parallel.steps._segments) == 4
    assert len(parallel._parallel.library) <= 25


def change_a_number_at_every_step():
    x = torch.randn(4, 16)
    parallel, plain = pair(UsesSizes(1, 5), (x, 1.0), strategy="data")
    with counting_lowerings() as lowerings, sp.profile(parallel) as profile:
        for step in range(40):
            assert_same_step(parallel, plain, (x, 1 + step / 100))
    assert lowerings.call_count == 1
    assert profile.wholly_planned


def test_a_number_that_never_repeats_stays_planned(ranks):
    ranks(2).run(change_a_number_at_every_step)


def scale_sums_by_any_number(strategy):
    """A partial sum may be scaled by 2, and not by infinity."""
    x = torch.rand(4, 16) + 1
    model = UsesSizes(1, 5)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    parallel, plain = pair(model, (x, 2.0), strategy=strategy)
    for scale in (2.0, torch.inf, 0.0, -0.0, 2, 3.0):
        got, want = (each(x, scale)[0].detach() for each in (parallel, plain))
        torch.testing.assert_close(sp.gather(got), want)
        assert torch.equal(sp.gather(got).signbit(), want.signbit())


@each_strategy
def test_special_numbers_get_their_own_results(ranks, strategy):
    ranks(2).run(scale_sums_by_any_number, strategy)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b, self.unused = (nn.Linear(7, 7) for _ in range(4))

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return {"a": self.a(hidden), "hidden": hidden, "b": self.b(hidden), "best": hidden.argmax(1)}


def take_losses_outside(strategy):
    x, other, target = torch.randn(3, 7), torch.randn(3, 7, requires_grad=True), torch.tensor([1, -100, 4])
    parallel, plain = pair(Heads(), x, strategy=strategy)
    for loss in [
        lambda out: F.cross_entropy(out["a"], target),
        lambda out: F.mse_loss(out["b"], x),
        lambda out: out["hidden"][0].sum(),
        lambda out: (out["a"] * out["b"]).mean() + out["hidden"].abs().sum(),
    ]:
        assert_same_step(parallel, plain, x, loss)
    input_gradients = []
    for model in (parallel, plain):
        model.zero_grad()
        (model(x)["a"] * model(other)["b"]).sum().backward()  # Two forwards, one backward.
        for rows in x.split(2):  # Accumulation.
            (model(rows)["a"].square().mean() + 0.1 * model.a.weight.square().sum()).backward()
        input_gradients.append(other.grad)
        other.grad = None
    assert_same_gradients(parallel, plain)
    assert_near(*input_gradients)


@each_strategy
def test_losses_outside_the_model(ranks, strategy):
    ranks(2).run(take_losses_outside, strategy)


def use_other_outputs_of_gpt2(strategy):
    model, batch = models.gpt2(layers=1)
    parallel, plain = pair(model, batch, strategy=strategy)
    assert_same_step(parallel, plain, batch, lambda out: out.loss + out.logits.logsumexp(-1).square().mean())
    for rows, length in [(2, 5), (4, 6)]:
        batch = {**models.text(rows, length), "output_hidden_states": True}
        assert_same_step(parallel, plain, batch, lambda out: out.hidden_states[0].square().mean())


@each_strategy
def test_a_loss_from_logits_or_hidden_states(ranks, strategy):
    ranks(2).run(use_other_outputs_of_gpt2, strategy)


class TokenLosses(nn.Linear):
    def forward(self, losses, labels):
        """Log-probabilities at which class 0 has these losses."""
        return F.nll_loss(-super().forward(losses[..., None]).flatten(0, 1), labels.flatten())


def average_by_token(strategy):
    model = TokenLosses(1, 2, bias=False)
    nn.init.ones_(model.weight)
    batch = torch.tensor([[1.0, 1, 1], [5, 9, 9]]), torch.tensor([[0, 0, 0], [0, -100, -100]])
    parallel, plain = pair(model, batch, strategy=strategy)
    assert parallel(*batch).item() == 2
    assert_same_step(parallel, plain, batch)
    assert_same_step(parallel, plain, (batch[0], torch.tensor([[0, 0, 0], [-100] * 3])))


@each_strategy
def test_a_loss_is_averaged_by_token_not_by_rank(ranks, strategy):
    ranks(2).run(average_by_token, strategy)


def evaluate_a_last_batch(strategy):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, _ = pair(model, torch.ones(4, 1), strategy=strategy)
    results = model(torch.tensor([[0.0], [0.0], [3.0]]))
    return len(results), results.mean().item(), model(torch.tensor([[5.0]])).tolist()


@each_strategy
def test_no_sample_is_repeated_to_fill_a_last_batch(ranks, strategy):
    assert ranks(2).run(evaluate_a_last_batch, strategy) == [(3, 1, [[5]])] * 2


def freeze_and_unfreeze(strategy):
    model, x = models.mlp()
    model[0].requires_grad_(False)
    both = pair(model, x, strategy=strategy)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in both]
    for frozen in (0, 2, None, 0):
        for each in both:
            for index, layer in enumerate(each):
                layer.requires_grad_(index != frozen)
        assert_same_step(*both, x)
        for optimizer in optimizers:
            optimizer.step()
        assert_same_state(*both)


@each_strategy
def test_freezing_and_unfreezing_mid_run(ranks, strategy):
    ranks(2).run(freeze_and_unfreeze, strategy)


def train_lora(strategy):
    model, batch = models.llama(layers=1)
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    both = pair(peft.get_peft_model(model, config), batch, strategy=strategy)
    assert_same_step(*both, batch)
    with both[0].disable_adapter(), both[1].disable_adapter(), torch.no_grad():
        assert_near(*(each(**batch).logits for each in both))
    assert_same_step(*both, batch)
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 3}
    assert both[0].generate(**prompt).tolist() == both[1].generate(**prompt).tolist()
    merged = [each.merge_and_unload() for each in both]
    assert_same_state(*merged)
    assert_near(*(each(**batch).logits for each in merged))


@each_strategy
def test_lora_through_peft(ranks, strategy):
    ranks(2).run(train_lora, strategy)


def train_sparse_embeddings(strategy):
    ids = torch.tensor([[1, 4], [4, 8], [0, 1]])
    both = pair(nn.Sequential(nn.Embedding(9, 4, sparse=True, padding_idx=0), nn.Linear(4, 3)), ids, strategy=strategy)
    with warns_on_the_first_rank("calls embedding, which .*op by op"):
        both[0](ids)
    for kind, options in [
        (torch.optim.SparseAdam, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adagrad, {}),
    ]:
        optimizers = [kind(each[0].parameters(), lr=0.1, **options) for each in both]
        for batch in (ids, ids[:2] // 2):
            assert_same_step(*both, batch)
            for each, optimizer in zip(both, optimizers, strict=True):
                loss_of(each(ids)).backward()
                optimizer.step()
        assert_same_state(*both)


@each_strategy
def test_sparse_embedding_gradients(ranks, strategy):
    ranks(2).run(train_sparse_embeddings, strategy)


def train_in_bfloat16(strategy, autocast):
    """Rounding differs with the order of sums, so the parallel model must be as near to float32 as the plain one is."""
    exact, batch = models.gpt2()
    both = pair(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16), batch, strategy=strategy)
    found = []
    for model in (*both, exact):
        with torch.autocast("cpu", enabled=autocast and model is not exact):
            output = model(**batch)
        output.loss.backward()
        found.append([sp.gather(x) for x in (output.logits, *(p.grad for p in model.parameters()))])
    assert [x.dtype for x in found[0]] == [x.dtype for x in found[1]]
    for parallel, plain, want in zip(*found, strict=True):
        assert (parallel - want).norm() <= 2 * (plain - want).norm() + 2**-8 * want.norm()


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "weights"])
@each_strategy
def test_bfloat16(ranks, strategy, autocast):
    ranks(2).run(train_in_bfloat16, strategy, autocast)


def checkpoint_gpt2(strategy):
    model, batch = models.gpt2(layers=1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    parallel, plain = pair(model, batch, strategy=strategy)
    assert_same_step(parallel, plain, batch)
    assert_same_step(parallel, plain, models.text(2, 5))
    assert (
        sp.plan_of(parallel).compute_time > sp.plan_of(pair(*models.gpt2(layers=1), strategy=strategy)[0]).compute_time
    )


@each_strategy
def test_activation_checkpointing(ranks, strategy):
    ranks(2).run(checkpoint_gpt2, strategy)


class Checkpointed(nn.Sequential):
    def forward(self, x, reentrant):
        return checkpoint(self[1], self[0](x), use_reentrant=reentrant)


def checkpoint_dropout(strategy, reentrant):
    """The output is linear in the last weight, so Σ weight × gradient is the loss only if the masks were the same."""
    batch = torch.randn(8, 16), reentrant
    model = Checkpointed(nn.Linear(16, 16), nn.Sequential(nn.Dropout(), nn.Linear(16, 4, bias=False)))
    model, _ = pair(model, batch, strategy=strategy)
    loss = model(*batch).sum()
    loss.backward()
    assert_near((model[1][1].weight * model[1][1].weight.grad).sum(), sp.gather(loss))


@pytest.mark.parametrize("reentrant", [False, True])
@each_strategy
def test_checkpointing_draws_the_same_dropout_mask_again(ranks, strategy, reentrant):
    ranks(2).run(checkpoint_dropout, strategy, reentrant)


def checkpoint_from_the_script(reentrant):
    x = torch.randn(8, 16, requires_grad=True)
    model = nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 4, bias=False)))
    model, _ = pair(model, x, strategy="data")
    for part in (model, model[0]):
        model.zero_grad()
        loss = checkpoint(lambda x, part=part: part(x) * torch.ones(4), x, use_reentrant=reentrant).sum()
        loss.backward()
        assert_near((model[0][2].weight * model[0][2].weight.grad).sum(), sp.gather(loss))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_script_may_checkpoint_a_planned_call(ranks, reentrant):
    ranks(2).run(checkpoint_from_the_script, reentrant)


def switch_modes(strategy):
    model, batch = models.unet()
    both = pair(model, batch, strategy=strategy)
    for training in (False, True):
        for each in both:
            each.train(training)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                for got, want in zip(*(tensors_of(call(each, batch)) for each in both), strict=True):
                    assert_near(got, want)
                    assert not got.requires_grad
        assert_same_step(*both, batch)
    for each in both:
        each.top[1].eval()
    assert_same_step(*both, batch)
    assert_same_step(both[0].top, both[1].top, batch[0])
    assert_same_state(*both)


@each_strategy
def test_modes_and_submodules(ranks, strategy):
    ranks(2).run(switch_modes, strategy)


def normalise_a_split_batch():
    x = torch.tensor([[0.0], [0.0], [3.0]])
    model, _ = pair(nn.BatchNorm1d(1, eps=1e-12, momentum=1.0), x, strategy="data")
    y = model(x)
    assert y.sbp == (sp.S(0),)
    assert y.flatten().tolist() == pytest.approx([-(0.5**0.5), -(0.5**0.5), 2**0.5])
    assert [each.item() for each in model.buffers()] == pytest.approx([1, 3, 1])


def test_batch_norm_uses_the_whole_batchs_statistics(ranks):
    ranks(2).run(normalise_a_split_batch)
