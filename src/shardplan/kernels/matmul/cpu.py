"""The blocked product of Goto and van de Geijn (ACM TOMS 34(3), 2008), for AVX2 and AVX-512.

A block of b is packed into panels that stay in the second-level cache, and a few rows of a at a time meet them all.
Packing pads with zeros, so only the stores know of edges. The order of each sum does not depend on the threads.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardplan.caches import size_cache
from shardplan.kernels.code import REAL, Array, Code, Value, Variable, first_lanes, minimum, transposed, where
from shardplan.kernels.jit import Kernel, Launch, threads_for
from shardplan.kernels.matmul.op import are_dot_products
from shardplan.kernels.places import Place
from shardplan.layout.shards import Shape

_TILE_ROWS, _PANELS = 6, {8: 16, 16: 64}
"""The columns, by the lanes. A tile of the result fills three quarters of the registers."""
_ROWS, _DEPTH, _COLUMNS = 48, 256, 512
"""The sizes of a block, along m, k and n."""
_PITCH = _DEPTH + 16
_BUFFER = _DEPTH * _COLUMNS + _ROWS * _PITCH + 16
_DOT_COLUMNS = 48
_TASK_WORK = 1 << 21
_kept = threading.local()

Packing = Callable[[Value, Value], Array]
"""Where the entry of a row and a column is packed."""


def _pack(
    lanes: int, source: Array, stride: Value, size: tuple[Value, Value], padded: tuple[Value, Value], place: Packing
) -> None:
    code = stride.code
    for row in code.range(0, padded[0]):
        start, columns = source + row * stride, where(row < size[0], size[1], 0)
        for column in code.range(0, padded[1], lanes):
            start.prefetch(stride * 8 + column)
            place(row, column)[0] = (start + column).load_where(first_lanes(columns - column, lanes))


def _pack_turned(
    lanes: int, source: Array, stride: Value, size: tuple[Value, Value], width: Value, place: Packing
) -> None:
    """For a source whose columns are contiguous. Squares are transposed in registers."""
    code = stride.code
    for column in code.range(0, width, lanes):
        for row in code.range(0, size[0], lanes):
            square, mask = [], first_lanes(size[0] - row, lanes)
            for offset in range(lanes):
                start = source + minimum(column + offset, size[1] - 1) * stride + row
                start.prefetch(stride * lanes)
                square.append(start.load_where(mask))
            for offset, vector in enumerate(transposed(square)):
                place(row + offset, column)[0] = vector


def _tile(lanes: int, a: Packing, panel: Array, depth: Value, height: int) -> dict[tuple[int, int], Variable]:
    code, columns = depth.code, range(0, _PANELS[lanes], lanes)
    zero = code.constant(0.0, REAL).repeated(lanes)
    sums = {at: Variable(zero) for at in itertools.product(range(height), columns)}
    for k in code.range(0, depth):
        vectors = {column: panel[k * _PANELS[lanes] + column, lanes] for column in columns}
        for (row, column), total in sums.items():
            total.set(total.plus_product(vectors[column], a(code.constant(row), k)[0]))
    return sums


def _padded(size: Value, unit: int) -> Value:
    return (size + (unit - 1)) // unit * unit


def _arrays(code: Code) -> list[Array]:
    """The result, the addend, a and b, each at its offset; and the threads' buffers."""
    *tensors, buffers = code.arrays(*[REAL] * 5)
    return [*map(operator.add, tensors, code.integers(4)), buffers]


