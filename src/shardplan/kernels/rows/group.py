"""Gathering ops into the formula of one kernel, for tensors of given shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.bindings import is_ordinary
from shardplan.kernels.library import cpu_kernels, runs_optional_kernels
from shardplan.kernels.places import Pass, Place, Unfit, new_place, place_of
from shardplan.kernels.rows.terms import Formula, Sink, Term
from shardplan.layout.shards import Shape

DTYPES = torch.float32, torch.bfloat16
LEAST_WIDTH, LEAST_ENTRIES = 8, 1 << 17
_TASK_ENTRIES, _LEAST_SUMMED_ROWS, _FEW_ROWS = 1 << 15, 32, 1 << 10
Frame = tuple[int | None, ...]
"""For each dim of a tensor but its last, the axis of the rows that it runs along. None is for a size of 1."""


def may_cut(*widths: int) -> bool:
    """Slices and joins are compiled for their widths. So few qualify that new lengths can't keep compiling."""
    return all(0 < width <= 256 and not width % 8 for width in widths)


def _operator(op: str, reflected: bool = False) -> Callable[[Row, Row | float], Row]:
    def apply(self: Row, other: Row | float) -> Row:
        a, b = self, other if isinstance(other, Row) else self.group.number(other)
        return self.group.term(op, max(a.width, b.width), *((b, a) if reflected else (a, b)))

    return apply


@dataclass(frozen=True, slots=True)
class Row:
    """A term, with Python's arithmetic."""

    group: Group
    index: int
    width: int

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "truediv"))
    __rsub__, __rtruediv__ = _operator("sub", True), _operator("truediv", True)

    def __neg__(self) -> Row:
        return self.apply("neg")

    def apply(self, op: str) -> Row:
        return self.group.term(op, self.width, self)

    def reduce(self, op: str) -> Row:
        return self if self.width == 1 else self.group.term(op, 1, self)

    def repeat(self, width: int) -> Row:
        return self if width == self.width else self.group.term("repeat", width, self)


class Group:
    """Terms over the same rows."""

    def __init__(self, outer: Shape) -> None:
        """`outer` is a shape without its last dim."""
        self._sizes = [size for size in outer if size > 1]
        axes = iter(range(len(outer)))
        self.frames: dict[Shape, Frame] = {outer: tuple(next(axes) if size > 1 else None for size in outer)}
        self._terms: dict[Term, int] = {}
        self._numbers: list[float] = []
        self._arrays: dict[tuple[int, torch.dtype, Shape], int] = {}
        """By the buffer, and the offset with a stride for each axis."""
        self._sinks: list[tuple[Sink, Place]] = []

    def term(self, op: str, width: int, *operands: Row, detail: Any = None) -> Row:
        term = Term(op, width, tuple([each.index for each in operands]), detail)
        return Row(self, self._terms.setdefault(term, len(self._terms)), width)

    def number(self, number: float) -> Row:
        self._numbers.append(float(number))
        return self.term("number", 1, detail=len(self._numbers) - 1)

    def read(self, place: Place, frame: Frame) -> Row:
        """It is broadcast to the frame."""
        width, step = (place.shape[-1], place.strides[-1]) if place.shape else (1, 0)
        if width > 1 and step > 1:
            raise Unfit
        array = self._array(place, frame)
        if width > 1 and step:
            return self.term("row", width, detail=array)
        return self.term("entry", 1, detail=array).repeat(width)

    def _array(self, place: Place, frame: Frame) -> int:
        strides = [0] * len(self._sizes)
        for axis, size, stride in zip(frame[::-1], place.shape[-2::-1], place.strides[-2::-1], strict=False):
            if axis is not None and size > 1:
                strides[axis] = stride
        return self._arrays.setdefault((place.buffer, place.dtype, (place.offset, *strides)), len(self._arrays))

    def write(self, row: Row, place: Place, frame: Frame) -> None:
        if row.width > 1 and place.strides[-1] != 1:
            raise Unfit
        self._sinks.append((Sink(row.index, self._array(place, frame), False), place))

    def write_sum(self, row: Row, place: Place) -> None:
        """Over all rows."""
        if row.width == 1:
            raise Unfit
        self._sinks.append((Sink(row.index, self._array(place._replace(dtype=torch.float32), ()), True), place))

    def finish(self) -> Pass | None:
        """None if nothing is written."""
        if not self._sinks:
            return None
        terms, rows = list(self._terms), math.prod(self._sizes)
        widest = max(term.width for term in terms)
        if widest < LEAST_WIDTH and rows > _FEW_ROWS:
            raise Unfit
        widths: list[int] = []
        if not any(term.op in ("slice", "cat") for term in terms):
            widths = list(dict.fromkeys(term.width for term in terms if term.width > 1))
            terms = [Term(op, ~widths.index(width) if width > 1 else 1, *rest) for op, width, *rest in terms]  # type: ignore[arg-type]
        sums = [place for sink, place in self._sinks if sink.sums_rows]
        task_rows = max(_TASK_ENTRIES // widest, _LEAST_SUMMED_ROWS if sums else 1)
        tasks = -(-rows // task_rows)
        made = [place for sink, place in self._sinks if not sink.sums_rows]
        made += [new_place(x.buffer, (tasks, *x.shape)) for x in sums]
        buffers, dtypes, places = zip(*self._arrays, strict=True)
        sinks = tuple(sink for sink, _ in self._sinks)
        formula = Formula(tuple(terms), sinks, dtypes, len(self._sizes), len(widths), len(self._numbers))
        numbers = *(x for place in places for x in place), rows, task_rows, *self._sizes, *widths, *self._numbers
        return Pass(
            cpu_kernels("rows").over_rows.prepare((formula,), torch.get_num_threads(), tasks, *numbers),
            list(buffers),
            made,
            sums,
        )


def suits(*tensors: Tensor, of_loss: bool = False) -> bool:
    """Whether `by_rows` takes them, and the first is large enough. A loss's kernels for a matrix are compiled ahead."""
    first = tensors[0]
    return (
        runs_optional_kernels(of_loss and first.ndim == 2 and len(first) > 1)
        and all(is_ordinary(x) and x.is_cpu and x.dtype is torch.float32 and x.ndim for x in tensors)
        and all(x.stride(-1) <= 1 or x.shape[-1] == 1 for x in tensors)
        and first.numel() >= LEAST_ENTRIES
        and first.shape[-1] >= LEAST_WIDTH
    )


def by_rows(function: Callable[..., Sequence[Row]], *tensors: Tensor, sums: int = 0) -> list[Tensor]:
    """What `function` makes of the tensors' rows, in float32. They are broadcast to the first, which is not empty.

    Its last `sums` results are summed over the rows.
    """
    group = Group(outer := tuple(tensors[0].shape[:-1]))
    frame, buffers = group.frames[outer], dict(enumerate(tensors))
    rows = function(*(group.read(place_of(*each), frame) for each in buffers.items()))
    for number, row in enumerate(rows):
        if number < len(rows) - sums:
            group.write(row, new_place(len(tensors) + number, (*outer, row.width)), frame)
        else:
            group.write_sum(row, new_place(len(tensors) + number, (row.width,)))
    run = group.finish()
    assert run is not None
    run(buffers)
    return [buffers[len(tensors) + number] for number in range(len(rows))]
