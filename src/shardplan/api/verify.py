"""Checking a parallel model against the plain one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardplan._torch import autograd, modules
from shardplan.api.example import arguments_of, device_of
from shardplan.api.parallelize import parallelize
from shardplan.api.planning import plan_of
from shardplan.api.plans import Plan
from shardplan.api.structure import take_apart
from shardplan.comm import rng
from shardplan.comm.agreement import failing_together
from shardplan.comm.default_job import default_job
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.engine.calls import autocasting
from shardplan.engine.leaves import Arguments, indices_text, leaves, with_leaves
from shardplan.engine.local_inputs import check_inputs, join_arguments
from shardplan.errors import ShardplanError

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_GRADIENT_FLOOR = 0.01


def verify(model: nn.Module, example: Any, **settings: Any) -> Plan:
    """Run one step on a plain and on a parallel copy of `model`, and compare outputs, gradients and buffers.

    Every rank must call this, with the keywords of `parallelize`. It raises naming the first tensor that differs, and
    otherwise returns the plan that it checked. In float32 a tensor may be off by 1e-4 of its largest entry, and a
    gradient by 1e-4 of 1% of the largest gradient if that is more. Dropout is turned off in both copies.
    """
    job = default_job()
    with failing_together(job, "verify"):
        device_of(model)
        arguments = arguments_of(example)
        check_inputs(inputs := settings.pop("inputs", "global"), padding := settings.pop("padding", None))
        plain, parallel = (_without_dropout(copy.deepcopy(model)) for _ in range(2))
    if inputs == "local":
        arguments, _ = join_arguments(job.all_ranks, *arguments, padding)
    parallelize(parallel, arguments[0] or arguments[1], **settings)
    device = device_of(parallel)
    for module, twin in zip(plain.modules(), parallel.modules(), strict=True):
        modules.buffer_table(module).update(
            {k: x if x is None else x.clone() for k, x in modules.buffer_table(twin).items()}
        )
    for name in dict(parallel.named_parameters()).keys() - dict(plain.named_parameters()).keys():
        owner, _, leaf = name.rpartition(".")  # The weights have untied it.
        setattr(plain.get_submodule(owner), leaf, copy.deepcopy(plain.get_parameter(name)))
    for own, given in zip(plain.parameters(), parallel.parameters(), strict=True):
        autograd.swap(own, nn.Parameter(gather(given.detach()), own.requires_grad))
    wholes = with_leaves(lambda _, x: _leaf(x, gather), arguments)
    generators = rng.generators_of(device)
    with rng.restoring(generators, python=True), torch.enable_grad():
        with rng.following_first_rank(job, generators, python=True), rng.restoring(generators, python=True):
            before = rng.state_digest(generators)
            expected = dict(_step(plain, wholes, autocasting(plan_of(parallel).autocast, device)))
            draws = rng.state_digest(generators) != before
        found = dict(_step(parallel, arguments, contextlib.nullcontext()))
    with failing_together(job, "verify"):
        _compare(
            expected,
            found,
            " The model draws random numbers, which differ when it is split: verify it in eval()." if draws else "",
        )
    return plan_of(parallel)


def _leaf(x: Any, make: Callable[[Tensor], Tensor]) -> Any:
    """A global tensor as a new leaf of the autograd graph. Anything else stays as it is."""
    return make(x.detach()).requires_grad_(x.requires_grad) if isinstance(x, GlobalTensor) else x


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = ("drop" in name and "rescale" not in name) or (name == "p" and "Dropout" in type(module).__name__)
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def _step(
    model: nn.Module, arguments: Arguments, around: contextlib.AbstractContextManager[Any]
) -> Iterator[tuple[str, Tensor | None]]:
    """Runs a backward from the scalar outputs, or from all if there are none, and gives each tensor to compare."""
    args, kwargs = copy.deepcopy(with_leaves(lambda _, x: _leaf(x, torch.clone), arguments))
    model.zero_grad()
    with around:
        returned = model(*args, **kwargs)
    names = {id(x): f"the output{indices_text(path)}" for path, x in leaves(returned)}
    outputs = take_apart(returned)[1]
    wholes = [gather(x) for x in outputs]
    yield from (
        (names.get(id(x), f"tensor {i} of the output"), whole.detach())
        for i, (x, whole) in enumerate(zip(outputs, wholes, strict=True))
    )
    trained = [x for x in wholes if x.requires_grad]
    losses = [x for x in trained if not x.ndim] or trained
    generator = torch.Generator().manual_seed(0)
    torch.autograd.backward(
        losses, [(torch.randn(x.shape, generator=generator) if x.ndim else torch.ones(())).to(x) for x in losses]
    )
    for name, parameter in model.named_parameters():
        yield f"the gradient of {name}", None if parameter.grad is None else gather(parameter.grad).to_dense()
    yield from ((f"the buffer {name}", gather(buffer)) for name, buffer in model.named_buffers())


def _largest(x: Tensor) -> float:
    return float(x.abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def _compare(expected: dict[str, Tensor | None], found: dict[str, Tensor | None], hint: str) -> None:
    gradients = {name: x for name, x in expected.items() if name.startswith("the gradient") and x is not None}
    floor = _GRADIENT_FLOOR * max(map(_largest, gradients.values()), default=0.0)
    for name in {**expected, **found}:
        want, got = expected.get(name), found.get(name)
        if want is None or got is None or (want.shape, want.dtype) != (got.shape, got.dtype):
            if want is not got:
                here, there = ("absent" if x is None else f"{tuple(x.shape)} {x.dtype}" for x in (got, want))
                raise ShardplanError(f"verify: {name} is {here} in parallel, but {there} in one process.")
            continue
        exact = not (want.is_floating_point() or want.is_complex())
        allowed = 0.0 if exact else _TOLERANCE[want.real.dtype] * max(_largest(want), floor * (name in gradients))
        if not (torch.equal(got, want) if exact else torch.allclose(got, want, rtol=0, atol=allowed, equal_nan=True)):
            error = float((got.double() - want.double() if exact else got - want).abs().max())
            raise ShardplanError(
                f"verify: {name} differs from one process's by {error:.3g}, where {allowed:.3g} is allowed.{hint}"
            )
