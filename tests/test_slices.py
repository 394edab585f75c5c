"""Slices in time: microbatches, and heads, MLPs and attention by tokens, give one process's results."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import models
from support.compare import (
    SLOW_CORES,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    each_strategy,
    pair,
    whole_mesh,
)
from torch import nn

import shardplan as sp
from shardplan.interpreter.slices import Turns


def sliced_pair(model, batch, strategy="auto", mesh=None, **changes):
    """Under a plan with these changes, which a search would make only for a large batch."""
    plan = sp.plan(model, batch, mesh=mesh or whole_mesh(), machine=SLOW_CORES, strategy=strategy)
    return pair(model, batch, plan=dataclasses.replace(plan, **changes))


def loops_in(run):
    """The turns of each loop that runs."""
    counts, original = [], Turns.__call__

    def counting(self, *inputs):
        counts.append(len(self._kernels))
        return original(self, *inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Turns, "__call__", counting)
        run()
    return counts


def scaled_loss(output):
    return output.loss * 3.7


def outside_loss(output):
    return output.logits.square().mean().log()


def train_in_microbatches(name, strategy, mesh, rows):
    torch.manual_seed(0)
    model, batch = getattr(models, name)()
    batch = models.images(rows) if name == "vit" else models.text(rows)
    parallel, plain = pair(model, batch, strategy=strategy, microbatches=3, mesh=mesh and sp.Mesh(mesh))
    assert sp.plan_of(parallel).microbatches == 3
    counts = loops_in(lambda: assert_same_step(parallel, plain, batch, scaled_loss))
    assert_same_step(parallel, plain, batch, outside_loss)
    return counts


@each_strategy
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_decoder_runs_each_microbatchs_backward_after_its_forward(ranks, name, strategy):
    assert ranks(2).run(train_in_microbatches, name, strategy, None, 8)[0] == [3]


@pytest.mark.parametrize(
    ("name", "strategy", "size", "mesh", "rows"),
    [
        ("llama", "zero", 3, None, 11),
        ("llama", "auto", 2, None, 7),
        ("gpt2", "auto", 4, (2, 2), 12),
        ("mixtral", "auto", 2, None, 6),
        ("mixtral", "data", 2, None, 5),
        ("t5", "data", 2, None, 7),
        ("bert", "tensor", 2, None, 4),
        ("vit", "zero", 2, None, 6),
    ],
)
def test_any_model_and_any_number_of_rows(ranks, name, strategy, size, mesh, rows):
    assert ranks(size).run(train_in_microbatches, name, strategy, mesh, rows)[0]


def other_batches(strategy):
    model, _ = models.llama(layers=1)
    parallel, plain = pair(model, models.text(8), strategy=strategy, microbatches=4)
    for rows, length in ((1, 7), (3, 5)):
        assert_same_step(parallel, plain, models.text(rows, length))
    assert loops_in(lambda: assert_same_step(parallel, plain, models.text(13, 9))) == [4]
    batch = models.text(6)
    own = {name: x.split([1, 5])[torch.distributed.get_rank()] for name, x in batch.items()}
    for model in (parallel, plain):
        model.zero_grad()
    parallel(**sp.join(own)).loss.backward()
    plain(**batch).loss.backward()
    assert_same_gradients(parallel, plain)
    with torch.no_grad():
        assert_near(parallel(**batch).logits, plain(**batch).logits)


@pytest.mark.parametrize("strategy", ["auto", "data", "tensor"])
def test_batches_unlike_the_example(ranks, strategy):
    ranks(2).run(other_batches, strategy)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 4)) for _ in range(2))

    def forward(self, a, b):
        return F.cross_entropy(self.towers[0](a) @ self.towers[1](b).T, torch.arange(len(a)))


class LogOfMean(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean().log()


def normalised_at_the_end():
    return nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def rows_meet(make, arguments):
    batch = tuple(torch.randn(10, 5) for _ in range(arguments))
    parallel, plain = pair(make(), batch, strategy="data", microbatches=2)
    return loops_in(lambda: assert_same_step(parallel, plain, batch))


@pytest.mark.parametrize(
    ("make", "arguments"), [(Contrastive, 2), (lambda: LogOfMean(5, 3), 1), (normalised_at_the_end, 1)]
)
def test_where_rows_meet_the_backward_runs_the_slices_again(ranks, make, arguments):
    assert ranks(2).run(rows_meet, make, arguments)[0][:2] == [2, 2]


def test_a_count_is_refused_if_rows_meet_early():
    model, _ = models.resnet()
    with pytest.raises(sp.ShardplanError, match=r"microbatches=2 can't be kept: .*batch_norm.* in `resnet.embedder"):
        sp.plan(model, models.images(8), mesh=sp.Mesh(2), machine=SLOW_CORES, microbatches=2)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_bad_count(count):
    with pytest.raises(sp.ShardplanError, match="microbatches must be None or a whole number"):
        sp.Config(microbatches=count)


def by_tokens(strategy, rows, changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=101, num_hidden_layers=2, sliding_window=5, **sizes)
    batch = models.text(rows, 24)
    parallel, plain = sliced_pair(transformers.MistralForCausalLM(config), batch, strategy, slice_bytes=512, **changes)
    counts = loops_in(lambda: assert_same_step(parallel, plain, batch, scaled_loss))
    assert_same_step(parallel, plain, batch, outside_loss)
    return counts


BLOCKS = (("model.layers.0",), ("model.layers.1",))
WEIGHTS = ("lm_head.weight", "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight")


@pytest.mark.parametrize(
    ("strategy", "rows", "changes"),
    [
        ("auto", 1, {}),
        ("tensor", 3, {"recomputed_ops": BLOCKS}),
        ("data", 2, {"recomputed": BLOCKS}),
        ("zero", 4, {"microbatches": 2, "regathered": WEIGHTS, "recomputed": BLOCKS[:1], "defers_outputs": True}),
    ],
)
def test_the_head_wide_mlps_and_masked_attention_by_tokens(ranks, strategy, rows, changes):
    assert len(ranks(2).run(by_tokens, strategy, rows, changes)[0]) >= 5


def read_later(change):
    model, _ = models.llama(layers=1)
    batch = models.text(4)
    parallel, plain = sliced_pair(model, batch, "zero", microbatches=2, defers_outputs=True)
    want, early, late = plain(**batch), parallel(**batch), parallel(**batch)
    assert "_local" not in vars(late.logits)
    assert_near(early.past_key_values.layers[0].keys, want.past_key_values.layers[0].keys)
    late.loss.backward()
    batch["input_ids"].zero_()
    change(list(parallel.parameters()))
    assert_near(late.logits, want.logits)
    with pytest.raises(sp.ShardplanError, match="Read it before the optimizer's step"):
        late.past_key_values.layers[0].keys.sum()


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: torch.optim.AdamW(weights, 1.0, fused=True).step(),
        lambda weights: torch.optim.SGD(weights, 1.0, foreach=True).step(),
        lambda weights: [p.data.mul_(2) for p in weights],
        lambda weights: torch._foreach_mul_([p.data for p in weights], 2),
        lambda weights: [p.detach().to_local().mul_(2) for p in weights],
    ],
)
def test_logits_can_be_read_after_a_step_and_a_deferred_cache_is_never_stale(ranks, change):
    ranks(2).run(read_later, change)


def hooked_and_twice():
    model, _ = models.gpt2(layers=1)
    batch, seen = models.text(6), []
    for each in pair(model, batch, strategy="zero", microbatches=3):
        output = each(**batch)
        output.logits.register_hook(lambda grad: seen.append(grad) or grad * 2)
        output.loss.backward(retain_graph=True)
        (output.loss.square() + output.logits.mean()).backward()
        seen.append(each)
    assert_near(seen[0], seen[3])
    assert_same_gradients(seen[2], seen[5])


def test_hooks_on_logits_and_a_second_backward(ranks):
    ranks(2).run(hooked_and_twice)


def mixed_precision(dtype):
    model, _ = models.llama(layers=1)
    batch = models.text(8)
    parallel, plain = pair(model, batch, strategy="zero", microbatches=4, autocast=dtype)
    output = parallel(**batch)
    with torch.autocast("cpu", dtype):
        want = plain(**batch)
    assert output.logits.dtype == dtype
    for each in (output, want):  # Without its factor, a float16 gradient of this size is zero.
        (each.loss * 1024).backward()
    assert_same_gradients(parallel, plain, tolerance=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_as_a_setting(ranks, dtype):
    ranks(2).run(mixed_precision, dtype)


def with_dropout(settings):
    torch.manual_seed(0)
    model, _ = models.gpt2(dropout=0.3, layers=1)
    batch = models.text(6)
    sp.parallelize(model, batch, machine=SLOW_CORES, **settings)
    torch.manual_seed(1)
    model(**batch).loss.backward()
    return sp.gather(model.transformer.wpe.weight.grad)


def test_dropout_depends_on_the_seed_alone(ranks):
    want = ranks(1).run(with_dropout, {})[0]
    for size, settings in (
        (2, {"strategy": "tensor"}),
        (2, {"strategy": "data", "microbatches": 3}),
        (3, {"microbatches": 2}),
    ):
        assert_near(ranks(size).run(with_dropout, settings)[0], want)


def accumulate(settings):
    model, _ = models.llama(layers=1)
    parallel, plain = pair(model, models.text(4), **settings)
    batches, seen = [models.text(4) for _ in range(4)], []
    for each in (parallel, plain):
        head, norm = each.lm_head.weight, each.model.norm.weight
        each(**batches[0]).loss.backward()
        total = head.grad
        (each(**batches[1]).loss / 2 + head.square().sum()).backward()
        before = copy.deepcopy(total)
        seen += torch.autograd.grad(each(**batches[2]).loss, [head])
        each(**batches[2]).loss.backward(inputs=[norm])
        assert_near(total, sp.gather(before), tolerance=0)
        head.register_hook(lambda grad: grad * 3)
        node = torch.autograd.graph.get_gradient_edge(norm).node
        node.register_prehook(lambda grads: (grads[0] * 5,))
        each(**batches[3]).loss.backward()
        assert head.grad is total
    assert_near(*seen)
    assert_same_gradients(parallel, plain)


@pytest.mark.parametrize("settings", [{"strategy": "zero"}, {"strategy": "data", "microbatches": 2}])
def test_a_scripts_own_accumulation(ranks, settings):
    ranks(2).run(accumulate, settings)


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("shift", torch.ones(5))

    def forward(self, x):
        return (super().forward(x) + self.shift).sin()


def change_data():
    x = torch.randn(8, 5)
    parallel, plain = pair(Shifted(), x, strategy="data", microbatches=2)
    for each in (parallel, plain):
        loss = each(x).sum()
        each.shift.data.mul_(3)
        loss.backward()
    assert_same_gradients(parallel, plain)
    loss = parallel(x).sum()
    parallel.bias.data.mul_(3)
    with pytest.raises(sp.ShardplanError, match="again from parameter bias, whose data has been changed"):
        loss.backward()


def test_a_slice_is_never_run_again_on_changed_data(ranks):
    ranks(2).run(change_data)
