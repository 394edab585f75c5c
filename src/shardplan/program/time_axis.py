"""Time as one more axis of the mesh, the last, whose "ranks" take turns.

So the ops' rules say what may be sliced: a batch is S(0) on it, weights are B, and their gradients are P. Being last,
it cuts up what a rank already holds, and neither taking a slice nor collecting the results communicates.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

from shardplan.caches import size_cache
from shardplan.layout.mesh import Mesh
from shardplan.layout.routes import RouteStep, StepKind
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import SBP, B, Layout, P, S
from shardplan.layout.shards import Shape, canonical, grid_of, refine
from shardplan.layout.signatures import Choice, Split
from shardplan.ops.calls import BY_POSITION
from shardplan.ops.registry import bind
from shardplan.program.instructions import Action, Collect, Compute, Convert, Instruction, Program, Sliced, Upload


class Cut(NamedTuple):
    """How an action is sliced, into any number of turns."""

    takes: tuple[SBP, ...]
    gives: tuple[SBP, ...]
    choices: tuple[Choice, ...] = ()
    """Of an op, on all axes."""
    ends: tuple[Layout, ...] = ()
    """Of a conversion: its source and its target, on all axes."""
    most: int = 1 << 62
    """The turns that give rank 0 something to do."""


def cut_for(action: Action, position: int, sbp: S, mesh: Mesh) -> Cut | None:
    """The cut under which the tensor at `position`, counting operands and then results, is sliced as `sbp`."""
    if isinstance(action, Convert):
        return _conversion_cut(action, sbp, mesh)
    return _op_cut(action, position, sbp, mesh) if isinstance(action, Compute) else None


@size_cache(1 << 14)
def _op_cut(action: Compute, position: int, sbp: S, mesh: Mesh) -> Cut | None:
    bound, old = bind(action.call), action.signature
    if action.draw is not None and action.call.op not in BY_POSITION:  # Its numbers would depend on the slices.
        return None
    split = bound.split_for(position, sbp)
    if split is None or split.factor in bound.exchanged or bound.sbps(split)[position] is not sbp:
        return None
    size, piece = bound.sizes[split.factor], S(0, *split[1:])

    def renamed(choice: Choice) -> Choice:
        if not isinstance(choice, Split) or split.factor not in (part.factor for part in bound.parts(choice)):
            return choice
        return choice._replace(inner=_beside(S(0, *choice[1:]), piece, size).inner)

    choices = tuple(map(renamed, old.choices))
    if not all(bound.allows(each) for each in choices if isinstance(each, Split)):
        return None
    same = bound.signature(choices, mesh)
    if same is None or same[1:] != old[1:] or not bound.signature((*choices, split), mesh.with_axis(2)):
        return None
    most = _room((size,), (*bound.factor_layout(split.factor, choices), piece), mesh)
    return _cut_of(action, (*choices, split))._replace(most=most)


def _cut_of(action: Compute, choices: tuple[Choice, ...]) -> Cut:
    sbps, count = bind(action.call).sbps(choices[-1]), len(action.signature.inputs)
    return Cut(sbps[:count] + (B,) * (action.draw is not None), sbps[count:], choices)


@size_cache(1 << 12)
def _conversion_cut(action: Convert, sbp: S, mesh: Mesh) -> Cut | None:
    shape, step = action.spec.shape, action.step
    ends = []
    for layout in (step.source, step.target):
        new = tuple(_beside(x, sbp, shape[sbp.dim]) if isinstance(x, S) and x.dim == sbp.dim else x for x in layout)
        # Of the axes that split one piece, only the last can join or leave.
        if new[step.axis] is sbp or refine(shape, (*new, sbp)) is None:
            return None
        if canonical(shape, new, mesh) != canonical(shape, layout, mesh):
            return None
        ends.append((*new, sbp))
    if refine(shape, (*ends[0], *ends[1])) is None:
        return None
    return Cut((sbp,), (sbp,), ends=tuple(ends), most=_room(shape, ends[0], mesh))


def _beside(split: S, in_time: S, size: int) -> S:
    """A name for an even `split` that does not overlap `in_time`, or else splits the very same piece."""
    if refine((size,), [S(0, each.outer, each.inner) for each in (split, in_time)]) or in_time.outer % split.outer:
        return split
    return S(split.dim, split.outer, in_time.inner if in_time.outer == split.outer else size // in_time.outer)


def _room(shape: Shape, layout: Layout, mesh: Mesh) -> int:
    grid, one_turn = grid_of(shape, layout), mesh.with_axis(1)
    last = layout[-1]
    assert isinstance(last, S)
    return grid.ranges(layout, one_turn, one_turn.coordinate(0))[grid.cell_of[last]].size


def cut_for_terms(action: Action, positions: Collection[int], mesh: Mesh) -> Cut | None:
    """The cut under which the operands at `positions` are each turn's terms of a sum, and so is the result."""
    if isinstance(action, Convert):
        return Cut((P,), (P,), ends=((*action.step.source, P), (*action.step.target, P)))
    if not isinstance(action, Compute) or not _follows_its_rule(action, mesh):
        return None
    linear = next((each for each in bind(action.call).linear if set(each.operands) == set(positions)), None)
    return linear and _cut_of(action, (*action.signature.choices, linear))


