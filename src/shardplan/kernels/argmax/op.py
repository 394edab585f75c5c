"""The functions and their ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cachetools import FIFOCache
from torch import Tensor

from shardplan._torch.bindings import is_unwatched
from shardplan.errors import ShardplanError
from shardplan.host.memory import FRESH_FROM_THE_SYSTEM, new_buffer
from shardplan.kernels.argmax.problem import INFINITY_BITS, Problem, problem_of
from shardplan.kernels.library import define, runs_triton
from shardplan.layout.shards import Shape
from shardplan.layout.strides import memory_order

DTYPES = (*INFINITY_BITS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FEWEST_ENTRIES = 1 << 12
"""For a smaller tensor, torch is done before a kernel of ours has started."""
prepared: FIFOCache[tuple[Any, ...], Callable[[Tensor], Tensor]] = FIFOCache(1 << 10)


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype = torch.int64) -> Tensor:
    """Exactly `torch.argmax`, but faster: the first index wins a tie, and the first NaN wins over everything.

    `dtype` is that of the result, int64 or int32. `x` may be a global tensor.
    """
    return _call(ARGMAX, "argmax", x, dim, keepdim, dtype)


def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype = torch.int64) -> Tensor:
    """`argmax` for the smallest entry. Here too the first NaN wins."""
    return _call(ARGMIN, "argmin", x, dim, keepdim, dtype)


def _call(op: Any, name: str, x: Tensor, dim: Any, keepdim: bool, dtype: torch.dtype) -> Tensor:
    if is_unwatched(x) and (dim is None or type(dim) is int):
        return _run(name, x, dim, keepdim, dtype)  # With cold caches, the dispatcher takes as long as a megabyte.
    _check(name, x, dim, dtype)
    return op(x, dim, bool(keepdim), dtype)


def _check(name: str, x: Tensor, dim: Any, dtype: torch.dtype) -> None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
        raise ShardplanError(f"{name} takes a dense tensor, not {getattr(x, 'layout', type(x))}. Convert it first.")
    if x.dtype not in DTYPES:
        known = ", ".join(str(each).removeprefix("torch.") for each in DTYPES)
        raise ShardplanError(f"{name} does not take {x.dtype}. Convert x to one of {known}.")
    if dtype not in (torch.int64, torch.int32):
        raise ShardplanError(f"{name}'s dtype must be torch.int64 or torch.int32, not {dtype!r}.")
    ndim = max(x.ndim, 1)
    if dim is not None and (isinstance(dim, bool) or not hasattr(dim, "__index__") or not -ndim <= dim < ndim):
        raise ShardplanError(
            f"{name} got dim={dim!r} for the shape {tuple(x.shape)}. Pass None, or one from {-ndim} to {ndim - 1}."
        )
    n = x.numel() if dim is None or not x.ndim else x.shape[dim]
    if n == 0:
        raise ShardplanError(f"{name} of the shape {tuple(x.shape)} with dim={dim} is over no entries. Pass some.")
    if dtype == torch.int32 and n > 1 << 31:
        raise ShardplanError(f"An index among {n} entries does not fit int32. Pass dtype=torch.int64.")


def _result_shape(x: Tensor, dim: int | None, keepdim: bool) -> list[int]:
    reduced = range(x.ndim) if dim is None or not x.ndim else [dim % x.ndim]
    return [1 if at in reduced else size for at, size in enumerate(x.shape) if keepdim or at not in reduced]


def _fake(name: str, x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = torch.int64) -> Tensor:
    _check(name, x, dim, dtype)
    return x.new_empty(_result_shape(x, dim, keepdim), dtype=dtype)


def _run(name: str, x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = torch.int64) -> Tensor:
    key = name, x.shape, x.stride(), x.dtype, x.device, dim, keepdim, dtype, torch.get_num_threads()
    if (run := prepared.get(key)) is None:
        _check(name, x, dim, dtype)
        run = prepared[key] = _prepare(name, x, dim, bool(keepdim), dtype)
    return run(x)


def _prepare(name: str, x: Tensor, dim: int | None, keepdim: bool, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """All that depends on the shape and strides alone is worked out once."""
    if x.numel() < FEWEST_ENTRIES or not (x.is_cpu or runs_triton(x)):
        theirs = getattr(torch, name)
        return lambda x: theirs(x, dim, keepdim).to(dtype).contiguous()
    shape = _result_shape(x, dim, keepdim)
    found: tuple[Problem, Shape] | None
    if dim is None:
        found = (Problem(1, x.numel(), 1, 0, 1), ()) if x.is_contiguous() else None
    elif x.shape[dim] == 1:
        return lambda x: x.new_zeros(shape, dtype=dtype)
    else:
        found = problem_of(x.shape, x.stride(), dim % x.ndim)
    if found is None:
        return lambda x: _run(name, x.contiguous(), dim, keepdim, dtype)
    if runs_triton(x):
        from shardplan.kernels.argmax.gpu import prepare
    else:
        from shardplan.kernels.argmax.cpu import prepare
    (problem, strides), kept = found, _result_shape(x, dim, False)
    search = prepare(problem, x.dtype, name == "argmax", dtype)
    in_order = memory_order(kept, strides) == tuple(range(len(kept)))
    large, device = problem.outer * problem.inner * dtype.itemsize >= FRESH_FROM_THE_SYSTEM, x.device

    def run(x: Tensor) -> Tensor:
        search(x, out := new_buffer(x, shape, dtype) if large else torch.empty(shape, dtype=dtype, device=device))
        return out if in_order else out.as_strided(kept, strides).contiguous().view(shape)

    return run


ARGMAX, ARGMIN = (
    define(
        f"{name}(Tensor self, int? dim=None, bool keepdim=False, ScalarType dtype=long) -> Tensor",
        partial(_run, name),
        partial(_fake, name),
    )
    for name in ("argmax", "argmin")
)
TUNED = {torch.ops.aten.argmax.default: ARGMAX, torch.ops.aten.argmin.default: ARGMIN}
"""What runs in place of torch's ops, in plans and on split tensors."""
