"""The function, its op and its rule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.bindings import is_unwatched
from shardplan.errors import ShardplanError
from shardplan.kernels.library import define, runs_triton
from shardplan.layout.rule import Rule
from shardplan.layout.strides import merged_dims
from shardplan.ops.registry import rule
from shardplan.ops.samples import integers, sample

_LARGEST_RANGE = (1 << 31) - 2


def number_count(numbers: Tensor, upper_range: int) -> Tensor:
    """How often each of 0 to `upper_range` − 1 occurs in `numbers`, in their dtype. Other values are skipped.

    `numbers` is int32 or int64, of any shape. If it is a split global tensor, the result is P.
    """
    if is_unwatched(numbers):
        return _run(numbers, upper_range)
    _check(numbers, upper_range)
    return NUMBER_COUNT(numbers, upper_range)


def check_ids(name: str, ids: object) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or ids.layout != torch.strided:
        found = f"{ids.dtype}, {ids.layout}" if isinstance(ids, Tensor) else type(ids).__name__
        raise ShardplanError(f"{name} must be a dense tensor of int32 or int64, not {found}. Convert it first.")


def _check(numbers: Tensor, upper_range: Any) -> None:
    check_ids("numbers", numbers)
    whole = hasattr(upper_range, "__index__") and not isinstance(upper_range, bool | Tensor)
    if not whole or not 0 < upper_range <= _LARGEST_RANGE:
        raise ShardplanError(f"upper_range must be an integer from 1 to {_LARGEST_RANGE}, not {upper_range!r}.")
    if numbers.dtype == torch.int32 and numbers.numel() >= 1 << 31:
        raise ShardplanError(f"A count of up to {numbers.numel()} does not fit int32. Convert numbers to int64.")


def _fake(numbers: Tensor, upper_range: int) -> Tensor:
    _check(numbers, upper_range)
    return numbers.new_empty(upper_range)


def _matrices(numbers: Tensor) -> Iterator[Tensor]:
    """The same entries in as few views of two dims as can be. Their order does not matter, so nothing is copied."""
    if numbers.is_contiguous():
        return iter([numbers.view(1, -1)])
    order = sorted(range(numbers.ndim), key=numbers.stride, reverse=True)
    runs = merged_dims([numbers.shape[dim] for dim in order], [numbers.stride(dim) for dim in order])
    runs = [(1, 1)] * (2 - len(runs)) + runs
    whole = numbers.as_strided([size for size, _ in runs], [stride for _, stride in runs])
    return (whole[index] for index in itertools.product(*map(range, whole.shape[:-2])))


def _run(numbers: Tensor, upper_range: int) -> Tensor:
    _check(numbers, upper_range)
    if runs_triton(numbers):
        from shardplan.kernels.number_count.gpu import add_counts
    elif numbers.is_cpu:
        from shardplan.kernels.number_count.cpu import add_counts
    else:
        inside = (numbers >= 0) & (numbers < upper_range)
        return numbers.new_zeros(upper_range).index_add_(0, (numbers * inside).flatten(), inside.flatten().to(numbers))
    counts = numbers.new_zeros(upper_range)
    if numbers.numel():
        for matrix in _matrices(numbers):
            add_counts(matrix, counts)
    return counts


NUMBER_COUNT = define("number_count(Tensor numbers, int upper_range) -> Tensor", _run, _fake)


@rule(NUMBER_COUNT, samples=[sample(integers((3, 4), 6, -1), 5)])
def _rule() -> Rule:
    return Rule("... -> _", summed="...")
