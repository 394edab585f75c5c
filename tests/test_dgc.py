"""Gradient compression against a transcription of its formulas, which simulates all ranks in one process."""

import copy
import io
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.compare import assert_near, assert_same_step, pair, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardplan as sp
from shardplan import B, P, S, dgc
from shardplan.comm.gloo import GlooGroup

WARM_UP = {"rampup_begin_step": 2, "rampup_step": 4, "sparsity": [0.25, 0.75, 0.9375], "min_numel": 50}
SLOW_LINK = sp.Machine(matmul_rate=1e6, memory_bandwidth=1e9, op_overhead=1e-9, local_bandwidth=1e4)


class Formulas:
    """For one tensor. With `momentum` None there is error feedback alone, and `step` gives the gradient to use."""

    def __init__(
        self, w, ranks, lr=0.1, momentum=0.9, nesterov=False, weight_decay=0, decay="l2", clip_norm=None, **schedule
    ):
        self.w, self.n, self.t = w.detach().clone().flatten(), ranks, 0
        self.u, self.v = torch.zeros(2, ranks, w.numel(), dtype=w.dtype)
        vars(self).update(
            lr=lr, m=momentum, nesterov=nesterov, rate=weight_decay, l1=decay == "l1", c=clip_norm, **schedule
        )

    def prepared(self, g, limit):
        g = g * min(1, limit / g.norm()) if self.c else g
        return g + self.rate * (self.w.sign() if self.l1 else self.w)

    def step(self, grads):
        t, t0, m, grads = self.t, self.rampup_begin_step, self.m or 0, [g.flatten() for g in grads]
        self.t += 1
        if t < t0 or len(self.w) < self.min_numel:
            g = self.prepared(sum(grads) / self.n, self.c)
            self.u = m * self.u + g
            update = g + m * self.u[0] if self.nesterov else self.u[0]
        else:
            s = self.sparsity[min((t - t0) * len(self.sparsity) // self.rampup_step, len(self.sparsity) - 1)]
            update = torch.zeros_like(self.w)
            for u, v, grad in zip(self.u, self.v, grads, strict=True):
                g = self.prepared(grad, self.c and self.c * math.sqrt(self.n))
                u.copy_(m * (u + g) if self.nesterov else m * u + g)
                v += u + g if self.nesterov else u
                sent = v.abs().sort(descending=True, stable=True).indices[: max(1, round(len(v) * (1 - s)))]
                update[sent] += v[sent] / self.n
                u[sent] = v[sent] = 0
        self.w = self.w - self.lr * update
        return update


def assert_bit_identical(tensors):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [sp.gather(x).detach() for x in tensors])
    assert all(torch.equal(a, b) for each in everyones for a, b in zip(each, everyones[0], strict=True))


def follow_the_formulas(settings, dtype):
    n, shapes = dist.get_world_size(), [(4, 5, 2, 3), (7,), (301,)]
    first = [torch.randn(shape, dtype=dtype) for shape in shapes]
    first[0] = first[0].contiguous(memory_format=torch.channels_last)
    params = [nn.Parameter(w + rank()) for w in first]  # The optimizer takes rank 0's.
    optimizer = dgc.DGCMomentum(params, 0.1, **WARM_UP, **settings)
    references = [Formulas(w, n, **WARM_UP, **settings) for w in first]
    for _ in range(8):
        for p, reference in zip(params, references, strict=True):
            grads = torch.randn(n, *p.shape, dtype=dtype)
            p.grad = grads[rank()].clone()
            reference.step(grads)
        optimizer.step()
        for p, reference in zip(params, references, strict=True):
            state = optimizer.state[p]
            found = p.flatten(), state["momentum_buffer"].flatten(), state.get("residual", 0 * p).flatten()
            torch.testing.assert_close(found, (reference.w, reference.u[rank()], reference.v[rank()]))
        assert_bit_identical(params)
    assert optimizer.bytes_sent == (8 + 19) * (4 + dtype.itemsize) + 7 * dtype.itemsize
    assert optimizer.compression_ratio == 428 * dtype.itemsize / optimizer.bytes_sent


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, torch.float32),
        ({"nesterov": True, "weight_decay": 0.1, "clip_norm": 5.0}, torch.float32),
        ({"momentum": 0.5, "weight_decay": 0.1, "decay": "l1", "clip_norm": 2.0}, torch.float64),
    ],
    ids=str,
)
def test_every_step_follows_the_formulas(ranks, size, settings, dtype):
    ranks(size).run(follow_the_formulas, settings, dtype)