@Kernel
def multiply(code: Code, lanes: int, a_turned: bool, b_turned: bool) -> None:
    """`out = addend + a @ b`. A task is some rows and columns of one product of the batch."""
    *tensors, buffers = _arrays(code)
    m, n, k, has_addend, task_rows, task_columns, row_tasks, column_tasks = code.integers(8)
    steps, (out_stride, addend_stride, a_stride, b_stride) = code.integers(4), code.integers(4)
    panels = buffers + code.thread() * _BUFFER
    strips = panels + _DEPTH * _COLUMNS

    panel_depth = _padded(minimum(k, _DEPTH), 16)

    def in_panels(row: Value, column: Value) -> Array:
        return panels + (column // _PANELS[lanes] * panel_depth + row) * _PANELS[lanes] + column % _PANELS[lanes]

    def in_strips(row: Value, column: Value) -> Array:
        return strips + row * (_ROWS if a_turned else _PITCH) + column

    def tile(out: Array, addend: Array, stride: Value, adds: Value, row: Value, height: int) -> None:
        def entry(i: Value, k: Value) -> Array:
            return in_strips(k, row + i) if a_turned else in_strips(row + i, k)

        for column in code.range(0, width, _PANELS[lanes]):
            for i, j in itertools.product(range(height), range(0, _PANELS[lanes], 16)):
                out.prefetch(out_stride * i + column + j)
            sums = _tile(lanes, entry, panels + column * panel_depth, depth, height)
            is_whole = (row + (height - 1) < rows) & (column + (_PANELS[lanes] - 1) < width)
            with code.when(is_whole, likely=True):  # Masks are slow under AVX2.
                with code.when(adds, likely=True):
                    for (i, j), total in sums.items():
                        total.set(total + (addend + stride * i + column)[j, lanes])
                for (i, j), total in sums.items():
                    (out + out_stride * i + column)[j] = total
            with code.when(is_whole.equals(0)):
                for (i, j), total in sums.items():
                    left = where(row + i < rows, width - column - j, 0)
                    before = (addend + stride * i + column + j).load_where(first_lanes(where(adds, left, 0), lanes))
                    (out + out_stride * i + column + j).store_where(first_lanes(left, lanes), total + before)

    for task in code.tasks():
        item, top, left = task // column_tasks // row_tasks, task // column_tasks % row_tasks, task % column_tasks
        top, left = top * task_rows, left * task_columns
        out, addend, a, b = (each + item * step for each, step in zip(tensors, steps, strict=True))
        bottom, width = minimum(top + task_rows, m), minimum(task_columns, n - left)
        for start in code.range(0, k, _DEPTH):
            depth, later = minimum(k - start, _DEPTH), start > 0
            if b_turned:
                _pack_turned(
                    lanes,
                    b + left * b_stride + start,
                    b_stride,
                    (depth, width),
                    _padded(width, _PANELS[lanes]),
                    in_panels,
                )
            else:
                _pack(
                    lanes,
                    b + start * b_stride + left,
                    b_stride,
                    (depth, width),
                    (depth, _padded(width, _PANELS[lanes])),
                    in_panels,
                )
            for first in code.range(top, bottom, _ROWS):
                rows = minimum(bottom - first, _ROWS)
                if a_turned:
                    _pack(lanes, a + start * a_stride + first, a_stride, (depth, rows), (depth, rows), in_strips)
                else:
                    _pack(
                        lanes,
                        a + first * a_stride + start,
                        a_stride,
                        (rows, depth),
                        (_padded(rows, 2), depth),
                        in_strips,
                    )
                source, stride = out.where(later, addend), where(later, out_stride, addend_stride)
                whole = _padded(rows, 2) // _TILE_ROWS * _TILE_ROWS
                for begin, end, height in ((0, whole, _TILE_ROWS), (whole, rows, 2)):
                    for row in code.range(begin, end, height):
                        places = out + (first + row) * out_stride + left, source + (first + row) * stride + left
                        tile(*places, stride, later | (has_addend > 0), row, height)


@Kernel
def dot_products(code: Code, lanes: int, height: int, has_addend: bool) -> None:
    """For few rows and a b with contiguous columns, which is read once, where it lies. Lanes run along k.

    It is kept out of the caches, which then still hold Python's code and objects for a generation's next token.
    """
    out, addend, a, b, _ = _arrays(code)
    (m, n, k), (out_stride, addend_stride, a_stride, b_stride) = code.integers(3), code.integers(4)
    width, zero = {8: 3, 16: 4}[lanes], code.constant(0.0, REAL).repeated(lanes)

    def tile(rows: list[Value], columns: list[Value]) -> None:
        sums = {at: Variable(zero) for at in itertools.product(range(height), range(width))}
        for at, mask in code.vectors(k, lanes):
            for column in columns:
                b.prefetch((column + width) * b_stride + at, is_kept=False)
            vectors = [(b + column * b_stride + at).load(lanes, mask) for column in columns]
            for (i, j), total in sums.items():
                total.set(total.plus_product((a + rows[i] * a_stride + at).load(lanes, mask), vectors[j]))
        results = {at: total.spread(operator.add)[code.constant(0)] for at, total in sums.items()}
        if has_addend:
            results = {(i, j): x + addend[rows[i] * addend_stride + columns[j]] for (i, j), x in results.items()}
        for (i, j), x in results.items():
            out[rows[i] * out_stride + columns[j]] = x

    for task in code.tasks():
        for left in code.range(task * _DOT_COLUMNS, minimum(task * _DOT_COLUMNS + _DOT_COLUMNS, n), width):
            for top in code.range(0, m, height):  # At an edge, the last row or column is repeated.
                tile([minimum(top + i, m - 1) for i in range(height)], [minimum(left + j, n - 1) for j in range(width)])


def prepare(lanes: int, has_addend: bool, out: Place, addend: Place, a: Place, b: Place) -> Callable[..., None]:
    """A function of the four's buffers. All are matrices, or batches of them, and not empty.

    `a` and `b` have one stride of 1, and the others their last.
    """
    _, _, strides, _, offsets = zip(out, addend, a, b, strict=True)
    return partial(_run, _launch(lanes, out.shape, a.shape[-1], strides, offsets, has_addend, torch.get_num_threads()))


def _run(launch: Launch, out: Tensor, addend: Tensor, a: Tensor, b: Tensor) -> None:
    if getattr(_kept, "threads", 0) < (threads := max(torch.get_num_threads(), launch.threads)):
        _kept.buffers, _kept.threads = out.new_empty(threads * _BUFFER), threads
    launch(out, addend, a, b, _kept.buffers)


@size_cache(1 << 10)
def _launch(
    lanes: int, shape: Shape, k: int, strides: tuple[Shape, ...], offsets: Shape, has_addend: bool, threads: int
) -> Launch:
    *batch, m, n = shape
    items = batch[0] if batch else 1
    threads = max(1, min(threads, items * m * n * k // _TASK_WORK))
    if not batch and are_dot_products(lanes, m, k, *strides[2:]):
        pitches = [strides[0][0], strides[1][0], strides[2][0], strides[3][1]]
        constants, tasks = (lanes, min(m, 4), has_addend), -(-n // _DOT_COLUMNS)
        return dot_products.prepare(constants, max(threads, threads_for(4 * n * k)), tasks, *offsets, m, n, k, *pitches)
    most = _COLUMNS * (_DEPTH // min(k + -k % 16, _DEPTH))  # Shallow panels leave room to write longer runs.
    column_tasks = max(-(-n // most), min(-(-threads // items), -(-n // _PANELS[lanes])))
    column_tasks += -column_tasks % threads * (items == 1)
    columns = -(-n // (column_tasks * _PANELS[lanes])) * _PANELS[lanes]
    column_tasks = -(-n // columns)
    rows = -(-m // (-(-threads // (items * column_tasks)) * _TILE_ROWS)) * _TILE_ROWS
    row_tasks = -(-m // rows)
    turned = strides[2][-1] != 1, strides[3][-1] != 1
    steps = [each[0] * len(batch) for each in strides]
    pitches = [each[-2] if each[-1] == 1 else each[-1] for each in strides]
    numbers = *offsets, m, n, k, has_addend, rows, columns, row_tasks, column_tasks, *steps, *pitches
    return multiply.prepare((lanes, *turned), threads, items * row_tasks * column_tasks, *numbers)
