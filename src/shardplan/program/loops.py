"""From regions to loops. What needs all slices at once waits for its loop to end.

    h = mm(x, w)               y = sliced[4 turns](x, w, v):
    y = mm(h, v)        →            h = mm(slice(x), w)
                                     collect(y, mm(h, v))

A later loop makes again what it needs of an earlier one's forward, unless that has been collected anyway.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import SBP, B, Layout, P
from shardplan.layout.shards import Shape
from shardplan.layout.strides import memory_order
from shardplan.program.instructions import Instruction, Origin, Program, Register, Sliced, needed_for
from shardplan.program.regions import MICROBATCH, Body, Cuts, Region
from shardplan.program.time_axis import Cut, collecting, in_turns, ports, taking, uncut

_MOST_LOOPS = 3
"""Over the batch. Each may run the forward again."""


@dataclass(eq=False)
class _Group:
    """The instructions of one loop."""

    region: Region
    members: list[Instruction] = field(default_factory=list)


@dataclass(frozen=True)
class Looped:
    instructions: list[Instruction]
    late: set[Instruction]
    """As in `Body`, for those in loops too."""
    is_merged: bool
    """Whether a loop runs both a part of the forward and of the backward."""


def with_loops(
    body: Body,
    outputs: Collection[Register],
    regions: Sequence[Region],
    repeated: Collection[Instruction],
    merges: bool,
    copies: Iterator[int],
) -> Looped:
    """`repeated` are run in each turn that needs them, not before. With `merges`, a backward may join its forward."""
    return _Looping(body, outputs, regions, repeated, copies).run(merges)


def _around(group: _Group | None, others: Sequence[Instruction]) -> list[Instruction | _Group]:
    if group is None:
        return list(others)
    before = dict.fromkeys(needed_for(others, (register for each in group.members for register in each.inputs), ()))
    return [*before, group, *(each for each in others if each not in before)]


class _Looping:
    def __init__(
        self,
        body: Body,
        outputs: Collection[Register],
        regions: Sequence[Region],
        repeated: Collection[Instruction],
        copies: Iterator[int],
    ) -> None:
        self._body, self._outputs, self._copies = body, outputs, copies
        self._position = {each: index for index, each in enumerate(body.instructions)}
        self._region_of = {each: region for region in regions for each in region.cuts if not body.is_light(each)}
        self._group_of: dict[Instruction, _Group] = {}
        self._repeated = {
            each: cut for each in repeated if each not in self._region_of and (cut := uncut(each.action, body.mesh))
        }
        self._read_whole: set[Register] = set()
        self._late = set(body.late)

    def run(self, merges: bool) -> Looped:
        sequence = self._sequence(merges)
        self._find_whole()
        needed, result, is_merged = set(self._outputs), [], False
        for item in reversed(sequence):
            if isinstance(item, _Group):
                gives = [register for each in item.members for register in each.outputs if register in needed]
                if not gives:
                    continue
                is_merged |= len({each in self._late for each in item.members}) > 1
                item = self._loop(item, gives)
            elif needed.isdisjoint(item.outputs):
                continue
            result.append(item)
            needed.update(item.inputs)
        return Looped(result[::-1], self._late, is_merged)

    def _sequence(self, merges: bool) -> list[Instruction | _Group]:
        """One loop is open at a time. Of the instructions between its members, those that it needs go before it."""
        sequence: list[Instruction | _Group] = []
        waiting: list[Instruction] = []
        group: _Group | None = None
        given: dict[Register, SBP | None] = {}
        """How the open loop gives a register; None for what comes after it."""
        loops = 0
        for each in self._body.instructions:
            region = self._region_of.get(each)
            if region is not None:
                cut = region.cuts[each]
                pairs = zip(each.inputs, cut.takes, strict=True)
                joins = group is not None and group.region is region and all(given.get(r, x) is x for r, x in pairs)
                if group and joins and not merges:
                    joins = (each in self._late) == (group.members[0] in self._late)
                if not joins and not (region.name == MICROBATCH and loops == _MOST_LOOPS):
                    sequence += _around(group, waiting)
                    group, waiting, given, loops, joins = _Group(region), [], {}, loops + 1, True
                if group and joins:
                    group.members.append(each)
                    self._group_of[each] = group
                    given.update(zip(each.outputs, cut.gives, strict=True))
                    continue
            waiting.append(each)
            if any(register in given for register in each.inputs):
                given.update(dict.fromkeys(each.outputs))
        return sequence + _around(group, waiting)

    def _find_whole(self) -> None:
        """What exists whole in any case. A turn takes its slice of that, so that a value is rounded one way."""
        found = self._read_whole
        found.update(self._outputs)
        for each in reversed(self._body.instructions):
            if each not in self._group_of and not (self._body.is_light(each) and found.isdisjoint(each.outputs)):
                found.update(each.inputs)

    def _cut_in(self, group: _Group, maker: Instruction, register: Register, wanted: SBP) -> Cut | None:
        """How `maker` runs in the turns of `group` to give a register, unless it is taken from outside."""
        cut, home = group.region.cuts.get(maker), self._group_of.get(maker)
        if home is group:
            return cut
        is_whole = not self._read_whole.isdisjoint(maker.outputs)
        if cut and not is_whole and cut.gives[maker.outputs.index(register)] is wanted and wanted is not P:
            if self._body.is_light(maker) or (home and maker.origin.forward):
                return cut
        return None if cut or (is_whole and self._body.is_light(maker)) else self._repeated.get(maker)

    def _needed(self, group: _Group, gives: Collection[Register]) -> Cuts:
        """In order."""
        made_by, position = self._body.made_by, self._position
        found = {made_by[register]: group.region.cuts[made_by[register]] for register in gives}
        heap = sorted(-position[each] for each in found)
        while heap:
            each = self._body.instructions[-heapq.heappop(heap)]
            for register, wanted in zip(each.inputs, found[each].takes, strict=True):
                maker = made_by.get(register)
                if maker and maker not in found and (cut := self._cut_in(group, maker, register, wanted)):
                    found[maker] = cut
                    heapq.heappush(heap, -position[maker])
        return {each: found[each] for each in sorted(found, key=position.__getitem__)}

    def _loop(self, group: _Group, gives: Sequence[Register]) -> Instruction:
        region, wanted = group.region, set(gives)
        mesh = self._body.mesh.with_axis(region.count)
        inside: dict[tuple[Register, SBP], Register] = {}
        takes: dict[Register, None] = {}
        totals: dict[Register, Register] = {}
        turn: list[Instruction] = []
        tokens: list[Register] = []

        def fresh(register: Register, **changes: str) -> Register:
            return register._replace(copy=next(self._copies), **changes)  # type: ignore[arg-type]

        def add(instruction: Instruction, like: Instruction) -> None:
            turn.append(instruction)
            if like in self._late:
                self._late.add(instruction)

        def operand(register: Register, sbp: SBP, layout: Layout, reader: Instruction) -> Register:
            if (register, sbp) not in inside:
                if (register, B) not in inside:
                    inside[register, B], takes[register] = register, None
                if sbp is not B:
                    inside[register, sbp] = part = fresh(register, role="")
                    action = taking(*self._geometry(register), layout)
                    add(Instruction(action, (inside[register, B],), (part,), reader.origin._replace(node=None)), reader)
            return inside[register, sbp]

        for each, cut in self._needed(group, gives).items():
            action = in_turns(each.action, cut, mesh)
            taken, given = ([layout for _, layout in side] for side in ports(action))
            taken += [()] * (len(each.inputs) - len(taken))  # The keys of a random op.
            inputs = tuple(operand(*x, each) for x in zip(each.inputs, cut.takes, taken, strict=True))
            outputs = tuple(map(fresh, each.outputs))
            add(Instruction(action, inputs, outputs, each.origin), each)
            for register, part, sbp, layout in zip(each.outputs, outputs, cut.gives, given, strict=True):
                inside[register, sbp] = part
                if register in wanted and self._group_of.get(each) is group:
                    totals[register] = total = fresh(register, role="total")
                    tokens.append(token := Register(register.value, role="collected", copy=total.copy))
                    collect = collecting(*self._geometry(register), layout)
                    add(Instruction(collect, (part, total), (token,), each.origin._replace(node=None)), each)
        sliced = Sliced(region.count, Program(tuple(turn), tuple(tokens)), tuple(takes), tuple(totals.values()))
        is_late = group.members[0] in self._late
        loop = Instruction(sliced, tuple(takes), tuple(totals), Origin(region.name, forward=not is_late))
        if is_late:
            self._late.add(loop)
        return loop

    def _geometry(self, register: Register) -> tuple[TensorSpec, Shape]:
        graph = self._body.graph
        spec = graph.values[register.value]
        return spec, memory_order(spec.shape, graph.strides[register.value])