@pytest.mark.parametrize(("step", "nesterov"), [(0, False), (0, True), (15, True)])
def test_the_update_kernel(step, nesterov):
    w, g, u = before = torch.randn(3, 123, 321, dtype=torch.float64)
    param, grad, velocity = before.clone()
    dgc.dgc_momentum(
        param, grad, velocity, lr=0.001, momentum=0.0001, step=step, rampup_begin_step=10, ranks=2, nesterov=nesterov
    )
    u = u if step else 0.0001 * u + g / 2
    update = g / 2 if step else g / 2 + 0.0001 * u if nesterov else u
    torch.testing.assert_close((param, grad, velocity), (w - 0.001 * update, g, u), rtol=0, atol=1e-14)


def take_steps(optimizer, p, grads):
    for grad in grads:
        p.grad = grad
        optimizer.step()


def known_values():
    w = nn.Parameter(torch.zeros(1))
    take_steps(dgc.DGCMomentum([w], 1.0, rampup_begin_step=5, min_numel=0), w, torch.ones(2, 1))
    assert w.item() == pytest.approx(-2.9)

    # Nothing is lost: with whole numbers, what was sent and what is held add up exactly.
    w, grads = nn.Parameter(torch.zeros(200)), torch.randint(-9, 9, (2, 6, 200)).float()
    take_steps(optimizer := dgc.DGCMomentum([w], 2.0, 0.0, sparsity=0.9, min_numel=0), w, grads[rank()])
    dist.all_reduce(held := optimizer.state[w]["residual"].clone())
    assert held.any() and w.any() and torch.equal(held - w, grads.sum((0, 1)))

    # Sending everything is plain SGD.
    w = nn.Parameter(torch.zeros(200))
    take_steps(dgc.DGCMomentum([w], 2.0, sparsity=0, min_numel=0), w, grads[rank()])
    assert torch.equal(-w, grads.sum((0, 1)))

    # Updates too small for bfloat16 add up in the master copy, which a state dict keeps in float32.
    w = nn.Parameter(torch.ones(100, dtype=torch.bfloat16))
    optimizer = dgc.DGCMomentum([w], 2**-12, 0.0, sparsity=0.75, min_numel=0)
    for _ in range(16):
        take_steps(optimizer, w, torch.ones(4, 100, dtype=torch.bfloat16))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert {x.dtype for x in optimizer.state[w].values()} == {torch.float32} and w.unique().tolist() == [1 - 2**-6]


def test_known_values(ranks):
    ranks(2).run(known_values)


def skipping():
    params = [nn.Parameter(torch.randn(n)) for n in (100, 3)]
    optimizer, scaler = dgc.DGCMomentum(params, 0.1, sparsity=0.9, min_numel=50), torch.amp.GradScaler("cpu")
    references = [Formulas(p, 2, **{**WARM_UP, "rampup_begin_step": 0, "sparsity": [0.9]}) for p in params]
    for bad in (0, math.nan, math.inf, 0):
        grads = [torch.randn(2, len(p)) for p in params]
        grads[bad != bad][1, 2] += bad
        optimizer.zero_grad()
        scaler.scale(sum((p * g[rank()]).sum() for p, g in zip(params, grads, strict=True))).backward()
        scaler.step(optimizer)
        scaler.update()
        for p, reference, each in zip(params, references, grads, strict=True):
            if not bad:
                reference.step(each)
            torch.testing.assert_close(p, reference.w)
        torch.testing.assert_close(optimizer.state[params[0]]["residual"], references[0].v[rank()])
    assert (optimizer.skipped_steps, optimizer.param_groups[0]["steps_taken"]) == (2, 2)


def test_a_gradient_that_is_not_finite_skips_the_step_on_all_ranks(ranks):
    ranks(2).run(skipping)


