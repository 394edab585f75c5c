"""The kernel of a formula. Each row takes one loop for each reduction that must come before another.

Nothing is kept between the loops: a later one computes what it needs again, from the first-level cache. No two ops
are contracted, so an entry's bits depend on neither the grouping of the ops nor the threads.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from llvmlite import ir

from shardplan.kernels import functions
from shardplan.kernels.code import (
    I32,
    REAL,
    Array,
    Code,
    Value,
    Variable,
    first_lanes,
    maximum,
    minimum,
    type_of,
    where,
)
from shardplan.kernels.jit import Kernel
from shardplan.kernels.rows.terms import REDUCTIONS, Formula

_LANES = 16
_BLOCK = 32 * _LANES
"""A long sum is one of such blocks' sums, which keeps its error small."""
_POINTWISE: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    "sqrt": Value.sqrt,
    "exp": functions.exp,
    "tanh": functions.tanh,
    "to_bfloat16": functions.to_bfloat16,
    "repeat": lambda x: x,
    "finite": functions.finite,
}
_JOINS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, operator.add),
    "amax": (-math.inf, lambda total, x: maximum(x, total)),
}
"""`amax` passes NaN by."""


def _widened(x: Value) -> Value:
    return x if x.is_float else (x.to(I32) << 16).as_float()


def _narrowed(x: Value, array: Array) -> Value:
    return x if array.scalar == REAL else (x.bits() >> 16).to(ir.IntType(16))


class _Row:
    """Writes the work on one row. `arrays` point at it."""

    def __init__(
        self, code: Code, formula: Formula, arrays: Sequence[Array], widths: Sequence[Value], numbers: Sequence[Value]
    ) -> None:
        self._code, self._formula, self._terms = code, formula, formula.terms
        self._arrays, self._widths, self._numbers = arrays, widths, numbers
        self._known: dict[int, Value] = {}
        """The terms that are the same all along the row."""
        self._levels: list[int] = []
        for term in self._terms:
            self._levels.append(max((self._levels[x] for x in term.operands), default=0) + (term.op in REDUCTIONS))
        self._cuts = cache(self._find_cuts)

    def write(self) -> None:
        terms, levels = self._terms, self._levels
        for level in range(max(levels) + 1):
            for number, term in enumerate(terms):
                is_uniform = term.op in ("number", "entry") or (
                    term.op in _POINTWISE and all(x in self._known for x in term.operands)
                )
                if levels[number] == level and is_uniform:
                    self._known[number] = self._value(number, 0, None, None, {})
            sinks = [sink for sink in self._formula.sinks if levels[sink.term] == level]
            totals = [n for n, term in enumerate(terms) if term.op in REDUCTIONS and levels[n] == level + 1]
            widths = [terms[sink.term].width for sink in sinks], [terms[terms[n].operands[0]].width for n in totals]
            for sink in (sink for sink in sinks if terms[sink.term].width == 1):
                array = self._arrays[sink.array]
                array[0] = _narrowed(self._known[sink.term], array)[self._code.constant(0)]
            for width in dict.fromkeys(width for width in itertools.chain(*widths) if width != 1):
                self._loops(
                    width,
                    [each for each, own in zip(sinks, widths[0], strict=True) if own == width],
                    [each for each, own in zip(totals, widths[1], strict=True) if own == width],
                )

    def _find_cuts(self, number: int) -> frozenset[int]:
        """The columns at which a term begins to come from another part of a join."""
        term = self._terms[number]
        if number in self._known:
            return frozenset()
        if term.op == "slice":
            return frozenset(x - term.detail for x in self._cuts(term.operands[0]) if 0 < x - term.detail < term.width)
        if term.op == "cat":
            parts = zip(term.operands, self._starts(number), strict=False)
            return frozenset(start + cut for part, start in parts for cut in (0, *self._cuts(part)))
        return frozenset[int]().union(*map(self._cuts, term.operands))

    def _starts(self, number: int) -> list[int]:
        return [0, *itertools.accumulate(self._terms[x].width for x in self._terms[number].operands)]

    def _loops(self, width: int, sinks: Sequence[Any], reductions: Sequence[int]) -> None:
        code, terms = self._code, self._terms
        joins = {number: _JOINS[terms[number].op] for number in reductions}

        def fresh() -> dict[int, Variable]:
            return {n: Variable(code.constant(start, REAL).repeated(_LANES)) for n, (start, _) in joins.items()}

        def step(piece: int, column: Value, mask: Value | None, totals: dict[int, Variable]) -> None:
            seen: dict[tuple[int, int], Value] = {}
            for number, total in totals.items():
                x = self._value(terms[number].operands[0], piece, column, mask, seen)
                total.set(joins[number][1](total, x if mask is None else where(mask, x, joins[number][0])))
            values = [self._value(sink.term, piece, column, mask, seen) for sink in sinks]
            for sink, x in zip(sinks, values, strict=True):
                place = self._arrays[sink.array] + piece + column
                place.store(place.load(_LANES, mask) + x if sink.sums_rows else _narrowed(x, place), mask)

        wanted = [*(sink.term for sink in sinks), *(terms[number].operands[0] for number in reductions)]
        totals = fresh()
        for start, stop in itertools.pairwise([*sorted({0}.union(*map(self._cuts, wanted))), width]):
            count = self._widths[~width] if width < 0 else code.constant(stop - start)
            whole = count & -_LANES
            for block in code.range(0, whole, _BLOCK):
                some = fresh()
                for column in code.range(block, minimum(block + _BLOCK, whole), _LANES):
                    step(start, column, None, some)
                for number, total in totals.items():
                    total.set(joins[number][1](total, some[number]))
            if width < 0 or (stop - start) % _LANES:
                with code.when(whole < count):
                    step(start, whole, first_lanes(count - whole, _LANES), totals)
        self._known |= {number: total.spread(joins[number][1]) for number, total in totals.items()}

    def _value(
        self, number: int, piece: int, column: Any, mask: Value | None, seen: dict[tuple[int, int], Value]
    ) -> Value:
        """The term's vector at `piece + column`. No cut lies between those two."""
        if number in self._known:
            return self._known[number]
        if (number, piece) not in seen:
            op, _, operands, detail = self._terms[number]
            if op == "number":
                x = self._numbers[detail].repeated(_LANES)
            elif op == "entry":
                x = _widened(self._arrays[detail][0]).repeated(_LANES)
            elif op == "row":
                x = _widened((self._arrays[detail] + piece + column).load(_LANES, mask))
            elif op == "slice":
                x = self._value(operands[0], piece + detail, column, mask, seen)
            elif op == "cat":
                part, start = [each for each in zip(operands, self._starts(number), strict=False) if each[1] <= piece][
                    -1
                ]
                x = self._value(part, piece - start, column, mask, seen)
            else:
                x = _POINTWISE[op](*(self._value(each, piece, column, mask, seen) for each in operands))
            seen[number, piece] = x
        return seen[number, piece]


