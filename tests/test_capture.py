"""Whatever a forward's Python does, it happens once a call, the step stays planned, and nothing freezes."""

import builtins
import copy
import functools
import gc
import itertools
import random
import re
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import models
from support.compare import (
    SLOW_CORES,
    assert_near,
    assert_same_state,
    assert_same_step,
    call,
    each_strategy,
    loss_of,
    pair,
    rank,
)
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

import shardplan as sp
from shardplan.capture import recorder

GAIN = 1.0


class Body(nn.Module):
    """Two layers around `body(self, hidden)`, with state of all kinds for it to use."""

    def __init__(self, body):
        super().__init__()
        self.body, self.first, self.last = body, nn.Linear(4, 6), nn.Linear(6, 3)
        self.norm = nn.BatchNorm1d(6, affine=False)
        self.register_buffer("average", torch.zeros(6))
        self.calls, self.history, self.options, self.array = 0, [], {"gain": 1.0}, np.ones(2)
        self.chance, self.cycle, self.cached = random.Random(0), itertools.count(1), None

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos()


class ClipsByValue(Reverse):
    @staticmethod
    def backward(ctx, grad):
        return grad / max(1e-3, grad.norm().item())


def custom_function(self, h):
    return Reverse.apply(h)


def buffer_in_place(self, h):
    self.average.lerp_(h.detach().mean(0), 0.5)
    return h - self.average


def rebound_buffer(self, h):
    self.average = 0.5 * self.average + h.detach().mean(0)
    return h - self.average


def unused_batch_norm(self, h):
    self.norm(h)
    return h


def tensor_attribute(self, h):
    self.penalty = h.square().mean()
    return h


def filled_once(self, h):
    if self.cached is None:
        self.cached = torch.arange(6.0)
    return h * self.cached


def writes_through_views(self, h):
    h = h.clone()
    h[:, :2] *= 2
    h.t()[3].relu_()
    return h


def gradient_hook(self, h):
    h.register_hook(lambda grad: grad * 3)
    return h


def branch(self, h):
    return h.sin() if h.sum() > 0 else h.cos()


def boolean_index(self, h):
    return h + h[h > 0].mean()


def counter(self, h):
    self.calls += 1
    return h * self.calls


def appends(self, h):
    self.history.append(h.detach().sum())
    return h + sum(self.history)


def counts_in_an_array(self, h):
    self.array += 1
    return h * self.array[0]


def own_generator(self, h):
    return h * self.chance.random()


def iterator(self, h):
    return h * next(self.cycle)


def through_numpy(self, h):
    return h * torch.from_numpy(np.sign(h.detach().numpy()))


def values_in_the_backward(self, h):
    return ClipsByValue.apply(h)


def data_assignment(self, h):
    self.average.data = self.average + 1
    return h + self.average


def changes_a_parameter(self, h):
    with torch.no_grad():
        self.last.weight.mul_(0.9)
    return h


def replaces_a_parameters_data(self, h):
    self.first.bias.data = self.first.bias.detach().clamp(-0.1, 0.1)
    return h


def reads_the_clock(self, h):
    return h * (time.time() > 0)


def writes_to_numpy_after_reading_it(self, h):
    h = h + torch.from_numpy(self.array).float()[0]
    shared = torch.from_numpy(self.array)
    before = h + shared[0].float()
    self.array *= 0.5
    return before + shared[1].float()


def asks_whether_it_is_compiled(self, h):
    return h * (2 if torch.compiler.is_compiling() else 1)


def looks_up_an_activation(self, h):
    return ACT2FN["silu"](h)


def writes_across_a_look(self, h):
    h = h.clone()
    left = h[:, :3]
    scale = 2 if left.sum() > 0 else 3
    left.mul_(scale)
    return h + left.sum()


def reshapes_in_place(self, h):
    h = h.clone()
    h.unsqueeze_(0).transpose_(1, 2)
    return h[0].T


def slices_by_a_tensor(self, h):
    return h + h[:, : (h[0] > 0).sum() + 1].mean()