def groups_and_sparse_gradients():
    def build():
        torch.manual_seed(0)
        return nn.ModuleList([nn.Embedding(500, 4, sparse=True), nn.Linear(4, 1), nn.Linear(2, 2)])

    def loss(model, who):  # Only rank 1 uses the second module, and none the third.
        rows = model[0](torch.tensor([3, 3, 7 + who, 9][: 3 + who]))
        return model[1](rows).sum() if who else rows.square().sum()

    ours, theirs = build(), build()
    optimizers = [
        kind([{"params": model[0].parameters()}], 0.1, 0.9, **more)
        for kind, model, more in ((dgc.DGCMomentum, ours, {"min_numel": 10}), (torch.optim.SGD, theirs, {}))
    ]
    for optimizer, model in zip(optimizers, (ours, theirs), strict=True):
        optimizer.add_param_group({"params": list(model[1:].parameters()), "lr": 0.01, "weight_decay": 0.5})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for _ in range(3):
            optimizer.zero_grad()
            (loss(model, rank()) if model is ours else (loss(model, 0) + loss(model, 1)) / 2).backward()
            if model is theirs:
                model[0].weight.grad = model[0].weight.grad.to_dense()
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert optimizers[0].bytes_sent == 12 * 8 + 5 * 4


def test_groups_schedulers_and_sparse_or_absent_gradients(ranks):
    ranks(2).run(groups_and_sparse_gradients)


def net():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 2)).double()


def one_way_in(way, adam):
    """Each way ends where the formulas do, given the gradients of each rank's own rows."""
    n, plain, xs = dist.get_world_size(), net(), torch.randn(8, 12, 8, dtype=torch.float64)
    model, settings = copy.deepcopy(plain), {**WARM_UP, "clip_norm": 0.05}
    if way == "parallelize":
        sp.parallelize(model, xs[0], strategy="data", machine=SLOW_LINK, compression=dgc.Compression(0.9375, 50))
        assert sp.plan_of(model).compressed == {"0.weight": (0,), "2.weight": (0,)}
    more = {"momentum": None} if adam else {"weight_decay": 0.01}
    references = [Formulas(p, n, **settings, **more) for p in plain.parameters()]
    if adam:
        optimizer, theirs = (
            dgc.ErrorFeedback(torch.optim.Adam(model.parameters()), **settings),
            torch.optim.Adam(plain.parameters()),
        )
    else:
        optimizer = dgc.DGCMomentum(model.parameters(), 0.1, **settings, **more)
    if way == "ddp":
        dgc.attach(model := DistributedDataParallel(model, bucket_cap_mb=1e-3), optimizer)
    for x in xs:
        optimizer.zero_grad()
        for _ in range(2):  # With accumulation.
            (model(x if way == "parallelize" else x.chunk(n)[rank()]).square().mean() / 2).backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        grads = zip(
            *(torch.autograd.grad(plain(rows).square().mean(), plain.parameters()) for rows in x.chunk(n)), strict=True
        )
        for p, reference, each in zip(plain.parameters(), references, grads, strict=True):
            p.grad = reference.step(each).view(p.shape)
            p.data = p.data if adam else reference.w.view(p.shape)
        if adam:
            theirs.step()
        for got, want in zip(model.parameters(), plain.parameters(), strict=True):
            assert_near(got, want, tolerance=1e-9)
    assert optimizer.compression_ratio > 4
    assert_bit_identical(model.parameters())


@pytest.mark.parametrize("adam", [False, True], ids=["momentum", "adam"])
@pytest.mark.parametrize(("way", "size"), [("plain", 2), ("ddp", 2), ("parallelize", 3)])
def test_each_way_in(ranks, way, size, adam):
    ranks(size).run(one_way_in, way, adam)