@Kernel
def over_rows(code: Code, formula: Formula) -> None:
    """A task is a run of rows."""
    bases = code.arrays(*(REAL if dtype is torch.float32 else type_of(dtype) for dtype in formula.dtypes))
    places = [code.integers(formula.axes + 1) for _ in bases]
    (rows, task_rows), sizes, widths = code.integers(2), code.integers(formula.axes), code.integers(formula.free_widths)
    numbers = code.numbers(formula.numbers, REAL)
    summed = {sink.array: formula.terms[sink.term].width for sink in formula.sinks if sink.sums_rows}
    for task in code.tasks():
        first, starts = task * task_rows, [base + place[0] for base, place in zip(bases, places, strict=True)]
        for array, width in summed.items():
            count = widths[~width] if width < 0 else code.constant(width)
            starts[array] += task * count
            for column in code.range(0, count):
                starts[array][column] = code.constant(0.0, REAL)
        index, rest = list[Variable](), first
        for size in reversed(sizes):
            index.insert(0, Variable(rest % size))
            rest //= size
        for _ in code.range(first, minimum(first + task_rows, rows)):
            offsets = (sum(map(operator.mul, index, place[1:]), code.constant(0)) for place in places)
            _Row(code, formula, list(map(operator.add, starts, offsets)), widths, numbers).write()
            carry = code.constant(1)
            for each, size in zip(reversed(index), reversed(sizes), strict=True):
                wraps = (each + carry).equals(size)
                each.set(where(wraps, carry.like(0), each + carry))
                carry = where(wraps, carry.like(1), 0)
