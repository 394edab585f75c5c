"""Filling a shard from stored pieces of its tensor, however either is cut, with a bounded amount of memory."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Iterable, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.checkpoint.tensor_file import bytes_of, opened
from shardplan.errors import ShardplanError, printable
from shardplan.layout.mesh import Coordinate, Mesh
from shardplan.layout.sbp import Layout
from shardplan.layout.shards import Range, Shape, grid_of

Runs = Sequence[Sequence[Range]]
"""For each dim of a tensor, the runs of positions that a shard holds, in order."""
_Overlap = tuple[int, int, int]
"""Where a run starts in the piece, where in the shard, and its length."""
_BYTES_AT_ONCE = 1 << 24


class Piece(NamedTuple):
    """A shard that lies in a file, in row-major order."""

    path: Path
    offset: int
    dtype: torch.dtype
    runs: Runs
    held: BufferedReader | None = None
    """The file, if it is held open."""


def runs_of(shape: Shape, layout: Layout = (), mesh: Mesh | None = None, coordinate: Coordinate = ()) -> Runs:
    """Without a mesh, those of the whole tensor."""
    if mesh is None:
        return [[Range(0, size)] for size in shape]
    grid = grid_of(shape, layout)
    spans = [[Range(0, 1)] for _ in shape]
    for dim, size, held in zip(grid.dims, grid.cells, grid.ranges(layout, mesh, coordinate), strict=True):
        if held.size == size:
            spans[dim] = [Range(start * size, length * size) for start, length in spans[dim]]
        else:
            spans[dim] = [Range(at * size + held.start, held.size) for a, n in spans[dim] for at in range(a, a + n)]
    return spans


def shape_of(runs: Runs) -> Shape:
    return tuple(sum(run.size for run in each) for each in runs)


def _overlaps(stored: Sequence[Range], wanted: Sequence[Range]) -> list[_Overlap]:
    found, i, j, source, target = [], 0, 0, 0, 0
    while i < len(stored) and j < len(wanted):
        a, b = stored[i], wanted[j]
        first, end = max(a.start, b.start), min(sum(a), sum(b))
        if first < end:
            found.append((source + first - a.start, target + first - b.start, end - first))
        if sum(a) == end:
            i, source = i + 1, source + a.size
        else:
            j, target = j + 1, target + b.size
    return found


def read_pieces(shard: Tensor, runs: Runs, pieces: Iterable[Piece], add: bool = False) -> None:
    """Copy into `shard` what each piece has of it, or with `add`, add that."""
    for piece in pieces:
        shape = shape_of(piece.runs)
        overlaps = [[(0, 0, n)] if a == b else _overlaps(a, b) for a, b, n in zip(piece.runs, runs, shape, strict=True)]
        if all(overlaps) and all(shape):
            with opened(piece.path, piece.held) as file:
                _copy(file, piece.offset, piece.dtype, (1, *shape), shard[None], [[(0, 0, 1)], *overlaps], add)


def _copy(
    file: Any, offset: int, dtype: torch.dtype, shape: Shape, shard: Tensor, overlaps: list[list[_Overlap]], add: bool
) -> None:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    step = _BYTES_AT_ONCE // row_bytes
    alike = shard.shape[1:] == shape[1:] and all(x == [(0, 0, n)] for x, n in zip(overlaps[1:], shape[1:], strict=True))
    for source, target, length in overlaps[0]:
        rows, start = shard[target : target + length], offset + source * row_bytes
        if alike and rows.is_cpu and rows.is_contiguous() and rows.dtype == dtype and not add:
            file.seek(start)
            if file.readinto(bytes_of(rows)) != rows.nbytes:
                raise ShardplanError(
                    f"{printable(str(file.name))} became shorter while it was read. Don't write it during a load."
                )
        elif not step:
            for index, row in enumerate(rows):
                _copy(file, start + index * row_bytes, dtype, shape[1:], row, overlaps[1:], add)
        else:
            for index, part in enumerate(rows.split(step)):
                stored = _mapped(file, start + index * step * row_bytes, dtype, (len(part), *shape[1:]))
                for box in itertools.product(*overlaps[1:]):
                    place = part[(slice(None), *(slice(at, at + n) for _, at, n in box))]
                    values = stored[(slice(None), *(slice(at, at + n) for at, _, n in box))]
                    place.add_(values.to(place)) if add else place.copy_(values)


def _mapped(file: Any, offset: int, dtype: torch.dtype, shape: Shape) -> Tensor:
    """Only the pages that are used are read."""
    skipped, count = offset % mmap.ALLOCATIONGRANULARITY, math.prod(shape)
    pages = mmap.mmap(file.fileno(), skipped + count * dtype.itemsize, access=mmap.ACCESS_COPY, offset=offset - skipped)
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=skipped).view(shape)
