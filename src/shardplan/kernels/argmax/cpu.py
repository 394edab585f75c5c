"""The CPU schemes. docs/kernels.md says why each is as it is."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, cast

import torch
from torch import Tensor

from shardplan.kernels import jit
from shardplan.kernels.argmax.problem import INFINITY_BITS, Problem
from shardplan.kernels.code import (
    I32,
    I64,
    VECTOR_BYTES,
    Array,
    Code,
    Value,
    Variable,
    maximum,
    minimum,
    type_of,
    where,
)
from shardplan.kernels.jit import Kernel

_SHORT = 64
"""The most entries in a short row: one bit for each must fit a register."""
_TILE = 2048
"""Columns whose best keys and rows are held at once, in the first-level cache."""
_NARROWEST_BYTES = 768
"""Of a tile that is cut only to give another thread work."""
_ROWS_AT_ONCE = 4
_STREAMS, _STREAM_BYTES = 4, 1 << 15
_TASKS_A_THREAD = 8
_LONGEST_PART = 1 << 30
"""Lanes count positions in 32 bits."""
_LINE_BYTES, _AHEAD_BYTES = 64, 1024


class Order(NamedTuple):
    """Turns entries into keys that the processor compares in one instruction, and of which the best wins."""

    dtype: torch.dtype
    largest: bool

    def key(self, x: Value) -> Value:
        """A NaN becomes the best key. In float32 and float64 it shares that with an infinity: see `settle`."""
        if x.is_float:
            return minimum(x, math.inf) if self.largest else maximum(x, -math.inf)
        if self.dtype.is_floating_point:
            size = x & 0x7FFF
            nan = x.like(0x7FFF if self.largest else -0x7FFF)
            return where(size > INFINITY_BITS[self.dtype], nan, where(x < 0, -size, size))
        return x if self.dtype.is_signed else x ^ -0x80

    def beats(self, a: Value, b: Value) -> Value:
        return a > b if self.largest else a < b

    def best(self, a: Value, b: Value) -> Value:
        return where(self.beats(a, b), a, b)

    def may_be_nan(self, key: Value) -> Value:
        return key.equals(math.inf if self.largest else -math.inf)

    def settle(self, code: Code, x: Array, step: Value | int, key: Value, found: Value, end: Value | int) -> Value:
        """`found`, the first position with the best key; but if that is infinite, the first NaN from there on."""
        if not key.is_float:
            return found
        result = Variable(found)
        with code.when(self.may_be_nan(key)):
            for at in code.range(found, end):
                entry = x[at * step]
                result.set(where(entry.differs(entry), at, result))
                code.go_on_while(entry.equals(entry))
        return result


class _Arguments:
    """What every scheme is given. A task is a run of items, and each part of the reduced dim has its own results."""

    def __init__(self, code: Code, order: Order, result: torch.dtype, arrays: int = 1) -> None:
        self._code = code
        self.x, *self.more, self.out = code.arrays(type_of(order.dtype), *[type_of(result)] * arrays)
        self.outer, self.n, self.inner, self.outer_stride, self.step = code.integers(5)
        self.parts, self.tile, self._items, self._share = code.integers(4)

    def items(self, streams: int = 1) -> Iterator[Value]:
        """With several `streams`, a task is cut into as many, which take turns. The last item may come again."""
        for task in self._code.tasks():
            end = minimum((first := task * self._share) + self._share, self._items)
            length = (end - first + streams - 1) // streams
            for at in self._code.range(first, first + length):
                yield from (minimum(at + length * each, end - 1) if each else at for each in range(streams))

    def part(self, part: Value) -> tuple[Value, Value]:
        size = self.n // self.parts
        return part * size, where(part < self.parts - 1, part * size + size, self.n)


def _first(keys: Sequence[Value], offsets: Sequence[int], best: Value) -> Value:
    """The first position at which vectors that were read at `offsets` hold `best`."""
    width = max(64, offsets[-1] + best.lanes)
    masks = (key.equals(best).mask(width) << offset for key, offset in zip(keys, offsets, strict=True))
    return reduce(operator.or_, masks).lowest_bit()


def _fetch_ahead(x: Array, entries: int, order: Order) -> None:
    for line in range(0, entries * order.dtype.itemsize, _LINE_BYTES):
        x.prefetch((_AHEAD_BYTES + line) // order.dtype.itemsize)


@Kernel
def short_rows(code: Code, order: Order, result: torch.dtype, lanes: int, n: int) -> None:
    given, offsets = _Arguments(code, order, result), [min(at, n - lanes) for at in range(0, n, lanes)]
    for row in given.items(_STREAMS):
        x = given.x + row * given.outer_stride
        _fetch_ahead(x, n, order)
        keys = [order.key(x[offset, lanes]) for offset in offsets]
        best = reduce(order.best, keys).spread(order.best)
        found = order.settle(code, x, 1, best[code.constant(0)], _first(keys, offsets, best), n)
        given.out[row] = found.to(given.out.scalar)


@Kernel
def long_rows(code: Code, order: Order, result: torch.dtype, lanes: int, width: int, streams: int) -> None:
    """Each lane keeps its best key, and which block of `width` entries had it. Only the winning block is searched.

    A core reads faster from several places at once, so the row is cut into `streams`, which may overlap.
    """
    given, offsets = _Arguments(code, order, result), range(0, width, lanes)

    def keys(x: Array) -> list[Value]:
        return [order.key(x[offset, lanes]) for offset in offsets]

    for item in given.items():
        start, end = given.part(item // given.outer)
        row = given.x + item % given.outer * given.outer_stride
        x, size, zero = row + start, (end - start + streams - 1) // streams, code.constant(0)
        firsts = [minimum(size * each, end - start - size) for each in range(streams)]
        bests = [Variable(reduce(order.best, keys(x + first))) for first in firsts]
        blocks = [Variable(first.to(I32).repeated(lanes)) for first in firsts]
        _fetch_ahead(x, width, order)
        for offset in code.range(width, size, width):
            for first, best, block in zip(firsts, bests, blocks, strict=True):
                at = first + minimum(offset, size - width)
                _fetch_ahead(x + at, width, order)
                key = reduce(order.best, keys(x + at))
                block.set(where(order.beats(key, best), at.to(I32), block))
                best.set(order.best(key, best))
        winner = reduce(order.best, bests[1:], cast(Value, bests[0])).spread(order.best)
        won = (where(best.equals(winner), block, (1 << 31) - 1) for best, block in zip(bests, blocks, strict=True))
        at = reduce(minimum, won).spread(minimum)[zero].to(I64)
        found = start + at + _first(keys(x + at), offsets, winner)
        given.out[item] = order.settle(code, row, 1, winner[zero], found, end).to(given.out.scalar)


@Kernel
def columns(code: Code, order: Order, result: torch.dtype, lanes: int) -> None:
    """Lanes run along the inner dim, so that memory is read in order."""
    given = _Arguments(code, order, result)
    bests, rows = code.scratch(given.x.scalar, _TILE), code.scratch(I32, _TILE)
    tiles = (given.inner + given.tile - 1) // given.tile
    for item in given.items():
        first, slab = item % tiles * given.tile, item // tiles
        start, end = given.part(slab // given.outer)
        x, out = given.x + slab % given.outer * given.outer_stride, given.out + slab * given.inner

        def vectors(first: Value = first) -> Iterator[tuple[Value, Value]]:
            for slot in code.range(0, minimum(given.tile, given.inner - first), lanes):
                yield slot, minimum(first + slot, given.inner - lanes)

        for slot, column in vectors():
            bests[slot] = order.key(x[start * given.step + column, lanes])
            rows[slot] = code.constant(0, I32).repeated(lanes)
        for at in code.range(start + 1, end, _ROWS_AT_ONCE):
            group = [minimum(at + each, end - 1) for each in range(_ROWS_AT_ONCE)]
            for slot, column in vectors():
                best, row = bests[slot, lanes], rows[slot, lanes]
                for each in group:
                    x.prefetch((each + _ROWS_AT_ONCE) * given.step + column)
                    key = order.key(x[each * given.step + column, lanes])
                    best, row = order.best(key, best), where(order.beats(key, best), (each - start).to(I32), row)
                bests[slot], rows[slot] = best, row
        for slot, column in vectors():
            out[column] = (rows[slot, lanes].to(I64) + start).to(out.scalar)
            if (best := bests[slot, lanes]).is_float:
                with code.when(order.may_be_nan(best).mask() > 0):
                    for lane in code.range(0, lanes):
                        found = rows[slot + lane].to(I64) + start
                        found = order.settle(code, x + column + lane, given.step, best[lane], found, end)
                        out[column + lane] = found.to(out.scalar)


@Kernel
def join_parts(code: Code, order: Order, result: torch.dtype) -> None:
    """The best of the parts' results, the earliest of equal ones."""
    given = _Arguments(code, order, result, arrays=2)
    for item in given.items():
        x, found = given.x + item // given.inner * given.outer_stride + item % given.inner, given.more[0] + item
        given.out[item] = found[0]
        for part in code.range(1, given.parts):
            old, new = given.out[item], found[part * given.outer * given.inner]
            a, b = x[new.to(I64) * given.step], x[old.to(I64) * given.step]
            wins = order.beats(order.key(a), order.key(b))
            given.out[item] = where(wins | (a.differs(a) & b.equals(b)), new, old)


