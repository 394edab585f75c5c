"""Conversions between layouts: the steps, their prices and the cheapest chain of them.

Pricing, lowering and `to_global` all take their steps from `route`, so what is priced is what runs.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from shardplan.caches import size_cache
from shardplan.layout.machine import NOMINAL, MachineSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import SBP, B, Layout, P, S
from shardplan.layout.shards import Shape, canonical, local_shape, normalized, refine


class StepKind(Enum):
    SLICE = "slice"
    PAD = "pad"
    ALL_TO_ALL = "all-to-all"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"

    @property
    def communicates(self) -> bool:
        return self not in (StepKind.SLICE, StepKind.PAD)


class RouteStep(NamedTuple):
    """A change of SBP on one axis; or the same change on `span` neighbours from `axis` on, at once."""

    kind: StepKind
    axis: int
    source: Layout
    target: Layout
    sent: float
    """Bytes that the rank with the largest shard sends."""
    latency: float
    """Seconds of `time` that don't depend on the size, and that merged steps pay once."""
    time: float
    span: int = 1

    @property
    def axes(self) -> range:
        return range(self.axis, self.axis + self.span)

    def members(self, mesh: Mesh) -> int:
        return math.prod(mesh.shape[self.axis : self.axis + self.span])


def joined(layout: Layout, axis: int, span: int) -> Layout:
    """On `Mesh.joined`."""
    return layout[: axis + 1] + layout[axis + span :]


class Route(NamedTuple):
    steps: tuple[RouteStep, ...]
    time: float

    @property
    def communicates(self) -> bool:
        return any(step.kind.communicates for step in self.steps)


MOST_SEARCHED_AXES = 3
"""The layouts to search multiply with each axis."""
_SHRINKING_FIRST = (
    StepKind.SLICE,
    StepKind.REDUCE_SCATTER,
    StepKind.ALL_TO_ALL,
    StepKind.ALL_REDUCE,
    StepKind.ALL_GATHER,
    StepKind.PAD,
)


@size_cache(1 << 17)
def route(
    shape: Shape,
    itemsize: int,
    source: Layout,
    target: Layout,
    mesh: Mesh,
    machine: MachineSpec = NOMINAL,
    joins: bool = False,
) -> Route:
    """The cheapest chain of steps from `source` to `target`, by Dijkstra's search over layouts.

    On more than `MOST_SEARCHED_AXES` axes, it is a direct chain. Otherwise a slice of the whole may span axes,
    and with `joins`, so may a collective.
    """
    start, goal = normalized(shape, source, mesh), normalized(shape, target, mesh)
    if start == goal:
        return Route((), 0.0)
    if sum(size > 1 for size in mesh.shape) > MOST_SEARCHED_AXES:
        return _direct_route(shape, itemsize, start, goal, mesh, machine)
    splits = dict.fromkeys(sbp for sbp in (*start, *goal) if isinstance(sbp, S))
    if sum(size > 1 for size in mesh.shape) > 1:
        # A detour through a split on one axis shrinks what the other axes move.
        splits.update(dict.fromkeys(S(dim) for dim, size in enumerate(shape) if size > 1))
    options, sums = (B, *splits), tuple(sbp is P for sbp in goal)
    queue: list[tuple[float, int, Layout, tuple[RouteStep, ...]]] = [(0.0, 0, start, ())]
    best = {start: 0.0}
    pushed = 0
    while True:
        time, _, layout, steps = heapq.heappop(queue)
        if layout == goal:
            return Route(steps, time)
        if time > best[layout]:
            continue
        for reached, step in _moves(shape, itemsize, layout, options, sums, mesh, machine, joins):
            if time + step.time < best.get(reached, math.inf):
                best[reached] = time + step.time
                pushed += 1
                heapq.heappush(queue, (time + step.time, pushed, reached, (*steps, step)))


def _direct_route(shape: Shape, itemsize: int, layout: Layout, goal: Layout, mesh: Mesh, machine: MachineSpec) -> Route:
    """Each axis goes straight to its goal, or by way of B if its split is in another's way."""
    steps = []
    while layout != goal:
        open_axes, moving = [], set()
        for axis, (now, wanted) in enumerate(zip(layout, goal, strict=True)):
            # An axis can't join or leave a split while a later one has it.
            is_blocking = isinstance(wanted, S) and wanted in moving
            if now is not wanted or is_blocking:
                open_axes.append((axis, is_blocking))
                moving |= {now, wanted}
        direct = (_step(shape, itemsize, layout, at, goal[at], mesh, machine) for at, wait in open_axes if not wait)
        step = min(filter(None, direct), key=lambda each: (_SHRINKING_FIRST.index(each.kind), each.time), default=None)
        if step is None:
            last = max(axis for axis, _ in open_axes if isinstance(layout[axis], S))
            step = _step(shape, itemsize, layout, last, B, mesh, machine)
            assert step is not None
        steps.append(step)
        layout = step.target
    return Route(tuple(steps), sum(step.time for step in steps))


