"""Comparing a parallel model with plain PyTorch in one process. This does not use `verify`, which is tested by it."""

import contextlib
import copy
import itertools
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist

import shardplan as sp

# Compute is so dear here that "auto" splits even tiny models.
SLOW_CORES = sp.Machine(matmul_rate=1e5, conv_rate=1e5, memory_bandwidth=1e6, optimizer_rate=1e4, local_bandwidth=1e6)

STRATEGIES = ["auto", "data", "zero", "tensor"]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def rank():
    return dist.get_rank()


def whole_mesh():
    return sp.Mesh(dist.get_world_size())


def warns_on_the_first_rank(match):
    return contextlib.nullcontext() if rank() else pytest.warns(sp.ShardplanWarning, match=match)


def call(model, batch):
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def tensors_of(output):
    items = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    return [x for x in items if isinstance(x, torch.Tensor)]


def loss_of(output):
    first = tensors_of(output)[0]
    return first if first.ndim == 0 else first.square().mean()


def assert_near(got, want, what="", floor=0.0, tolerance=1e-4):
    """Within `tolerance` of the tensor's largest entry, or of `floor` if that is more."""
    assert (got is None) == (want is None), what
    if want is not None:
        assert got.layout == want.layout, what
        got, want = (x.to_dense() if x.is_sparse else x for x in (got, want))
        scale = max(want.detach().abs().max().item(), floor) if want.numel() and want.is_floating_point() else 0
        torch.testing.assert_close(
            sp.gather(got), want, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
        )


def assert_same_gradients(parallel, plain, tolerance=1e-4):
    floor = 0.01 * max(p.grad.to_dense().abs().max().item() for p in plain.parameters() if p.grad is not None)
    for (name, got), want in zip(parallel.named_parameters(), plain.parameters(), strict=True):
        assert_near(got.grad, want.grad, f"gradient of {name}", floor, tolerance)


def assert_same_state(parallel, plain, tolerance=1e-4):
    for (name, got), want in zip(parallel.state_dict().items(), plain.state_dict().values(), strict=True):
        assert_near(got, want, name, tolerance=tolerance)


def assert_same_step(parallel, plain, batch, loss=loss_of, tolerance=1e-4):
    """Outputs, every gradient and every buffer, after one forward and backward of each."""
    outputs = []
    for model in (parallel, plain):
        model.zero_grad()
        outputs.append(call(model, batch))
        loss(outputs[-1]).backward()
    assert type(outputs[0]) is type(outputs[1]) or isinstance(outputs[0], sp.GlobalTensor)
    for index, (got, want) in enumerate(zip(*map(tensors_of, outputs), strict=True)):
        assert_near(got, want, f"output {index}", tolerance=tolerance)
    assert_same_gradients(parallel, plain, tolerance)
    for (name, got), want in zip(parallel.named_buffers(), plain.buffers(), strict=True):
        assert_near(got, want, f"buffer {name}", tolerance=tolerance)


def pair(model, batch, **settings):
    """The model, parallelized, and a plain copy of it."""
    plain = copy.deepcopy(model)
    return sp.parallelize(model, batch, **{"machine": SLOW_CORES, **settings}), plain


def peak_bytes(run):
    """The most that torch's allocator has handed out during `run`.

    The profiler remembers blocks that outlive it, and may take a later block for one of them. So use new ranks.
    """
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