def repeats_and_selects(self, h):
    counts = (h[:, 0] > 0).long() + 1
    return h * h.repeat_interleave(counts, 0).mean() + h.masked_select(h < 0).sum()


def one_hot(self, h):
    return h * F.one_hot(h.argmax(1), 6) + F.one_hot(h.argmin(1)).sum()


def catches_an_error(self, h):
    try:
        return h @ torch.linalg.cholesky(-torch.eye(6) - h.T @ h)
    except torch.linalg.LinAlgError:
        return h @ torch.linalg.cholesky(torch.eye(6) + h.T @ h)


def formats_a_value(self, h):
    return h * len(f"{h.sum():.1f}")


def draws_noise(self, h):
    with torch.random.fork_rng():
        torch.manual_seed(self.calls)
        return h + torch.randn(h.shape)


@torch.compile
def compiled_function(self, h):
    return h.sin() * 2


def scripted_function(self, h):
    return _scripted()(h)


@functools.cache
def _scripted():
    return torch.jit.CompilationUnit("def f(x):\n    return x.sin() * x.size(1)\n").f


def maps_over_rows(self, h):
    return torch.vmap(lambda row: row * row.sum())(h)


# With the number of segments in a call.
PLANNED = {
    **dict.fromkeys([buffer_in_place, rebound_buffer, unused_batch_norm, tensor_attribute, filled_once], 1),
    **dict.fromkeys([writes_through_views, counter, appends, counts_in_an_array, own_generator, iterator], 1),
    **dict.fromkeys([changes_a_parameter, reads_the_clock, asks_whether_it_is_compiled, looks_up_an_activation], 1),
    **dict.fromkeys([reshapes_in_place, draws_noise, compiled_function, scripted_function], 1),
    **dict.fromkeys([gradient_hook, data_assignment, replaces_a_parameters_data, branch, boolean_index], 2),
    **dict.fromkeys([through_numpy, slices_by_a_tensor, one_hot, formats_a_value], 2),
    writes_to_numpy_after_reading_it: 2,
    writes_across_a_look: 3,
    repeats_and_selects: 3,
    catches_an_error: 5,
}
OP_BY_OP = {
    custom_function: r"applies the Function Reverse at .*test_capture.py:\d+ \(`return Reverse.apply\(h\)`\)",
    values_in_the_backward: "applies the Function ClipsByValue",
    maps_over_rows: "runs under a function transform.*torch.vmap",
}


def run_body(body, strategy):
    parallel, plain = pair(Body(body), torch.randn(5, 4), strategy=strategy)
    with sp.profile(parallel) as profile:
        for step in range(4):
            x = torch.randn(5, 4) + 3 * (-1) ** step
            if body is tensor_attribute:
                losses = iter([parallel, plain])
                assert_same_step(parallel, plain, x, lambda y: y.sum() + next(losses).penalty)  # noqa: B023
            else:
                assert_same_step(parallel, plain, x)
            assert (parallel.calls, len(parallel.history)) == (plain.calls, len(plain.history))
    assert_same_state(parallel, plain)
    assert all(type(buffer) is torch.Tensor for buffer in parallel.buffers())
    return profile.segments, profile.op_by_op


@pytest.mark.parametrize("body", [*PLANNED, *OP_BY_OP], ids=lambda body: body.__name__)
def test_a_forward_of_any_kind_gives_the_plain_result(ranks, body):
    for strategy in ("auto", "data", "zero", "tensor"):
        segments, causes = ranks(2).run(run_body, body, strategy)[0]
        if body in PLANNED:
            assert (segments, causes) == (4 * PLANNED[body], [])
        else:
            assert segments == 8
            assert causes and all(re.search(OP_BY_OP[body], cause) for cause in causes), causes


