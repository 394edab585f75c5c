"""Arithmetic on the strides of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from shardplan.layout.shards import Shape


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many entries of memory lie between a tensor's first and last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The dims from outermost to innermost in memory. Dims whose stride says nothing keep their place."""
    if all(map(operator.ge, strides, strides[1:])):
        return tuple(range(len(shape)))
    telling = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    ranked = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return tuple(next(ranked) if dim in telling else dim for dim in range(len(shape)))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides of a tensor without gaps, whose dims lie in `order`."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a tensor fills its memory, with no gaps and no entry used twice."""
    dense = dense_strides(shape, memory_order(shape, strides))
    return not all(shape) or all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


def merged_dims(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The size and stride of each dim, without those of size 1, and with neighbours joined where memory allows."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
    return runs