def uncut(action: Action, mesh: Mesh) -> Cut | None:
    """For an action that does the same in each turn."""
    if isinstance(action, Compute):
        repeats = action.draw is None and _follows_its_rule(action, mesh)
        return _cut_of(action, (*action.signature.choices, None)) if repeats else None
    if isinstance(action, Convert):
        return Cut((B,), (B,), ends=((*action.step.source, B), (*action.step.target, B)))
    return Cut((B,), (B,)) if isinstance(action, Upload) else None


def _follows_its_rule(action: Compute, mesh: Mesh) -> bool:
    """A pin does not."""
    return bind(action.call).signature(action.signature.choices, mesh) == action.signature


@size_cache(1 << 14)
def in_turns(action: Action, cut: Cut, mesh: Mesh) -> Action:
    """What each turn does. `mesh` has the time axis."""
    if isinstance(action, Compute):
        signature = bind(action.call).signature(cut.choices, mesh)
        assert signature is not None
        return action._replace(signature=signature)
    if isinstance(action, Upload):
        return Upload(action.spec, (*action.layout, B))
    assert isinstance(action, Convert)
    old, share = action.step, 1 / mesh.shape[-1] if isinstance(cut.takes[0], S) else 1
    (source, target), time = cut.ends, old.latency + (old.time - old.latency) * share
    step = old._replace(source=source, target=target, sent=old.sent * share, time=time)
    return dataclasses.replace(action, step=step)


def ports(action: Action) -> tuple[list[tuple[TensorSpec, Layout]], list[tuple[TensorSpec, Layout]]]:
    """The operands and the results of an op or a conversion."""
    if isinstance(action, Convert):
        return [(action.spec, action.step.source)], [(action.spec, action.step.target)]
    if isinstance(action, Upload):
        return [(action.spec, action.layout)], [(action.spec, action.layout)]
    assert isinstance(action, Compute)
    bound, (_, inputs, outputs) = bind(action.call), action.signature
    return list(zip(bound.inputs, inputs, strict=True)), list(zip(bound.outputs, outputs, strict=True))


def with_meshes(program: Program, mesh: Mesh) -> Iterator[tuple[Instruction, Mesh]]:
    """Each instruction, those in loops too, with the mesh that it is split on."""
    for each in program.instructions:
        yield each, mesh
        if isinstance(each.action, Sliced):
            yield from with_meshes(each.action.body, mesh.with_axis(each.action.count))


def taking(spec: TensorSpec, order: Shape, layout: Layout) -> Convert:
    """From the whole to a turn's slice; or to its term, which is the whole in the first turn and then zero."""
    kind = StepKind.PAD if layout[-1] is P else StepKind.SLICE
    return Convert(spec, order, RouteStep(kind, len(layout) - 1, (*layout[:-1], B), layout, 0.0, 0.0, 0.0))


def collecting(spec: TensorSpec, order: Shape, layout: Layout) -> Collect:
    kind = StepKind.ALL_GATHER if isinstance(layout[-1], S) else StepKind.ALL_REDUCE
    return Collect(Convert(spec, order, RouteStep(kind, len(layout) - 1, layout, (*layout[:-1], B), 0.0, 0.0, 0.0)))