def sharded_and_compressed():
    x, pins = torch.randn(12, 8, dtype=torch.float64), {"0.weight": (B, S(0)), "2.weight": (B, S(1))}
    settings = {"mesh": sp.Mesh((2, 2)), "machine": SLOW_LINK, "compression": dgc.Compression(0.9, 50), "pins": pins}
    model, plain = pair(net(), x, strategy="data", **settings)
    assert_same_step(model, plain, x, tolerance=1e-9)  # The gradients are exact, whatever reads them.
    assert [model[i].weight.grad.sbp for i in (0, 2, 4)] == [(P, S(0)), (P, S(1)), (B, B)]
    assert_same_step(model, plain, x[:1], tolerance=1e-9)
    for each in (model, plain):
        torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01)
        torch.optim.AdamW(each.parameters(), eps=1e-3).step()
    optimizer = dgc.DGCMomentum(model.parameters(), 1.0, 0.0, sparsity=0.75, min_numel=50)
    optimizer.step()
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(got - optimizer.state[got].get("residual", 0), want - want.grad, tolerance=1e-9)
    assert optimizer.bytes_sent == (64 + 96) // 4 * 12


def test_a_plan_may_shard_on_one_axis_and_compress_on_another(ranks):
    ranks(4).run(sharded_and_compressed)


def test_the_planner_compresses_only_when_asked_and_where_it_pays(tmp_path):
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))), torch.empty(256, 2048)

    def plan(bandwidth, **settings):
        machine = sp.Machine(ranks_per_machine=2, local_bandwidth=1e11, local_latency=1e-6, remote_bandwidth=bandwidth)
        return sp.plan(model, x, mesh=sp.Mesh((2, 2)), machine=machine, **settings)

    lossless, lossy = plan(1e7), plan(1e7, compression=dgc.Compression())
    assert not lossless.compressed and not plan(1e11, compression=dgc.Compression()).compressed
    assert lossy.compressed == {f"{i}.weight": (0,) for i in range(4)} and lossy.step_time < lossless.step_time
    assert all(isinstance(lossy.layouts[name][1], S) for name in lossy.compressed)
    assert "compresses  {0..3}.weight on axis 0" in str(lossy)
    lossy.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json").compressed == lossy.compressed