def test_a_print_runs_at_every_call_and_nothing_is_patched(capsys):
    def functions():
        return builtins.print, builtins.open, time.time, nn.Module.__getattribute__, nn.Module.__setattr__

    originals = functions()

    def body(self, h):
        print(functions() == originals)
        return h

    model, _ = pair(Body(body), torch.randn(5, 4))
    capsys.readouterr()
    model(torch.randn(5, 4)), model(torch.randn(5, 4))
    assert capsys.readouterr().out == "True\n" * 2
    assert "apply" not in vars(torch.autograd.Function.__base__)


class Slotted:
    __slots__ = ("scale",)


def follow_a_schedule():
    settings, slotted = types.ModuleType("settings"), Slotted()

    class Scaler(torch.autograd.Function):
        scale = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * Scaler.scale

    class Scheduled(nn.Linear):
        scale = 1.0

        def forward(self, x):
            y = super().forward(x) * Scheduled.scale * settings.scale * slotted.scale
            return Scaler.apply(settings.function(y) * sum(GAIN for _ in range(2)))

    def put(scale):
        Scheduled.scale = settings.scale = slotted.scale = Scaler.scale = globals()["GAIN"] = scale
        settings.function = torch.sin if scale == 1 else torch.tanh

    put(1.0)
    x = torch.randn(4, 6)
    both = pair(Scheduled(6, 4), x, strategy="tensor")
    for scale in (1.0, 1.0, 0.5, 0.25, 1.0):
        put(scale)
        assert_same_step(*both, x)


def test_a_value_is_new_at_once_wherever_it_is_kept(ranks):
    ranks(2).run(follow_a_schedule)


@functools.cache
def cached_table(width):
    return torch.arange(width) / width


def use_a_cache_outside_the_model():
    cached_table.cache_clear()
    x = torch.randn(5, 4)
    both = pair(Body(lambda self, h: h * cached_table(6)), x, strategy="data")
    assert type(cached_table(6)) is torch.Tensor
    assert_same_step(*both, x)


def test_what_planning_leaves_in_a_cache_is_real(ranks):
    ranks(2).run(use_a_cache_outside_the_model)


def reads_state(self, h):
    return h * GAIN * self.options["gain"] * self.array[1] + self.calls + self.average


def change_state_between_calls():
    global GAIN
    x, GAIN = torch.randn(5, 4), 1.0
    both = pair(Body(reads_state), x)
    for change in [
        lambda model: setattr(model, "calls", 3),
        lambda model: model.options.update(gain=2.0),
        lambda model: model.array.fill(0.5),
        lambda model: globals().update(GAIN=-1.0),
        lambda model: model.average.add_(1),
        lambda model: setattr(model, "average", torch.full((6,), 4.0)),
        lambda model: setattr(model, "last", nn.Sequential(nn.ReLU(), model.last)),
        lambda model: model.last.append(nn.Tanh()),
    ]:
        assert_same_step(*both, x)
        for model in both:
            change(model)
    assert_same_step(*both, x)


def test_state_that_changes_between_calls_is_seen(ranks):
    ranks(2).run(change_state_between_calls)


def add_a_hook_later():
    x = torch.randn(5, 4)
    both, seen = pair(Body(counter), x), []
    handles = [each.first.register_forward_hook(lambda module, args, y: seen.append(y)) for each in both]
    with sp.profile(both[0]) as profile:
        assert_same_step(*both, x)
    assert (profile.wholly_planned, profile.segments) == (True, 1)
    assert_near(*seen)
    for handle in handles:
        handle.remove()
    assert_same_step(*both, x)
    assert len(seen) == 2


def test_a_hook_runs_from_when_it_is_added(ranks):
    ranks(2).run(add_a_hook_later)


def count_a_global_hook():
    seen, x = [], torch.randn(4, 6)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(type(module))):
        model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
        sp.parallelize(model, x, strategy="tensor", machine=SLOW_CORES)
        for _ in range(2):
            model(x).sum().backward()
    return len(seen)


def test_a_global_hook_runs_once_for_each_module_and_call(ranks):
    assert ranks(2).run(count_a_global_hook) == [8, 8]


def need_a_hook():
    model, x = nn.Sequential(nn.Linear(6, 4)), torch.randn(4, 2, 3)
    model[0].register_forward_pre_hook(lambda module, args: args[0].flatten(1))
    assert_same_step(*pair(model, x, strategy="data"), x)


