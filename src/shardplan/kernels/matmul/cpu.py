"""The blocked product of Goto and van de Geijn (ACM TOMS 34(3), 2008), for 32 registers of 16 floats.

A block of b is packed into panels that stay in the second-level cache, and a few rows of a at a time meet them all.
Packing pads with zeros, so only the stores know of edges. The order of each sum does not depend on the threads.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardplan.kernels.code import REAL, Array, Code, Value, Variable, first_lanes, minimum, transposed, where
from shardplan.kernels.jit import Kernel, Launch
from shardplan.layout.shards import Shape

_LANES = 16
_TILE_ROWS, _PANEL = 6, 4 * _LANES
"""A tile of the result fills 24 registers."""
_ROWS, _DEPTH, _COLUMNS = 48, 256, 512
"""The sizes of a block, along m, k and n."""
_PITCH = _DEPTH + _LANES
_BUFFER = _DEPTH * _COLUMNS + _ROWS * _PITCH + _LANES
_TASK_WORK = 1 << 21
_kept = threading.local()

Place = Callable[[Value, Value], Array]
"""Where the entry of a row and a column is packed."""


_first = partial(first_lanes, lanes=_LANES)


def _pack(source: Array, stride: Value, size: tuple[Value, Value], padded: tuple[Value, Value], place: Place) -> None:
    code = stride.code
    for row in code.range(0, padded[0]):
        start, columns = source + row * stride, where(row < size[0], size[1], 0)
        for column in code.range(0, padded[1], _LANES):
            start.prefetch(stride * 8 + column)
            place(row, column)[0] = (start + column).load_where(_first(columns - column))


def _pack_turned(source: Array, stride: Value, size: tuple[Value, Value], width: Value, place: Place) -> None:
    """For a source whose columns are contiguous. Squares are transposed in registers."""
    code = stride.code
    for column in code.range(0, width, _LANES):
        for row in code.range(0, size[0], _LANES):
            square, mask = [], _first(size[0] - row)
            for offset in range(_LANES):
                start = source + minimum(column + offset, size[1] - 1) * stride + row
                start.prefetch(stride * _LANES)
                square.append(start.load_where(mask))
            for offset, vector in enumerate(transposed(square)):
                place(row + offset, column)[0] = vector


def _tile(a: Place, panel: Array, depth: Value, height: int) -> dict[tuple[int, int], Variable]:
    code, columns = depth.code, range(0, _PANEL, _LANES)
    zero = code.constant(0.0, REAL).repeated(_LANES)
    sums = {at: Variable(zero) for at in itertools.product(range(height), columns)}
    for k in code.range(0, depth):
        vectors = {column: panel[k * _PANEL + column, _LANES] for column in columns}
        for (row, column), total in sums.items():
            total.set(total.plus_product(vectors[column], a(code.constant(row), k)[0]))
    return sums


def _padded(size: Value, unit: int) -> Value:
    return (size + (unit - 1)) // unit * unit


@Kernel
def multiply(code: Code, a_turned: bool, b_turned: bool) -> None:
    """`out = addend + a @ b`. A task is some rows and columns of one product of the batch."""
    *tensors, buffers = code.arrays(*[REAL] * 5)
    m, n, k, has_addend, task_rows, task_columns, row_tasks, column_tasks = code.integers(8)
    steps, (out_stride, addend_stride, a_stride, b_stride) = code.integers(4), code.integers(4)
    panels = buffers + code.thread() * _BUFFER
    strips = panels + _DEPTH * _COLUMNS

    def in_panels(row: Value, column: Value) -> Array:
        return panels + (column // _PANEL * _DEPTH + row) * _PANEL + column % _PANEL

    def in_strips(row: Value, column: Value) -> Array:
        return strips + row * (_ROWS if a_turned else _PITCH) + column

    def tile(out: Array, addend: Array, stride: Value, adds: Value, row: Value, height: int) -> None:
        def entry(i: Value, k: Value) -> Array:
            return in_strips(k, row + i) if a_turned else in_strips(row + i, k)

        for column in code.range(0, width, _PANEL):
            for i, j in itertools.product(range(height), range(0, _PANEL, _LANES)):
                out.prefetch(out_stride * i + column + j)
            sums = _tile(entry, panels + column * _DEPTH, depth, height)
            for (i, j), total in sums.items():
                left = where(row + i < rows, width - column - j, 0)
                before = (addend + stride * i + column + j).load_where(_first(where(adds, left, 0)))
                (out + out_stride * i + column + j).store_where(_first(left), total + before)

    for task in code.tasks():
        item, top, left = task // column_tasks // row_tasks, task // column_tasks % row_tasks, task % column_tasks
        top, left = top * task_rows, left * task_columns
        out, addend, a, b = (each + item * step for each, step in zip(tensors, steps, strict=True))
        bottom, width = minimum(top + task_rows, m), minimum(task_columns, n - left)
        for start in code.range(0, k, _DEPTH):
            depth, later = minimum(k - start, _DEPTH), start > 0
            if b_turned:
                _pack_turned(b + left * b_stride + start, b_stride, (depth, width), _padded(width, _PANEL), in_panels)
            else:
                _pack(b + start * b_stride + left, b_stride, (depth, width), (depth, _padded(width, _PANEL)), in_panels)
            for first in code.range(top, bottom, _ROWS):
                rows = minimum(bottom - first, _ROWS)
                if a_turned:
                    _pack(a + start * a_stride + first, a_stride, (depth, rows), (depth, rows), in_strips)
                else:
                    _pack(a + first * a_stride + start, a_stride, (rows, depth), (_padded(rows, 2), depth), in_strips)
                source, stride = out.where(later, addend), where(later, out_stride, addend_stride)
                whole = _padded(rows, 2) // _TILE_ROWS * _TILE_ROWS
                for begin, end, height in ((0, whole, _TILE_ROWS), (whole, rows, 2)):
                    for row in code.range(begin, end, height):
                        places = out + (first + row) * out_stride + left, source + (first + row) * stride + left
                        tile(*places, stride, later | (has_addend > 0), row, height)


def run(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor) -> None:
    """All are matrices, or batches of them, and not empty. `a` and `b` have one stride of 1, the others their last."""
    threads, source = torch.get_num_threads(), out if addend is None else addend
    strides = out.stride(), source.stride(), a.stride(), b.stride()
    if getattr(_kept, "threads", 0) < threads:
        _kept.buffers, _kept.threads = out.new_empty(threads * _BUFFER), threads
    _launch(out.shape, a.shape[-1], strides, addend is not None, threads)(out, source, a, b, _kept.buffers)


@lru_cache(maxsize=1 << 10)
def _launch(shape: Shape, k: int, strides: tuple[Shape, ...], has_addend: bool, threads: int) -> Launch:
    *batch, m, n = shape
    items = batch[0] if batch else 1
    threads = max(1, min(threads, items * m * n * k // _TASK_WORK))
    column_tasks = max(-(-n // _COLUMNS), min(-(-threads // items), -(-n // _PANEL)))
    column_tasks += -column_tasks % threads * (items == 1)
    columns = -(-n // (column_tasks * _PANEL)) * _PANEL
    column_tasks = -(-n // columns)
    rows = -(-m // (-(-threads // (items * column_tasks)) * _TILE_ROWS)) * _TILE_ROWS
    row_tasks = -(-m // rows)
    turned = strides[2][-1] != 1, strides[3][-1] != 1
    steps = [each[0] * len(batch) for each in strides]
    pitches = [each[-2] if each[-1] == 1 else each[-1] for each in strides]
    numbers = m, n, k, has_addend, rows, columns, row_tasks, column_tasks, *steps, *pitches
    return multiply.prepare(turned, threads, items * row_tasks * column_tasks, *numbers)
