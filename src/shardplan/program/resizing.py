"""Making programs serve other sizes and numbers, at a cost that follows their distinct calls and not their length.

A program's order, registers and messages stay as they are. Only its actions are exchanged. That is right if tensors
that lay alike still do, and if each conversion is still one step of the same kind. Both are checked.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from shardplan._torch import schema
from shardplan.caches import size_cache
from shardplan.ir.graph import Call, Graph, specs_in
from shardplan.layout.machine import MachineSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.routes import route
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import B, Layout, On, S, unplaced
from shardplan.layout.shards import Shape, normalized, refine
from shardplan.layout.signatures import BoundRule, Choice, Signature, Split
from shardplan.ops.pins import pinned_signature
from shardplan.ops.registry import bind, declared_rule
from shardplan.program.instructions import (
    Action,
    Collect,
    Compute,
    Convert,
    Fused,
    InPlace,
    Instruction,
    Program,
    Send,
    Sliced,
    Start,
)


class CantResize(Exception):
    """The new sizes need programs of their own."""


class Resizing:
    """From what a graph and its programs have to what stands in its place. A new one changes nothing."""

    def __init__(self, mesh: Mesh, machine: MachineSpec) -> None:
        self._mesh, self._machine = mesh, machine
        self._calls: dict[Call, Call] = {}
        self._specs: dict[TensorSpec, TensorSpec] = {}
        self._strides: dict[tuple[Shape, Shape], Shape] = {}
        self._constants: dict[int, Any] = {}
        self._layouts: dict[tuple[TensorSpec, Layout], Layout] = {}
        self._signatures: dict[tuple[Call, Signature], Signature] = {}
        self._converts: dict[Convert, Convert] = {}
        self._turns: dict[int, Resizing] = {}
        """For the bodies of loops, by their turns."""

    def copy(self) -> Resizing:
        other = copy.copy(self)
        vars(other).update({name: dict(table) for name, table in vars(self).items() if isinstance(table, dict)})
        other._turns = {count: each.copy() for count, each in self._turns.items()}
        return other

    def add_graphs(self, old: Graph, new: Graph) -> None:
        """Let `new` stand in for `old`, which has the same ops and wiring."""
        for before, after in zip(old.nodes, new.nodes, strict=True):
            _put(self._calls, before.call, after.call)
        for spec, strides, new_spec, new_strides in zip(old.values, old.strides, new.values, new.strides, strict=True):
            _put(self._specs, spec, new_spec)
            self._strides.setdefault((spec.shape, strides), new_strides)
        self._constants.update(zip(map(id, old.constants.values()), new.constants.values(), strict=True))

    def add_spec(self, old: TensorSpec, new: TensorSpec) -> None:
        _put(self._specs, old, new)

    def add_sum(self, old: Call) -> None:
        """For a call on two tensors that have the spec of its result."""
        spec = self.spec(old.args[0])
        _put(self._calls, old, old if spec == old.args[0] else Call(old.op, (spec, spec), {}, (spec,)))

    def add_actions(self, actions: Iterable[Action], inputs: Iterable[tuple[TensorSpec, Layout, Layout]] = ()) -> None:
        """Find the layouts at the new sizes. `inputs` tells how some tensors lay, and how they lie now."""
        simple = list(dict.fromkeys(_simple_actions(actions)))
        waiting = [(each.call, each.signature) for each in simple if isinstance(each, Compute)]
        waiting = [each for each in waiting if each not in self._signatures]
        # A split by blocks may have a size in it. Such an op waits until a neighbour has shown how its tensors lie.
        while waiting:
            left = [each for each in waiting if not self._place(*each, patient=True)]
            if len(left) == len(waiting):
                self._place(*left.pop(0), patient=False)
            waiting = left
        loops = [each for each in simple if isinstance(each, Sliced)]
        for count in dict.fromkeys(loop.count for loop in loops):
            self._add_turns(count, [action for loop in loops if loop.count == count for action in loop.body.actions])
        for spec, old, new in inputs:
            self._layouts.setdefault(
                self._key(spec, unplaced(old)), normalized(self.spec(spec).shape, unplaced(new), self._mesh)
            )
        converts = [each for each in simple if isinstance(each, Convert) and each not in self._converts]
        while converts:  # In a chain of them, one shows the next how its tensor lies.
            for each in [each for each in converts if any(self._known_ends(each))] or converts:
                self._converts[each] = self._convert(each)
            converts = [each for each in converts if each not in self._converts]

    def _add_turns(self, count: int, actions: Iterable[Action]) -> None:
        """What the turns take and give whole must lie as it does outside."""
        inner = self._turns.setdefault(count, Resizing(self._mesh.with_axis(count), self._machine))
        inner._calls, inner._specs = self._calls, self._specs
        inner.add_actions(actions)
        for (spec, old), new in inner._layouts.items():
            if (old[-1] is B) != (new[-1] is B):
                raise CantResize
            if old[-1] is B:
                _put(self._layouts, self._key(spec, old[:-1]), normalized(self.spec(spec).shape, new[:-1], self._mesh))

    def growth(self) -> float:
        """The largest factor by which a tensor's entries grow."""
        return max((new.numel / max(old.numel, 1) for old, new in self._specs.items()), default=1.0)

    def spec(self, old: TensorSpec) -> TensorSpec:
        return self._specs.get(old, old)

    def strides(self, shape: Shape, old: Shape) -> Shape | None:
        return self._strides.get((shape, old))

    def constant(self, old: Any) -> Any:
        return self._constants.get(id(old), old)

    def layout(self, spec: TensorSpec, old: Layout) -> Layout:
        if isinstance(old[0], On):
            return old[0], *self.layout(spec, (B, *old[1:]))[1:]
        new = self._layouts.get(self._key(spec, old), old)
        if refine(self.spec(spec).shape, new) is None:
            raise CantResize
        return old if new == normalized(spec.shape, old, self._mesh) and self.spec(spec) == spec else new

    def signature(self, call: Call, old: Signature) -> Signature:
        return self._signatures.get((call, old), old)

    def action(self, old: Action) -> Action:
        if not self._calls:
            return old
        match old:
            case Compute(call, signature, is_view, orders, draw):
                return Compute(self._calls[call], self._signatures[call, signature], is_view, orders, draw)
            case Convert():
                return self._converts[old]
            case Start(converts):
                return Start(tuple(self._converts[each] for each in converts))
            case InPlace(action, through_view):
                return InPlace(cast(Compute | Start, self.action(action)), through_view)
            case Collect(convert):
                return Collect(self._converts[convert])
            case Send(spec, layout):
                return dataclasses.replace(old, spec=self.spec(spec), layout=self.layout(spec, layout))
            case Sliced(count, body):
                new = {action: self._turns[count].action(action) for action in body.actions}
                instructions = (Instruction(new[x.action], x.inputs, x.outputs, x.origin) for x in body.instructions)
                return dataclasses.replace(old, body=Program(tuple(instructions), body.outputs))
            case Fused(steps, gives, fusion):
                return Fused(
                    tuple([(self.action(action), reads, count) for action, reads, count in steps]), gives, fusion
                )
        return old

    def _key(self, spec: TensorSpec, layout: Layout) -> tuple[TensorSpec, Layout]:
        return spec, normalized(spec.shape, layout, self._mesh)

    def _place(self, call: Call, old: Signature, patient: bool) -> bool:
        if call not in self._calls and any(self.spec(spec) != spec for spec in bind(call).tensors):
            raise CantResize
        new_call = self._calls.setdefault(call, call)  # One that a pass has added.
        keys, is_view = _ends(call, old, self._mesh)
        new = old if new_call == call else pinned_signature(new_call)
        new = new or (old if _keeps(call, new_call, old, self._mesh) else None)
        if new is None:
            bound, chosen = bind(new_call), old.choices
            if any(map(_has_blocks, chosen)):
                known = [self._layouts.get(key) for key in keys]
                pairs = [(_choice(bound, choice, axis, known), choice) for axis, choice in enumerate(chosen)]
                if patient and any(found is None and _has_blocks(choice) for found, choice in pairs):
                    return False
                chosen = tuple(found or choice for found, choice in pairs)
            if not all(map(bound.allows, chosen)):  # Where a split is even, the size of its blocks does not matter.
                chosen = tuple(each._replace(inner=1) if isinstance(each, Split) else each for each in chosen)
            new = bound.signature(chosen, self._mesh) if all(map(bound.allows, chosen)) else None
            if new is None or (bound.rule.kind == "view") != is_view:
                raise CantResize
        for key, layout in zip(keys, (*new.inputs, *new.outputs), strict=True):
            if self._layouts.get(key) != layout:
                _put(self._layouts, key, normalized(self.spec(key[0]).shape, layout, self._mesh))
        self._signatures[call, old] = new
        return True

    def _known_ends(self, old: Convert) -> list[Layout | None]:
        return [self._layouts.get(self._key(old.spec, layout)) for layout in (old.step.source, old.step.target)]

    def _convert(self, old: Convert) -> Convert:
        spec, ends = self.spec(old.spec), (old.step.source, old.step.target)
        known, axes = self._known_ends(old), old.step.axes
        if known.count(None) == 1 and not isinstance(sbp := ends[known.index(None)][axes.start], S):
            other = next(filter(None, known))  # No op shows this end, which differs from the other on those axes.
            whole = normalized(spec.shape, tuple(sbp if at in axes else x for at, x in enumerate(other)), self._mesh)
            self._layouts[self._key(old.spec, ends[known.index(None)])] = whole
        source, target = (self.layout(old.spec, layout) for layout in ends)
        if spec == old.spec and (source, target) == ends:
            return old
        for before, after in zip(ends, (source, target), strict=True):
            _put(self._layouts, self._key(old.spec, before), normalized(spec.shape, after, self._mesh))
        steps = route(spec.shape, spec.dtype.itemsize, source, target, self._mesh, self._machine, len(axes) > 1).steps
        if [(step.kind, step.axes) for step in steps] != [(old.step.kind, axes)]:
            raise CantResize
        return Convert(spec, old.order, steps[0], old.overlapped)