def misuse():
    model = net()
    for call, message in [
        (lambda: dgc.DGCMomentum(model.parameters(), 0.1, sparsity=[0.5, 1.0]), r"sparsity must be in \[0, 1\)"),
        (lambda: dgc.DGCMomentum(model.parameters(), 0.1, sparsity=0.5 - rank()), "On rank 1: sparsity"),
        (lambda: dgc.DGCMomentum(model.parameters(), 0.1, sparsity=rank() / 2), "disagree on sparsity of group 0"),
        (lambda: dgc.DGCMomentum(model[2 * rank()].parameters(), 0.1), "disagree on parameter 0"),
        (lambda: dgc.DGCMomentum(model.parameters(), -1), "lr must be"),
        (lambda: dgc.DGCMomentum(model.parameters(), 0.1, rampup_step=0), "rampup_step must be"),
        (lambda: dgc.Compression(sparsity=math.nan), "sparsity must be"),
        (lambda: sp.Config(compression=0.999), "shardplan.dgc.Compression"),
        (lambda: dgc.ErrorFeedback(model), "wraps an ordinary optimizer"),
        (lambda: dgc.attach(model, None), "takes a DistributedDataParallel"),
        (
            lambda: dgc.attach(DistributedDataParallel(model), dgc.DGCMomentum(model[0].parameters(), 0.1)),
            "of 2.weight",
        ),
        (
            lambda: dgc.dgc_momentum(
                *(torch.zeros(n) for n in (2, 1, 2)), lr=1, momentum=0, step=0, rampup_begin_step=0, ranks=1
            ),
            "grad is",
        ),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            call()
    optimizer = dgc.DGCMomentum(model.parameters(), 0.1)
    F.mse_loss(model(torch.zeros(8).double()), torch.ones(2).double()).backward()
    optimizer.param_groups[0]["lr"] += rank()
    with pytest.raises(sp.ShardplanError, match="disagree on lr"):
        optimizer.step()


def test_misuse_raises_on_every_rank(ranks):
    ranks(2).run(misuse)


def list_in_two_orders():
    bare = [nn.Parameter(torch.randn(6, 6)) for _ in range(2)]
    planned = sp.parallelize(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(4, 6), strategy="zero")
    torch.manual_seed(rank())
    seeded_apart = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    for weights in (bare, *([layer.weight for layer in model] for model in (planned, seeded_apart))):
        before = [sp.gather(w).clone() for w in weights]
        with pytest.raises(sp.ShardplanError, match="parameter 0 of rank 0 is parameter 1 of rank 1"):
            dgc.DGCMomentum(weights[::-1] if rank() else weights, 0.1)
        assert all(map(torch.equal, map(sp.gather, weights), before))
        dgc.DGCMomentum(weights, 0.1)
        assert_bit_identical(weights)


def test_parameters_in_another_order_are_refused(ranks):
    ranks(2).run(list_in_two_orders)


def compressed_layer():
    x, compression = torch.randn(8, 128), dgc.Compression(0.99, 50)
    settings = {"strategy": "data", "machine": SLOW_LINK, "compression": compression}
    model = sp.parallelize(nn.Linear(128, 128, bias=False), x, **settings)
    assert sp.plan_of(model).compressed == {"weight": (0,)}
    return model, x, dgc.DGCMomentum(model.parameters(), 0.1, sparsity=0.99, min_numel=50)


def scale_compressed_gradients():
    weights = []
    random.seed(0)  # Or each call would send rank 0's states.
    np.random.seed(0)
    for way in ("unscaled", "scaled", "unscaled by hand"):
        torch.manual_seed(0)
        model, x, optimizer = compressed_layer()
        scaler = torch.amp.GradScaler("cpu", enabled=way != "unscaled")
        for _ in range(3):
            sizes = []

            def exchange(group, outgoing, *args, sizes=sizes, real=GlooGroup.exchange):
                sizes.append(outgoing[1 - rank()].nbytes)
                return real(group, outgoing, *args)

            with mock.patch.object(GlooGroup, "exchange", exchange):
                scaler.scale(model(x).square().mean()).backward()
                if way == "unscaled by hand":
                    scaler.unscale_(optimizer)
                    torch._foreach_div_([model.weight.grad], 1.0)
                scaler.step(optimizer)
                scaler.update()
                torch._foreach_zero_([model.weight.grad])
        assert optimizer.bytes_sent == 164 * 8 and sum(sizes) < optimizer.bytes_sent + 256
        weights.append(sp.gather(model.weight))
    assert torch.equal(weights[0], weights[1]) and torch.equal(weights[0], weights[2])


def test_a_grad_scaler_leaves_gradients_compressed(ranks):
    ranks(2).run(scale_compressed_gradients)


def read_compressed_gradients():
    model, x, optimizer = compressed_layer()
    model(x).square().mean().backward()
    assert model.weight.grad.norm() > 0
    optimizer.step()
    assert optimizer.bytes_sent == 164 * 8 + 128 * 128 * 4 and optimizer.compression_ratio < 1
    optimizer.step()
    assert optimizer.bytes_sent == 164 * 8
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        for foreach in (False, True):
            with pytest.raises(sp.ShardplanError, match="pass DGCMomentum clip_norm"):
                clip(model.parameters(), 0.01, foreach=foreach)


def test_reading_a_compressed_gradient_is_counted_and_clipping_it_is_refused(ranks):
    ranks(2).run(read_compressed_gradients)


def overflow_on_one_rank(wrapped, clamped):
    w, scaler = nn.Parameter(torch.zeros(4)), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = dgc.ErrorFeedback(torch.optim.SGD([w], 1.0)) if wrapped else dgc.DGCMomentum([w], 1.0, 0.0)
    for factor in (math.inf if rank() else 1, 1):
        optimizer.zero_grad()
        scaler.scale(w.sum() * factor).backward()
        if clamped:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_([w], 5)
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), w.tolist()) == (512, [-1] * 4)


@pytest.mark.parametrize(("wrapped", "clamped"), [(False, False), (True, False), (False, True)])
def test_an_overflow_on_one_rank_lowers_the_scale_on_all(ranks, wrapped, clamped):
    ranks(2).run(overflow_on_one_rank, wrapped, clamped)


