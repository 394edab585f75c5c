"""What only GPUs do by default, done on CPU ranks, where its values can be checked."""

import copy
import importlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import gpu_ways, models
from support.compare import (
    assert_near,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    call,
    each_strategy,
    loss_of,
    pair,
    rank,
    whole_mesh,
)
from support.gpu_ways import taking_gpu_ways
from support.stand_ins import attention_with_dropout
from torch import nn
from torch.utils._pytree import tree_map_only

import shardplan as sp
from shardplan import B, P, S, dgc
from shardplan._torch import inductor
from shardplan.comm.default_job import default_job
from shardplan.dgc import batches
from shardplan.executor import replay
from shardplan.moe import MoE, grouped
from shardplan.ops import unsteady
from shardplan.ops.registry import kernel_overrides


def train(name, strategy, mesh):
    model, batch = models.MODELS[name]()
    with taking_gpu_ways(mesh):
        assert_same_step(*pair(model, batch, strategy=strategy, mesh=mesh), batch)


@each_strategy
@pytest.mark.parametrize(("name", "shape"), [("gpt2", (3,)), ("llama", (2, 2)), ("unet", (3,))], ids=str)
def test_a_step_by_native_collectives(ranks, name, shape, strategy):
    ranks(sp.Mesh(shape).size).run(train, name, strategy, sp.Mesh(shape))


def train_under_autocast(mesh):
    model, batch = models.llama()
    with taking_gpu_ways(mesh), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_same_step(*pair(model, batch, strategy="zero", mesh=mesh), batch, tolerance=5e-2)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_weights_are_fetched_with_their_casts(ranks, shape):
    ranks(sp.Mesh(shape).size).run(train_under_autocast, sp.Mesh(shape))


def sum_in_float32():
    """bfloat16 holds 258, but would round 256 + 1 to 256."""
    x = torch.tensor([256.0, 1.0, 1.0])[:, None].expand(3, 5).bfloat16()
    with taking_gpu_ways(whole_mesh()):
        for sbp in (B, S(0)):
            assert sp.gather(sp.from_local(x[rank()], mesh=whole_mesh(), sbp=P).to_global(sbp)).unique() == 258
        for strategy in ("data", "zero"):
            model, _ = pair(nn.Linear(5, 4).bfloat16(), x, strategy=strategy)
            model(x).sum().backward()
            assert sp.gather(model.weight.grad).unique() == 258


def test_half_precision_gradients_are_summed_in_float32(ranks):
    ranks(3).run(sum_in_float32)


def round_apart(strategy, mesh, planned):
    """Each rank's convolutions are off by their own amount, as those that add with atomics are."""

    def noisy(op, *args):
        return tree_map_only(torch.Tensor, lambda x: x * (1 + 1e-6 * rank()), op(*args))

    ops = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default
    model, batch = models.unet()
    parallel, plain = pair(model, batch, strategy=strategy, mesh=mesh)
    with (
        taking_gpu_ways(mesh),
        mock.patch.object(unsteady, "DEVICE", "cpu"),
        mock.patch.dict(kernel_overrides, {op: partial(noisy, op) for op in ops}),
    ):
        default_job().dispatch_entries.clear()
        loss_of(parallel(*batch) if planned else type(parallel).forward(parallel, *batch)).backward()
    loss_of(plain(*batch)).backward()
    assert_same_gradients(parallel, plain)
    return [sp.gather(p.grad) for p in parallel.parameters()]


@pytest.mark.parametrize(
    ("strategy", "shape", "planned"), [("replicate", (3,), True), ("tensor", (2, 2), True), ("replicate", (2,), False)]
)
def test_replicas_get_the_same_bits_from_kernels_that_vary(ranks, strategy, shape, planned):
    first, *others = ranks(sp.Mesh(shape).size).run(round_apart, strategy, sp.Mesh(shape), planned)
    for each in others:
        torch.testing.assert_close(each, first, rtol=0, atol=0)


def swap_an_expanded_shard():
    with taking_gpu_ways(whole_mesh()):
        x = sp.distribute(torch.arange(8.0)[:, None], mesh=whole_mesh(), sbp=S(0)).expand(8, 64)
        assert torch.equal(sp.gather(x.to_global(S(1))), torch.arange(8.0)[:, None].expand(8, 64))


def test_an_all_to_all_of_an_expanded_shard(ranks):
    ranks(2).run(swap_an_expanded_shard)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else super().forward(x).tanh()


def differ_in_values():
    x = torch.ones(4, 3)
    own = x * (1 - 2 * rank())
    with taking_gpu_ways(whole_mesh()):
        for model in (nn.Linear(3, 2), Branching(3, 2)):
            parallel, plain = pair(model, x)
            for mode in (torch.enable_grad, torch.no_grad):
                with mode(), pytest.raises(sp.ShardplanError, match="disagree on the values of argument 0"):
                    parallel(own)
            with pytest.raises(sp.ShardplanError, match="disagree on a plain tensor in"):
                (parallel(x) * own[:, :2]).sum().backward()
            assert_same_step(parallel, plain, x)


def test_late_checksums_still_end_the_call_that_differs(ranks):
    ranks(2).run(differ_in_values)


