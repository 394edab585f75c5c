"""The geometry of layouts: which entries of a tensor each rank holds.

A split names a piece of a dim: the m of (outer, m, inner). Axes that name the same piece split it one after another,
in the order of the axes. Axes may also name pieces that don't overlap, as with batch and sequence in one flattened dim.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardplan.caches import size_cache
from shardplan.errors import ShardplanError
from shardplan.layout.mesh import Coordinate, Mesh
from shardplan.layout.sbp import B, Layout, On, S, Unsplit

Shape = tuple[int, ...]


class Range(NamedTuple):
    start: int
    size: int


def balanced(size: int, parts: int, index: int) -> Range:
    """Part `index` of `size` entries: the first `size % parts` parts get one more."""
    base, extra = divmod(size, parts)
    return Range(index * base + min(index, extra), base + (index < extra))


def part_of(sbp: S, size: int, parts: int, index: int | None) -> Range:
    """Of a cell that `sbp` splits. Without an index, the largest."""
    return Range(0, size * (index in (None, sbp.index))) if isinstance(sbp, On) else balanced(size, parts, index or 0)


class Grid(NamedTuple):
    """A tensor's shape, refined so that every split is a plain split of one cell."""

    cells: Shape
    dims: tuple[int, ...]
    """The dim of the tensor that each cell is a piece of."""
    cell_of: dict[S, int]

    def ranges(self, layout: Layout, mesh: Mesh, coordinate: Coordinate | None) -> list[Range]:
        """What the rank at `coordinate` holds of each cell; or else a rank that holds the most."""
        held = [Range(0, size) for size in self.cells]
        for sbp, parts, index in zip(layout, mesh.shape, coordinate or (None,) * mesh.ndim, strict=True):
            if isinstance(sbp, S):
                cell = self.cell_of[sbp]
                part = part_of(sbp, held[cell].size, parts, index)
                held[cell] = Range(held[cell].start + part.start, part.size)
        return held


def refine(shape: Shape, sbps: Iterable[S | Unsplit]) -> Grid | None:
    """The grid on which all of `sbps` are plain splits, or None if two of them overlap."""
    splits = {sbp for sbp in sbps if isinstance(sbp, S)}
    places = sorted((sbp for sbp in splits if isinstance(sbp, On)), key=lambda sbp: sbp.index)
    splits.difference_update(places)
    cells, dims = [1] * len(places), [0] * len(places)
    cell_of: dict[S, int] = {sbp: cell for cell, sbp in enumerate(places)}
    for dim, size in enumerate(shape):
        covered, first = 1, len(cells)
        for split in sorted((s for s in splits if s.dim == dim), key=lambda s: (s.outer, -s.inner)):
            if covered == 0 or split.outer % covered or size % (split.outer * split.inner):
                return None
            if split.outer > covered:
                cells.append(split.outer // covered)
            cell_of[split] = len(cells)
            cells.append(size // (split.outer * split.inner))
            covered = size // split.inner
        if len(cells) == first or size > covered:
            cells.append(size // covered)
        dims += [dim] * (len(cells) - first)
    return Grid(tuple(cells), tuple(dims), cell_of)


def grid_of(shape: Shape, sbps: Iterable[S | Unsplit]) -> Grid:
    """`refine`, for splits that are known to fit together."""
    grid = refine(shape, sbps)
    assert grid is not None, (shape, sbps)
    return grid


@size_cache(1 << 16)
def local_shape(shape: Shape, layout: Layout, mesh: Mesh, coordinate: Coordinate | None = None) -> Shape:
    """The shape of a rank's shard. Without a coordinate it is the largest, which is rank 0's but for `On`."""
    grid = grid_of(shape, layout)
    local = [1] * len(shape)
    for dim, held in zip(grid.dims, grid.ranges(layout, mesh, coordinate), strict=True):
        local[dim] *= held.size
    return tuple(local)


@size_cache(1 << 16)
def canonical(shape: Shape, layout: Layout, mesh: Mesh) -> Layout:
    """The simplest name for the same shards: `inner` makes no difference to a split that is even."""
    result = list(layout)
    for axis, sbp in enumerate(layout):
        if isinstance(sbp, S) and sbp.inner > 1:
            parts = 1
            for other, size in zip(layout, mesh.shape, strict=True):
                if other is sbp:
                    parts *= size
                elif type(other) is S and other.dim == sbp.dim:
                    break
            else:
                if shape[sbp.dim] // (sbp.outer * sbp.inner) % parts == 0:
                    result[axis] = S(sbp.dim, sbp.outer)
    return tuple(result)


@size_cache(1 << 14)
def normalized(shape: Shape, layout: Layout, mesh: Mesh) -> Layout:
    """A form of `layout` that is equal for layouts with equal shards: canonical, and B on axes of one rank."""
    return canonical(shape, tuple(B if n == 1 else sbp for sbp, n in zip(layout, mesh.shape, strict=True)), mesh)


def check_layout(sbp: object, shape: Shape, mesh: Mesh, *, whole_shape: bool = True) -> Layout:
    """Turn a user's `sbp` argument into a layout, or say what is wrong with it.

    With `whole_shape` off, `shape` is that of a shard, and only its number of dims is used.
    """
    sbps = tuple(sbp) if isinstance(sbp, Sequence) and not isinstance(sbp, str) else (sbp,)
    if not all(isinstance(each, S | Unsplit) for each in sbps):
        raise ShardplanError(f"sbp must be S(dim), B or P, or a tuple with one of them for each axis, not {sbp!r}.")
    if len(sbps) != mesh.ndim:
        raise ShardplanError(
            f"sbp={sbp!r} has {len(sbps)} SBP(s), but {mesh} has {mesh.ndim} axis(es). "
            f"Pass one SBP for each axis, such as sbp={(S(0), *[B] * (mesh.ndim - 1))}."
        )
    for each, size in zip(sbps, mesh.shape, strict=True):
        if isinstance(each, On) and (each.index >= size or not shape or not whole_shape):
            cause = "A scalar can't lie so: use B" if not shape else f"Pass an index below {size}, and the whole shape"
            raise ShardplanError(f"sbp has {each}, for shape {shape} on an axis of {size} rank(s). {cause}.")
    layout = tuple(_check_split(each, shape, whole_shape) if type(each) is S else each for each in sbps)
    if whole_shape and refine(shape, layout) is None:
        raise ShardplanError(
            f"sbp={sbp!r} splits overlapping pieces of one dim. "
            "Give splits of the same dim the same outer and inner, or pieces that don't overlap."
        )
    return layout


def _check_split(split: S, shape: Shape, whole_shape: bool) -> S:
    ndim = len(shape)
    if not -ndim <= split.dim < ndim:
        remedy = f"Split a dim from 0 to {ndim - 1}" if ndim else "A scalar can't be split: use B or P"
        raise ShardplanError(f"sbp has {split}, but dim {split.dim} is out of range for shape {shape}. {remedy}.")
    dim, pieces = split.dim % ndim, split.outer * split.inner
    if whole_shape and pieces > 1 and (shape[dim] % pieces or not shape[dim]):
        raise ShardplanError(
            f"sbp has {split}, but dim {dim} of shape {shape} is not a positive multiple of outer × inner = {pieces}. "
            f"Choose an outer and an inner that divide it, or use S({dim})."
        )
    return S(dim, split.outer, split.inner)