@size_cache(1 << 15)
def _moves(
    shape: Shape,
    itemsize: int,
    layout: Layout,
    options: tuple[SBP, ...],
    sums: tuple[bool, ...],
    mesh: Mesh,
    machine: MachineSpec,
    joins: bool,
) -> tuple[tuple[Layout, RouteStep], ...]:
    """Every step out of `layout`, with the canonical layout that it reaches. `sums` marks the axes that end as P."""
    moves, joins = [], joins or set(layout) == {B}
    for source in _names(shape, layout, options, mesh):
        for axis in (axis for axis, size in enumerate(mesh.shape) if size > 1):
            for sbp in (*options, P) if sums[axis] else options:
                if step := _step(shape, itemsize, source, axis, sbp, mesh, machine):
                    moves.append(step)
                moves += _joint_steps(shape, itemsize, source, axis, sbp, mesh, machine) if joins else ()
    return tuple((canonical(shape, step.target, mesh), step) for step in moves)


def _joint_steps(
    shape: Shape, itemsize: int, source: Layout, axis: int, new: SBP, mesh: Mesh, machine: MachineSpec
) -> Iterator[RouteStep]:
    """Splits must be even: only then are the parts of one after another those of a single split."""
    old = source[axis]
    for span in range(2, mesh.ndim - axis + 1):
        if source[axis + span - 1] is not old or new in (old, P) or mesh.shape[axis + span - 1] == 1:
            return
        target = (*source[:axis], *[new] * span, *source[axis + span :])
        if _is_even(shape, source, old, mesh) and _is_even(shape, target, new, mesh):
            if step := _step(shape, itemsize, joined(source, axis, span), axis, new, mesh.joined(axis, span), machine):
                yield step._replace(source=source, target=target, span=span)


def _is_even(shape: Shape, layout: Layout, sbp: SBP, mesh: Mesh) -> bool:
    if not isinstance(sbp, S):
        return True
    parts = math.prod(size for each, size in zip(layout, mesh.shape, strict=True) if each is sbp)
    return type(sbp) is S and not shape[sbp.dim] % (sbp.outer * sbp.inner * parts)


def _names(shape: Shape, layout: Layout, options: tuple[SBP, ...], mesh: Mesh) -> Iterator[Layout]:
    """`layout`, and its other names: an even S(0) is also S(0, inner=64), which leaves room for a second split."""
    yield layout
    for sbp in options:
        if isinstance(sbp, S) and sbp.inner > 1 and (plain := S(sbp.dim, sbp.outer)) in layout:
            renamed = tuple(sbp if each is plain else each for each in layout)
            if canonical(shape, renamed, mesh) == layout:
                yield renamed


@size_cache(1 << 17)
def _step(
    shape: Shape, itemsize: int, source: Layout, axis: int, new: SBP, mesh: Mesh, machine: MachineSpec
) -> RouteStep | None:
    old, later = source[axis], source[axis + 1 :]
    # Of the axes that split the same piece, only the last can join or leave.
    if new is old or any(isinstance(sbp, S) and sbp in later for sbp in (old, new)):
        return None
    if refine(shape, (*source, new)) is None:
        return None
    target = (*source[:axis], new, *later)
    before, after = (math.prod(local_shape(shape, layout, mesh)) * itemsize for layout in (source, target))
    n = mesh.shape[axis]
    if new is P:
        kind, sent = StepKind.PAD, 0.0
    elif old is B:
        kind, sent = StepKind.SLICE, 0.0
    elif old is P:
        kind, sent = (
            (StepKind.ALL_REDUCE, 2 * before * (n - 1) / n) if new is B else (StepKind.REDUCE_SCATTER, after * (n - 1))
        )
    else:
        kind, sent = (
            (StepKind.ALL_GATHER, before * (n - 1)) if new is B else (StepKind.ALL_TO_ALL, before * (n - 1) / n)
        )
    latency, bandwidth = machine.link(mesh, axis, kind.value)
    latency *= kind.communicates
    time = latency + sent / bandwidth + machine.op_overhead + after / machine.memory_bandwidth
    return RouteStep(kind, axis, source, target, sent, latency, time)
