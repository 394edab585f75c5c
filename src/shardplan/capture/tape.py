"""A run of torch calls on numbered values: all that a forward has done between two looks at a value."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.capture.meta import TensorMeta
from shardplan.capture.traced import Traced
from shardplan.layout.sbp import Layout


class Source(NamedTuple):
    """A real tensor that the calls read."""

    value: int
    meta: TensorMeta
    layout: Layout | None
    """None for a plain tensor."""
    name: str | None
    """Set for the model's parameters."""


class Entry(NamedTuple):
    traced: Traced
    operands: tuple[int, ...]
    first: int
    """The value of its first result. The others follow."""
    module: str
    region: int | None
    """The call of `torch.utils.checkpoint` that it is in."""
    key: int | None
    """Which of the segment's random keys it draws from."""

    @property
    def results(self) -> range:
        return range(self.first, self.first + len(self.traced.results))


class Output(NamedTuple):
    """A value that Python still holds when the calls are run."""

    value: int
    meta: TensorMeta
    differentiable: bool
    target: int | None = None
    """The position of the source that it is written to."""
    is_view: bool = False
    """Whether it is made afterwards, as a view of another output. Its gradient then flows through autograd's view."""


class Tape(NamedTuple):
    sources: tuple[Source, ...]
    entries: tuple[Entry, ...]
    outputs: tuple[Output, ...]
    """In the order in which they are computed."""


def needed_for(entries: Sequence[Entry], wanted: Iterable[int], known: Container[int]) -> list[Entry]:
    """The entries that compute `wanted` from what is known."""
    missing = {value for value in wanted if value not in known}
    needed = []
    for entry in reversed(entries):
        if not missing:
            break
        if not missing.isdisjoint(entry.results):
            missing.difference_update(entry.results)
            missing.update(value for value in entry.operands if value not in known)
            needed.append(entry)
    return needed[::-1]


def replay(
    entries: Sequence[Entry],
    tensors: dict[int, Tensor],
    kept: Collection[int],
    run: Callable[[Entry, list[Tensor]], Sequence[Tensor]] | None = None,
) -> None:
    """Make the calls on real tensors, and add the `kept` values to `tensors`, none of which is written to."""
    last_use = {value: time for time, entry in enumerate(entries) for value in (*entry.results, *entry.operands)}
    given = set(tensors)
    for time, entry in enumerate(entries):
        results = (run or run_entry)(entry, [tensors[value] for value in entry.operands])
        for value, x in zip(entry.results, results, strict=True):
            tensors.setdefault(value, x)
        for value in {*entry.operands, *entry.results}:
            if last_use[value] == time and value not in kept and value not in given:
                del tensors[value]


def run_entry(entry: Entry, operands: list[Tensor]) -> Sequence[Tensor]:
    traced = entry.traced
    for slot in traced.writes:
        with torch.enable_grad():
            operands[slot] = _copy(operands[slot], traced.metas[slot])
    returned: Any = traced.invocation(operands)
    tensors = []
    for result in traced.results:
        if result.written is not None:
            tensors.append(operands[result.written])
        else:
            x = returned if result.item is None else returned[result.item]
            is_operand = any(
                x is each for each in operands
            )  # As from `contiguous`, if the strides are not the traced ones.
            tensors.append(x.clone() if is_operand else x)
    return tensors


def _copy(x: Tensor, meta: TensorMeta) -> Tensor:
    """With its dims in the order that the call was traced for."""
    back = [meta.order.index(dim) for dim in range(x.ndim)]
    return x.permute(meta.order).clone(memory_format=torch.contiguous_format).permute(back)