@size_cache(1 << 12)
def _ends(call: Call, signature: Signature, mesh: Mesh) -> tuple[list[tuple[TensorSpec, Layout]], bool]:
    """How an op's operands and results lie, and whether it is a view."""
    bound = bind(call)
    pairs = zip(bound.tensors, (*signature.inputs, *signature.outputs), strict=True)
    return [(spec, normalized(spec.shape, layout, mesh)) for spec, layout in pairs], bound.rule.kind == "view"


def _put(table: dict[Any, Any], old: Any, new: Any) -> None:
    """Things that were equal by chance may differ now."""
    if table.setdefault(old, new) != new:
        raise CantResize


def _keeps(old: Call, new: Call, signature: Signature, mesh: Mesh) -> bool:
    named = schema.named_arguments(new.op, new.args, new.kwargs)
    rule, tensors = declared_rule(new, named), [*specs_in(named.values()), *filter(None, new.outputs)]
    return rule is not None and bind(old).keeps(signature, mesh, rule, tensors)


def _has_blocks(choice: Choice) -> bool:
    return isinstance(choice, Split) and choice.outer * choice.inner > 1


def _choice(bound: BoundRule, old: Choice, axis: int, known: Sequence[Layout | None]) -> Split | None:
    """For a split by blocks, the split of the same factor under which a tensor lies as it is known to."""
    if isinstance(old, Split) and _has_blocks(old):
        for index, layout in enumerate(known):
            if layout and isinstance(sbp := layout[axis], S):
                split = bound.split_for(index, sbp)
                factor = bound.paired.get(old.factor, (old.factor,))[0]
                if split and split.factor == factor:
                    return split._replace(factor=old.factor)
    return None


def _simple_actions(actions: Iterable[Action]) -> Iterator[Action]:
    for action in actions:
        match action:
            case Start(converts):
                yield from converts
            case Collect(convert):
                yield convert
            case InPlace(inner, _):
                yield from _simple_actions([inner])
            case Fused(steps, _):
                yield from _simple_actions(each for each, _, _ in steps)
            case _:
                yield action


def resized_signatures(graph: Graph, signatures: Mapping[int, Signature], resizing: Resizing) -> dict[int, Signature]:
    """Of the forward's nodes."""
    nodes = graph.nodes
    return {i: resizing.signature(nodes[i].call, old) for i, old in signatures.items() if not nodes[i].backward}