def test_a_model_that_needs_its_hook_is_planned_with_it(ranks):
    ranks(2).run(need_a_hook)


class Unordered(nn.Module):
    """Each rank goes through its heads in another order, as under another hash seed."""

    def __init__(self, looks):
        super().__init__()
        self.looks, self.order = looks, "abc"
        self.heads = nn.ModuleDict({name: nn.Sequential(nn.Linear(6, 4), nn.Dropout(0.0)) for name in "abc"})
        for name in "abc":
            self.register_buffer(f"scale_{name}", torch.randn(4))

    def forward(self, x):
        parts = {name: self.heads[name](x) * getattr(self, f"scale_{name}") for name in self.order}
        if self.looks:
            x.mul(self.heads["a"][0].bias[0]).sum().item()
        total = 0
        for name in self.order:
            total = total + parts[name].tanh()
        return total, parts["a"] - parts["b"] * parts["c"]


def loop_in_another_order(looks, strategy):
    parallel, plain = pair(Unordered(looks), torch.randn(4, 6), strategy=strategy)
    parallel.order = ["abc", "cab", "bca"][rank()]
    for rows in (4, 4, 5):
        assert_same_step(parallel, plain, torch.randn(rows, 6), lambda out: out[0].square().sum() + out[1].sum())


@pytest.mark.parametrize("looks", [False, True])
@each_strategy
def test_ranks_may_make_their_calls_in_different_orders(ranks, strategy, looks):
    ranks(3).run(loop_in_another_order, looks, strategy)


