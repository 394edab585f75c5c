"""A rank's part of the random ops in `BY_POSITION`.

SplitMix64 gives 32 bits for each row of the last dim, and 32 for each column. An entry mixes their sum with the two
rounds of "lowbias32" (Wellons, "Prospecting for hash functions", 2018), which vector units do at the speed of a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.bindings import is_ordinary
from shardplan.comm.job import JobMesh
from shardplan.comm.rng import seed_for
from shardplan.ir.graph import Call
from shardplan.kernels.library import cpu_kernels, runs_optional_kernels, runs_triton
from shardplan.kernels.random_fill import fill_by_position, mixed, positions, signed
from shardplan.layout.sbp import B, Layout, S
from shardplan.layout.shards import Shape, local_shape
from shardplan.layout.signatures import Signature
from shardplan.layout.strides import memory_order
from shardplan.ops.registry import aten

ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B - (1 << 32)))
_CHUNK = 1 << 16
"""Entries that stay in a CPU's cache from pass to pass."""


def drawing(call: Call, signature: Signature, job_mesh: JobMesh, device: torch.device) -> Callable[..., Any]:
    """A function from a key and the operands' shards to the results."""
    spec, layout, named = call.outputs[0], signature.outputs[0], schema.named_arguments(call.op, call.args, call.kwargs)
    assert spec is not None
    mask = partial(_mask, spec.shape, layout, job_mesh)
    if call.op is aten.bernoulli.p:
        return partial(_bernoulli, mask, named["p"])
    if call.op is aten.native_dropout.default:
        return partial(_dropout, mask, 1 - named["p"])
    shape = local_shape(spec.shape, layout, job_mesh.mesh, job_mesh.coordinate)

    def fill(key: int) -> Tensor:
        result = torch.empty(shape, dtype=spec.dtype, device=named["device"] or device)
        fill_by_position(result, spec.shape, layout, job_mesh, signed(key), normal=call.op is aten.randn.default)
        return result

    return fill


def _bernoulli(mask: Callable[..., Tensor], chance: float, key: int, x: Tensor) -> Tensor:
    if x.dtype is torch.float32 and x.is_contiguous() and _runs_kernel(x):
        return mask(key, chance, x.device, x.dtype)
    return torch.empty_like(x).copy_(mask(key, chance, x.device))


def _runs_kernel(x: Tensor) -> bool:
    return x.is_cpu and x.numel() >= _CHUNK and runs_optional_kernels() and is_ordinary(x)


def _dropout(mask: Callable[..., Tensor], chance: float, key: int, x: Tensor) -> tuple[Tensor, Tensor]:
    kept = mask(key, chance, x.device)
    if memory_order(x.shape, x.stride()) != memory_order(kept.shape, kept.stride()):
        kept = torch.empty_like(x, dtype=torch.bool).copy_(kept)
    return aten.native_dropout_backward(x, kept, chance and 1 / chance), kept


def _mask(
    shape: Shape,
    layout: Layout,
    job_mesh: JobMesh,
    key: int,
    chance: float,
    device: torch.device,
    dtype: torch.dtype = torch.bool,
) -> Tensor:
    """True with that chance."""
    if not 0 <= chance <= 1:
        raise RuntimeError(f"A probability must be between 0 and 1, but is {chance}.")
    mask = torch.empty(local_shape(shape, layout, job_mesh.mesh, job_mesh.coordinate), dtype=dtype, device=device)
    below = round(chance * (1 << 32)) - (1 << 31)
    if not mask.numel() or below == 1 << 31:
        return mask.fill_(True)
    last = max(len(shape) - 1, 0)
    by_rows = tuple(x if isinstance(x, S) and x.dim < last else B for x in layout)
    by_columns = tuple(S(0, x.outer, x.inner) if isinstance(x, S) and x.dim == last else B for x in layout)
    rows, columns = (
        (mixed(positions(part, own, job_mesh, device), signed(seed_for(key, number))) >> 32).int()
        for number, (part, own) in enumerate([(shape[:last], by_rows), (shape[last:], by_columns)])
    )
    table = mask.view(len(rows), len(columns))
    if runs_triton(mask):
        from shardplan.kernels.dropout.gpu import compare

        compare(rows, columns, below, table)
    elif _runs_kernel(mask):
        cpu_kernels("dropout").compare(rows, columns, below, table)
    else:
        _compare(rows, columns, below, table)
    return mask


def _compare(rows: Tensor, columns: Tensor, below: int, table: Tensor) -> None:
    height = max(1, (_CHUNK if table.is_cpu else _CHUNK << 8) // len(columns))
    states, spares = rows.new_empty(2, min(height, len(rows)), len(columns))
    for some, out in zip(rows[:, None].split(height), table.split(height), strict=True):
        state, spare = torch.add(some, columns, out=states[: len(some)]), spares[: len(some)]
        for shift, multiplier in ROUNDS:
            torch.bitwise_right_shift(state, shift, out=spare).bitwise_and_((1 << 32 - shift) - 1)
            state.bitwise_xor_(spare).mul_(multiplier)
        torch.lt(state, below, out=out)
