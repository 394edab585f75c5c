"""Random values that depend on a key and on each entry's global position alone, and so not on the layout."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shardplan.comm.job import JobMesh
from shardplan.comm.rng import GAMMA, ROUNDS
from shardplan.layout.sbp import Layout, P
from shardplan.layout.shards import Shape, grid_of
from shardplan.layout.strides import dense_strides


def fill_by_position(
    local: Tensor,
    shape: Shape,
    layout: Layout,
    job_mesh: JobMesh,
    key: int,
    *,
    normal: bool,
    shift: float = 0,
    scale: float = 1,
) -> None:
    """Fill a shard with shift + scale × (uniform on [0, 1), or standard normal). Under P, the first rank holds it."""
    if not local.numel() or any(sbp is P and index for sbp, index in zip(layout, job_mesh.coordinate, strict=True)):
        local.zero_()
        return
    dense = local.contiguous()
    values = dense
    if dense.is_complex():
        values, shape, scale = torch.view_as_real(dense), (*shape, 2), scale * (math.sqrt(0.5) if normal else 1)
    starts, run = _runs(shape, layout, job_mesh, local.device)
    rows = values.view(-1, run)
    chunk = 1 << (16 if local.is_cpu else 22)  # small enough to stay in the cache
    # A uniform value has as many bits as its dtype, or rounding could make it 1.
    bits = 52 if normal else 1 - round(math.log2(torch.finfo(values.dtype).eps))
    for first in range(0, run, chunk):
        columns = torch.arange(first, min(first + chunk, run), device=local.device)
        height = max(1, chunk // len(columns))
        for row in range(0, len(rows), height):
            drawn = _shifted(mixed(starts[row : row + height, None] + columns, key), 64 - bits).double()
            drawn = torch.special.ndtri(drawn.add_(0.5).mul_(2.0**-bits)) if normal else drawn.mul_(2.0**-bits)
            rows[row : row + height, first : first + chunk] = drawn.mul_(scale).add_(shift)
    if dense is not local:
        local.copy_(dense)


def positions(shape: Shape, layout: Layout, job_mesh: JobMesh, device: torch.device) -> Tensor:
    """The global position of each entry of this rank's shard."""
    starts, run = _runs(shape, layout, job_mesh, device)
    return (starts[:, None] + torch.arange(run, device=device)).flatten()


def signed(key: int) -> int:
    return key - (1 << 64) * (key >> 63)


def _runs(shape: Shape, layout: Layout, job_mesh: JobMesh, device: torch.device) -> tuple[Tensor, int]:
    """A shard as runs of consecutive global positions: where each starts, and their length."""
    grid = grid_of(shape or (1,), layout)
    held, strides = grid.ranges(layout, job_mesh.mesh, job_mesh.coordinate), dense_strides(grid.cells)
    last = max(grid.cell_of.values(), default=0)
    starts = torch.full((1,), held[last].start * strides[last], device=device)
    for (start, size), stride in zip(held[:last], strides, strict=False):
        starts = (starts[:, None] + torch.arange(start, start + size, device=device) * stride).flatten()
    return starts, held[last].size * strides[last]


def mixed(places: Tensor, key: int) -> Tensor:
    """SplitMix64's output at each of `places`, in their memory."""
    state = places.mul_(GAMMA).add_(key)
    for shift, multiplier in ROUNDS:
        state.bitwise_xor_(_shifted(state, shift)).mul_(multiplier)
    return state


def _shifted(state: Tensor, bits: int) -> Tensor:
    """A right shift that fills with zeros."""
    return (state >> bits).bitwise_and_((1 << (64 - bits)) - 1)