class Tables(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.order = "ab"
        for name in self.order:
            self.register_buffer(name, torch.arange(4.0))

    def forward(self, x):
        tables = {name: getattr(self, name).cos() for name in self.order}
        return super().forward(x) * tables["a"], super().forward(x).tanh() * tables["b"]


def read_equal_buffers_in_another_order():
    parallel, plain = pair(Tables(), x := torch.randn(4, 6))
    parallel.order = ["ab", "ba"][rank()]
    assert_same_step(parallel, plain, x)


def test_equal_buffers_may_be_read_in_different_orders(ranks):
    ranks(2).run(read_equal_buffers_in_another_order)


class Rebuilding(nn.Linear):
    def forward(self, x):
        layer = nn.Linear(6, 4)
        layer.weight, layer.bias = self.weight, self.bias
        return layer(x)


def build_a_layer_in_the_forward():
    assert_same_step(*pair(Rebuilding(6, 4), x := torch.randn(4, 6)), x)


def test_a_forward_may_build_a_layer(ranks):
    ranks(2).run(build_a_layer_in_the_forward)


class Greatest(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        column = scores.unsqueeze(2)
        best = scores.amax(1, keepdim=True)
        return scores * (best - scores == 0), (-column + best.unsqueeze(2) == 0).sum()


def compare_a_sum_with_its_own_greatest():
    x = torch.randn(64, 6)
    parallel, plain = pair(Greatest(6, 4), x, pins={"weight": sp.S(1)}, machine=sp.Machine(), strategy="tensor")
    assert_same_step(parallel, plain, x)
    terms = sp.from_local(torch.randn(2, 64, 4)[rank()], mesh=sp.Mesh(2), sbp=sp.P)
    assert (terms.amax(1, keepdim=True) - terms == 0).sum() == 64


def test_a_partial_sum_is_rounded_one_way(ranks):
    ranks(2).run(compare_a_sum_with_its_own_greatest)


class ScaledCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return 3 * x**2 * scale * grad, (x**3 * grad).sum(0)


def apply_a_function_that_was_bound_earlier(strategy):
    cube = ScaledCube.apply

    class Cubing(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return cube(x, self.bias).tanh() + cube(x, x[0]) + x

    parallel, plain = pair(Cubing(6, 4), x := torch.randn(4, 6), strategy=strategy)
    for _ in range(2):
        assert_same_step(parallel, plain, x)


@pytest.mark.parametrize("strategy", ["data", "tensor"])
def test_a_function_whose_apply_was_stored(ranks, strategy):
    ranks(2).run(apply_a_function_that_was_bound_earlier, strategy)


def keep_on_one_rank():
    def body(self, h):
        self.cached = h if rank() == 0 else None
        return h.tanh()

    x = torch.randn(5, 4)
    parallel, plain = pair(Body(body), x, strategy="data")
    for _ in range(2):
        assert_same_step(parallel, plain, x)


def test_one_rank_alone_may_keep_an_activation(ranks):
    ranks(2).run(keep_on_one_rank)


CHECKS = {
    "cholesky": (
        lambda h, bad: h @ torch.linalg.cholesky(torch.eye(6) * (1 - 2 * bad) + 0 * h.T @ h),
        "positive-definite",
    ),
    "inv": (lambda h, bad: h @ torch.linalg.inv(torch.eye(6) * (1 - bad)), "singular"),
    "assert": (lambda h, bad: (torch._assert_async(h.isfinite().all() & (bad == 0), "it is bad"), h)[1], "it is bad"),
    "one_hot": (lambda h, bad: h * F.one_hot(9 * bad.long(), 6), "smaller than num_classes"),
    "negative one_hot": (lambda h, bad: h * F.one_hot(-bad.long(), 6), "non-negative"),
}


class Checked(nn.Linear):
    def forward(self, x, bad, case):
        return CHECKS[case][0](super().forward(x), bad)


def fail_a_check(case):
    x = torch.randn(4, 6)
    parallel, plain = pair(Checked(6, 6), (x, torch.tensor(0.0), case), strategy="data")
    for model in (parallel, plain):
        with pytest.raises(RuntimeError, match=CHECKS[case][1]):
            model(x, torch.tensor(1.0), case)
    assert_same_step(parallel, plain, (x, torch.tensor(0.0), case))


@pytest.mark.parametrize("case", CHECKS)
def test_torchs_own_checks_raise(ranks, case):
    ranks(2).run(fail_a_check, case)


def raise_in_the_forward():
    def body(self, h):
        self.average = self.average + h.detach().mean(0)
        if rank() in self.options.get("failing", ()):
            raise KeyError("the forward's own")
        return h

    x = torch.randn(5, 4)
    parallel, plain = pair(Body(body), x, strategy="data")
    for model in (parallel, plain):
        model.options["failing"] = (0, 1)
        with pytest.raises(KeyError, match="the forward's own"):
            model(x)
    assert_near(parallel.average, plain.average)
    parallel.options["failing"] = (1,)
    with pytest.raises(sp.ShardplanError, match=r"it returns on rank 0; it raises KeyError.*own.* on rank 1"):
        parallel(x)


def test_an_error_leaves_what_was_done_and_reaches_all_ranks(ranks):
    ranks(2).run(raise_in_the_forward)


def test_a_bug_of_ours_is_no_reason_to_run_op_by_op(monkeypatch):
    model, x = models.mlp()
    parallel, _ = pair(model, x)

    def broken(*args):
        raise RuntimeError("ours")

    monkeypatch.setattr(recorder, "call_of", broken)
    with pytest.raises(RuntimeError, match="ours"):
        parallel(x[:2])


class Flexible(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            attended = flex_attention(x, x, x, lambda score, batch, head, q, k: score - (q - k).abs())
        return super().forward(attended)


class FrozenFlexible(nn.Sequential):
    def forward(self, x):
        h = self[0](x)
        return self[1](flex_attention(h, h, h))


def attend_flexibly():
    x, frozen = torch.randn(2, 2, 5, 16), FrozenFlexible(nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 3))
    for model in (Flexible(16, 3), frozen):
        assert_same_step(*pair(model, x, strategy="tensor"), x)


def test_flex_attention_runs_without_gradients(ranks):
    ranks(2).run(attend_flexibly)


def replace_the_forward():
    def forward(self, input_ids, labels, **_):
        hidden = self.model(input_ids=input_ids, use_cache=False).last_hidden_state
        return F.cross_entropy(F.linear(hidden, self.lm_head.weight).flatten(0, 1), labels.flatten())

    model, batch = models.llama(layers=1)
    both = pair(model, batch, strategy="tensor")
    with sp.profile(both[0]) as profile:
        assert_same_step(*(each.model for each in both), batch["input_ids"])
        for each in both:
            each.forward = types.MethodType(forward, each)
        assert_same_step(*both, batch)
    assert (profile.calls, profile.segments, profile.wholly_planned) == (2, 2, True)
    assert sp.plan_of(both[0]).strategy == "tensor"


def test_a_submodule_and_a_replaced_forward_are_planned(ranks):
    ranks(2).run(replace_the_forward)


def drop_models():
    gc.disable()
    try:
        for build, settings in [(models.mlp, {}), (models.gpt2, {"inputs": "local"}), (models.unet, {})]:
            model, batch = build()
            sp.parallelize(model, batch, strategy="zero", machine=SLOW_CORES, **settings)
            loss_of(call(model, batch)).backward()
            references = [weakref.ref(x) for x in (model, *model.parameters())]
            del model
            assert [each() is None for each in references] == [True] * len(references), build.__name__
    finally:
        gc.enable()


def test_a_dropped_model_is_freed_at_once(ranks):
    ranks(2).run(drop_models)


def call_a_temporary():
    model, x = models.mlp()
    parallel, plain = pair(model, x, strategy="tensor")
    assert_near(copy.deepcopy(parallel).forward(x), plain(x))


def test_a_method_outlives_its_model(ranks):
    ranks(2).run(call_a_temporary)


def normalise_in_a_checkpoint(reentrant):
    x = torch.randn(5, 4)
    both = pair(Body(lambda self, h: checkpoint(self.norm, h, use_reentrant=reentrant).tanh()), x, strategy="data")
    for _ in range(2):
        assert_same_step(*both, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_updates_statistics_as_often_as_in_one_process(ranks, reentrant):
    ranks(2).run(normalise_in_a_checkpoint, reentrant)


class Differing(nn.Linear):
    def forward(self, x, array):
        return super().forward(x) * torch.from_numpy(array) * torch.tensor(self.scale)


def read_what_differs_by_rank():
    x, array, model = torch.randn(4, 6), np.ones(4, np.float32), Differing(6, 4)
    model.scale = 1.0
    parallel, _ = pair(model, (x, array), strategy="data")
    with pytest.raises(sp.ShardplanError, match="Ranks disagree on the values of argument 1"):
        parallel(x, array + rank())
    parallel.scale += rank()
    with pytest.raises(sp.ShardplanError, match=r"Ranks disagree on tensor .* gives mul: .*checksum"):
        parallel(x, array)


def test_data_that_differs_by_rank_is_an_error(ranks):
    ranks(2).run(read_what_differs_by_rank)


class GradientPenalty(nn.Sequential):
    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
        return F.mse_loss(slope.norm(dim=(1, 2)), torch.ones(len(x)))


def run_stock_modules(strategy):
    x = torch.randn(3, 5, 8)
    for model in [
        GradientPenalty(nn.Flatten(), nn.Linear(40, 6), nn.Tanh(), nn.Linear(6, 1)),
        parametrizations.weight_norm(nn.Conv1d(5, 4, 3)),
        parametrizations.spectral_norm(nn.Linear(8, 4)),
        nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, norm_first=True),
        nn.Sequential(nn.InstanceNorm1d(5, affine=True, track_running_stats=True), nn.RMSNorm(8), nn.PReLU()),
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(5, momentum=None)),
        nn.LSTM(8, 6, 2),
        nn.GRU(8, 6, bidirectional=True),
    ]:
        parallel, plain = pair(model, x, strategy=strategy)
        for _ in range(2):
            assert_same_step(parallel, plain, x)


@each_strategy
def test_stock_modules_with_unusual_insides(ranks, strategy):
    ranks(2).run(run_stock_modules, strategy)
