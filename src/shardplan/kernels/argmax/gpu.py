"""The Triton kernel. A block reads tiles whose contiguous dim is the tensor's, so reads coalesce on every dim."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardplan.kernels.argmax.problem import INFINITY_BITS, Problem

_TILE_BYTES = 1 << 13
_ENOUGH_BLOCKS = 1024
"""Several for each multiprocessor of a large GPU."""
_TILES_A_PART = 8
_LONGEST_PART = 1 << 30
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def _keys(x, INFINITY: tl.constexpr, TOP: tl.constexpr, LARGEST: tl.constexpr):
    """Integers of which the largest wins. Floats come as their bits; a NaN gets the top key, and both zeros 0."""
    if x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.int32)
    if INFINITY > 0:
        size = x & TOP
        key = tl.where(x < 0, -size, size) if LARGEST else tl.where(x < 0, size, -size)
        return tl.where(size > INFINITY, TOP, key)
    else:
        return x if LARGEST else ~x


@triton.jit
def reduce_tiles(
    x, out, keys_out, positions, outer, n, inner, outer_stride, step, length,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, ENTRIES: tl.constexpr,
    INFINITY: tl.constexpr, TOP: tl.constexpr, LARGEST: tl.constexpr, STAGE: tl.constexpr,
):  # fmt: skip
    """A block takes `OUTPUTS` outputs, and one part of the reduced dim, of `length` entries.

    Stage 0 gives results. Stage 1 gives each part's keys and positions, and stage 2 reduces those.
    """
    block, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if ROWS:
        places = block * OUTPUTS + tl.arange(0, OUTPUTS)
        present, firsts = places < outer, places * outer_stride
    else:
        tiles = tl.cdiv(inner, OUTPUTS)
        column = block % tiles * OUTPUTS + tl.arange(0, OUTPUTS)
        places = block // tiles * inner + column
        present, firsts = column < inner, block // tiles * outer_stride + column
    start = part * length
    size = tl.minimum(n - start, length).to(tl.int32)
    at = tl.arange(0, ENTRIES)[None, :]
    pointers = x + firsts[:, None] + (start + at) * step
    best = _keys(tl.load(pointers, present[:, None] & (at < size), other=0), INFINITY, TOP, LARGEST)
    found = tl.broadcast_to(at, (OUTPUTS, ENTRIES))
    offset = ENTRIES
    while offset < size:
        inside = present[:, None] & (at + offset < size)
        key = _keys(tl.load(pointers + offset.to(tl.int64) * step, inside, other=0), INFINITY, TOP, LARGEST)
        wins = inside & (key > best)
        best, found = tl.where(wins, key, best), tl.where(wins, at + offset, found)
        offset += ENTRIES
    winner = tl.max(tl.where(at < size, best, -TOP - 1), 1)
    result = start + tl.min(tl.where((at < size) & (best == winner[:, None]), found, size), 1)
    if STAGE == 1:
        places += part * outer * inner
        tl.store(keys_out + places, winner, present)
    if STAGE == 2:
        result = tl.load(positions + result * step + places, present)
    tl.store(out + places, result, present)


class Launch(NamedTuple):
    outputs: int
    entries: int
    blocks: int
    length: int


def launch_for(problem: Problem, itemsize: int, split: bool = True) -> Launch:
    outer, n, inner, *_ = problem
    tile = _TILE_BYTES // max(itemsize, 2)
    if inner == 1:
        entries = min(triton.next_power_of_2(n), tile)
        outputs = min(tile // entries, triton.next_power_of_2(outer))
        blocks = triton.cdiv(outer, outputs)
    else:  # A line of 128 bytes, or more if the reduced dim is too short to fill the tile.
        outputs = min(triton.next_power_of_2(inner), max(128 // itemsize, tile // min(triton.next_power_of_2(n), 64)))
        entries = min(tile // outputs, triton.next_power_of_2(n))
        blocks = outer * triton.cdiv(inner, outputs)
    parts = max(1, min(_ENOUGH_BLOCKS // blocks, n // (_TILES_A_PART * entries))) if split else 1
    return Launch(outputs, entries, blocks, min(triton.cdiv(n, parts * entries) * entries, _LONGEST_PART))


def prepare(problem: Problem, dtype: torch.dtype, largest: bool, result: torch.dtype) -> Callable[..., None]:
    """The function from `x` to `out`."""
    return partial(_run, problem, launch_for(problem, dtype.itemsize), largest)


def _run(problem: Problem, launch: Launch, largest: bool, x: Tensor, out: Tensor) -> None:
    infinity = INFINITY_BITS.get(x.dtype, 0)
    x = x.view(_INTEGERS[x.dtype.itemsize]) if infinity else x
    key_type = torch.int64 if x.dtype.itemsize == 8 else torch.int32
    top = torch.iinfo(x.dtype if infinity else key_type).max
    if (parts := triton.cdiv(problem.n, launch.length)) == 1:
        _launch(x, out, out, out, problem, launch, (infinity, top, largest, 0))
        return
    count = problem.outer * problem.inner
    keys, positions = x.new_empty(parts * count, dtype=key_type), out.new_empty(parts * count)
    _launch(x, positions, keys, positions, problem, launch, (infinity, top, largest, 1))
    last = Problem(1, parts, count, 0, count)
    launch = launch_for(last, key_type.itemsize, split=False)
    _launch(keys, out, keys, positions, last, launch, (0, torch.iinfo(key_type).max, True, 2))


def _launch(
    x: Tensor, out: Tensor, keys: Tensor, positions: Tensor, problem: Problem, launch: Launch, kind: tuple[int, ...]
) -> None:
    grid, tile = (launch.blocks, triton.cdiv(problem.n, launch.length)), (launch.outputs, launch.entries)
    warps = max(1, min(4, launch.outputs * launch.entries // 256))
    with torch.cuda.device_of(x):
        reduce_tiles[grid](
            x, out, keys, positions, *problem, launch.length, problem.inner == 1, *tile, *kind, num_warps=warps
        )