def compress_in_batches(dtype, wrapped, planned):
    def trained(batched):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(4)), nn.Linear(12, 3)).to(dtype)
        rows = torch.randn(5, 2, 6, 12).to(dtype)
        if planned:
            compression = dgc.Compression(sparsity=0.9, min_numel=20)
            machine = sp.Machine(local_bandwidth=1e3)
            sp.parallelize(model, rows[0].flatten(0, 1), strategy="data", compression=compression, machine=machine)
        settings = {"rampup_begin_step": 1, "sparsity": 0.9, "min_numel": 20, "clip_norm": 0.05}
        if wrapped:
            optimizer = dgc.ErrorFeedback(torch.optim.SGD(model.parameters(), 0.1), **settings)
        else:
            optimizer = dgc.DGCMomentum(model.parameters(), 0.1, weight_decay=0.01, nesterov=True, **settings)
        with mock.patch.object(batches, "is_batched", lambda device: batched):
            for step, x in enumerate(rows):
                optimizer.param_groups[0]["min_numel"] = 20 if step < 4 else 1000
                model(x.flatten(0, 1) if planned else x[rank()]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                assert (optimizer.compression_ratio > 1) == (0 < step < 4)
        return sp.full_state_dict(model)

    torch.testing.assert_close(trained(True), trained(False))


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_batched_dgc_step_is_the_step_of_each_parameter(ranks, dtype, wrapped, planned):
    ranks(2).run(compress_in_batches, dtype, wrapped, planned)


@pytest.mark.parametrize("gated", [False, True])
def test_experts_by_grouped_matmuls(gated):
    torch.manual_seed(0)
    layer, x = MoE(8, 12, 9, gated=gated), torch.randn(3, 8, requires_grad=True)  # Some experts are idle.
    wanted = torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])
    with mock.patch.object(grouped, "has_grouped_kernel"), mock.patch.object(F, "grouped_mm", wraps=F.grouped_mm) as op:
        torch.testing.assert_close(torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()]), wanted)
    assert op.call_count == 6


def attend_with_dropout():
    """The result is linear in the values, so the two products are equal only if the backward has the same mask."""
    q, k, v, grad = torch.randn(4, 3, 4, 5, 8, dtype=torch.float64)
    with attention_with_dropout() as attend:
        for sbps in ((S(0), S(1), B, S(1)), (S(1), S(1), S(1), S(0)), (B, B, B, S(2))):
            *operands, tangent = (
                sp.distribute(x, mesh=whole_mesh(), sbp=sbp) for x, sbp in zip((q, k, v, grad), sbps, strict=True)
            )
            out = attend(*operands[:2], operands[2].requires_grad_(), 0.5)[0]
            out.backward(tangent)
            assert out.sbp == (S(0),)
            assert_near((operands[2].grad * v).sum(), sp.gather(out * grad).sum(), tolerance=1e-12)


def test_attention_with_dropout_is_split_op_by_op(ranks):
    ranks(2).run(attend_with_dropout)


def replay_steps(name, strategy):
    model, batch = models.MODELS[name]()
    if isinstance(batch, dict):
        batch.pop("attention_mask", None)
    api = importlib.import_module("shardplan.api.parallelize")
    target = api._target
    with (
        mock.patch.object(api, "_target", lambda *args: target(*args)._replace(replayed=True)),
        mock.patch("shardplan.engine.compiling.missing_compiler", lambda device: None),
        mock.patch.object(inductor, "compiled", lambda function, inputs: function),
        mock.patch.object(replay, "capture", gpu_ways.capture_on_cpu),
    ):
        parallel, plain = both = pair(model, batch, strategy=strategy, compile=True)

        def other_batch():
            order = torch.randperm(3)
            return torch.utils._pytree.tree_map(lambda x: x[order].roll(1, -1), batch)

        def replays_in(step):
            gpu_ways.replays.clear()
            step()
            return len(gpu_ways.replays)

        def plain_step():
            assert_same_step(parallel, plain, other_batch())
            for each in both:
                torch.optim.SGD(each.parameters(), 0.01).step()

        assert [replays_in(plain_step) for _ in range(4)] == [0, 1, 2, 2]

        # Two forwards before a backward, gradients that accumulate, and results that are kept.
        first, second = other_batch(), other_batch()
        for each in both:
            each.zero_grad()
            kept = call(each, first)
            before = loss_of(kept).item()
            sum(map(loss_of, (kept, call(each, second)))).backward()
            for _ in range(2):
                loss_of(call(each, second)).backward()
            assert loss_of(kept).item() == before
        assert_same_gradients(parallel, plain)

        # Only one rank keeps a gradient.
        plain_step()
        held = next(parallel.parameters()).grad.to_local() if rank() == dist.get_world_size() - 1 else torch.zeros(1)
        values = held.clone()
        assert replays_in(plain_step) == 1 and torch.equal(held, values)
        del held
        assert replays_in(plain_step) == 2

        for each in both:
            each.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
        plain_step()
        assert_same_state(parallel, plain)


@pytest.mark.parametrize(("name", "strategy"), [("llama", "zero"), ("gpt2", "tensor"), ("unet", "data")])
def test_a_replayed_step_gives_one_process_results(ranks, name, strategy):
    ranks(2).run(replay_steps, name, strategy)