def prepare(problem: Problem, dtype: torch.dtype, largest: bool, result: torch.dtype) -> Callable[..., None]:
    """The function from `x` to `out`."""
    outer, n, inner, *_ = problem
    size, constants = dtype.itemsize, (Order(dtype, largest), result)
    nbytes, widest = outer * n * inner * size, VECTOR_BYTES // size
    threads = jit.threads_for(nbytes)
    tasks = min(threads * _TASKS_A_THREAD, nbytes // jit.TASK_BYTES) if threads > 1 else 1
    lanes = min(widest, 1 << (n if inner == 1 else inner).bit_length() - 1)
    tile, most_parts = 1, 1
    if inner > 1:
        tiles = max(-(-inner // _TILE), min(-(-threads // outer), inner * size // _NARROWEST_BYTES))
        kernel, shape, tile = columns, [lanes], -(-inner // (tiles * lanes)) * lanes
        most_parts = n // (4 * _ROWS_AT_ONCE)
    elif n <= min(_SHORT, 8 * widest):
        kernel, shape = short_rows, [lanes, n]
    else:
        streams = _STREAMS if n * size >= _STREAMS * _STREAM_BYTES else 1
        kernel, shape = (
            long_rows,
            [lanes, width := lanes * (8 if streams == 1 and n >= 64 * lanes else min(4, n // lanes)), streams],
        )
        most_parts = n // (width * streams)
    items = outer * -(-inner // tile)
    # With few outputs, threads share the reduced dim.
    parts = max(
        min(threads * (1 + (inner == 1)), most_parts) if items % threads and items < 4 * threads else 1,
        -(-n // _LONGEST_PART),
    )
    share, count = -(-items * parts // tasks), outer * inner
    numbers = *problem, parts, tile, items * parts, share
    search = kernel.prepare((*constants, *shape), threads, -(-items * parts // share), *numbers)
    if parts == 1:
        return search
    join = join_parts.prepare(constants, 1, 1, *problem, parts, tile, count, count)

    def in_parts(x: Tensor, out: Tensor) -> None:
        search(x, found := out.new_empty(parts * count))
        join(x, found, out)

    return in_parts
