"""Tensors whose values lie elsewhere, and of which any shard can be asked for."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardplan.checkpoint.pieces import Piece, Runs, read_pieces, runs_of, shape_of
from shardplan.layout.shards import Range, Shape

_ENTRIES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Source(abc.ABC):
    shape: Shape
    dtype: torch.dtype

    @abc.abstractmethod
    def fill(self, shard: Tensor, runs: Runs) -> None:
        """Write the entries at `runs` into `shard`, in its dtype."""

    def whole(self) -> Tensor:
        return self.part(runs_of(self.shape), self.dtype)

    def part(self, runs: Runs, dtype: torch.dtype) -> Tensor:
        shard = torch.empty(shape_of(runs), dtype=dtype, device="cpu")
        self.fill(shard, runs)
        return shard


@dataclass(frozen=True)
class InFile(Source):
    piece: Piece

    def fill(self, shard: Tensor, runs: Runs) -> None:
        read_pieces(shard, runs, [self.piece])


@dataclass(frozen=True)
class View(Source):
    """A box inside `base`, with its dims in any order."""

    base: Source
    starts: Shape
    """The box's first corner."""
    dims: tuple[int | None, ...]
    """The dim of `base` along which each of ours runs, or None for one of size 1. The box is 1 wide in the others."""

    def fill(self, shard: Tensor, runs: Runs) -> None:
        if not shard.numel():
            return
        base_runs = [[Range(start, 1)] for start in self.starts]
        sizes, strides = [1] * len(self.starts), [1] * len(self.starts)
        for ours, theirs in enumerate(self.dims):
            if theirs is not None:
                base_runs[theirs] = [Range(self.starts[theirs] + run.start, run.size) for run in runs[ours]]
                sizes[theirs], strides[theirs] = shard.size(ours), shard.stride(ours)
        self.base.fill(shard.as_strided(sizes, strides), base_runs)


@dataclass(frozen=True)
class Concatenation(Source):
    parts: Sequence[Source]
    dim: int

    def fill(self, shard: Tensor, runs: Runs) -> None:
        start = filled = 0
        for part in self.parts:
            end = start + part.shape[self.dim]
            bounds = [(max(run.start, start), min(run.start + run.size, end)) for run in runs[self.dim]]
            inside = [Range(first - start, last - first) for first, last in bounds if first < last]
            if count := sum(run.size for run in inside):
                part.fill(shard.narrow(self.dim, filled, count), [*runs[: self.dim], inside, *runs[self.dim + 1 :]])
            start, filled = end, filled + count


@dataclass(frozen=True)
class Computed(Source):
    """It can only be had whole."""

    compute: Callable[[], Tensor]

    def whole(self) -> Tensor:
        return self.compute()

    def fill(self, shard: Tensor, runs: Runs) -> None:
        if not shard.numel():
            return
        values = self.compute()
        for dim, each in enumerate(runs):
            parts = [values.narrow(dim, run.start, run.size) for run in each]
            values = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        shard.copy_(values)


def are_equal(a: Source, b: Source, dtype: torch.dtype) -> bool:
    """In `dtype`. They are read a few rows at a time."""
    if a.shape != b.shape:
        return False
    if not a.shape:
        return torch.equal(a.part([], dtype), b.part([], dtype))
    rows, *others = a.shape
    step = max(1, _ENTRIES_AT_ONCE // max(1, torch.Size(others).numel()))
    for start in range(0, rows, step):
        runs = [[Range(start, min(step, rows - start))], *runs_of(tuple(others))]
        if not torch.equal(a.part(runs, dtype), b.part(runs, dtype)):
            return False
    return True