def change_the_wrapped_optimizer():
    for saved_before_wrapping in (False, True):
        inner = torch.optim.SGD([w := nn.Parameter(torch.zeros(1))], 1.0)
        early, optimizer = inner.state_dict(), dgc.ErrorFeedback(inner)
        take_steps(optimizer, w, torch.ones(1, 1))
        inner.load_state_dict(early if saved_before_wrapping else inner.state_dict())
        optimizer.param_groups[0]["lr"] = 0.125
        take_steps(optimizer, w, torch.ones(1, 1))
        assert (w.item(), inner.param_groups[0]["steps_taken"]) == (-1.125, 2)

    inner.add_param_group({"params": [late := nn.Parameter(torch.zeros(1))], "lr": 2.0})
    take_steps(optimizer, late, torch.full((1, 1), float(rank())))
    assert late.item() == -1
    twin = copy.deepcopy(optimizer)
    assert twin.param_groups is twin.optimizer.param_groups is not inner.param_groups


def test_a_wrapper_keeps_the_groups_of_the_optimizer_that_it_wraps(ranks):
    ranks(2).run(change_the_wrapped_optimizer)


@pytest.mark.parametrize("step", [0, 15])
def test_the_update_kernel_takes_tensors_for_numbers(step):
    numbers = {"lr": 0.125, "momentum": 0.5, "step": step, "rampup_begin_step": 10, "ranks": 2}
    got, want = torch.randn(3, 5).repeat(2, 1, 1)
    dgc.dgc_momentum(*got, **{name: torch.tensor([float(x)]) for name, x in numbers.items()}, nesterov=True)
    dgc.dgc_momentum(*want, **numbers, nesterov=True)
    assert torch.equal(got, want)
    with pytest.raises(sp.ShardplanError, match="lr must be a real number"):
        dgc.dgc_momentum(*got, **{**numbers, "lr": torch.ones(2)})


def settings_as_tensors():
    numbers = {"lr": 0.5, "momentum": 0.5, "weight_decay": 0.25, "clip_norm": 2.0, "sparsity": 0.75, "min_numel": 8}
    grads, weights = torch.randn(2, 3, 40), [nn.Parameter(torch.ones(40)) for _ in range(2)]
    for w, settings in zip(weights, (numbers, {k: torch.tensor([x]) for k, x in numbers.items()}), strict=True):
        take_steps(dgc.DGCMomentum([w], rampup_begin_step=1, **settings), w, grads[rank()])
    assert torch.equal(*weights)


def test_the_optimizer_takes_tensors_for_numbers(ranks):
    ranks(2).run(settings_as_tensors)


def set_half_weights_between_steps():
    w = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    take_steps(optimizer := dgc.DGCMomentum([w], 2**-10, 0.0), w, torch.ones(1, 2, dtype=torch.bfloat16))
    w.data[0] = 4
    take_steps(optimizer, w, torch.ones(3, 2, dtype=torch.bfloat16))
    assert w.tolist() == [4, 1 - 2**-8]


def test_the_master_copy_follows_weights_that_the_script_sets(ranks):
    ranks(2).run(set_half_weights_between_steps)


def load_the_first_ranks_state(wrapped):
    w, settings = nn.Parameter(torch.zeros(40)), {"sparsity": 0.9, "min_numel": 0}
    optimizer = dgc.ErrorFeedback(torch.optim.Adam([w]), **settings) if wrapped else dgc.DGCMomentum([w], 1, **settings)
    take_steps(optimizer, w, torch.randn(2, 2, 40)[rank()])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    dist.all_gather_object(files := [None, None], file.getvalue())
    optimizer.load_state_dict(torch.load(io.BytesIO(files[0])))
    with pytest.raises(sp.ShardplanError, match=r"on rank 1 has loaded the state_dict of another rank.*shardplan.save"):
        optimizer.step()
    optimizer.load_state_dict(torch.load(io.BytesIO(files[rank()])))
    optimizer.step()
    assert optimizer.param_groups[0]["steps_taken"] == 3


@pytest.mark.parametrize("wrapped", [False, True])
def test_another_ranks_residuals_are_refused(ranks, wrapped):
    ranks(2).run(load_the_first_ranks_state, wrapped)
