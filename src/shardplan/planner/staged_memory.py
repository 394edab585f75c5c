"""What one stage allocates in the course of a pipeline's timetable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import shard_bytes
from shardplan.program.footprint import Span, curve_of, spans_of, totals_of
from shardplan.program.instructions import Instruction, Program, Register, Sliced
from shardplan.program.liveness import lifetimes
from shardplan.program.pipeline import Piece, Pipeline
from shardplan.program.timetable import Task

_MARK: Any = None
"""The action of an instruction that only keeps its inputs alive."""


class Course(NamedTuple):
    curve: list[int]
    """The most bytes in each of the stage's tasks."""
    pieces: list[Piece]
    """That of each task."""
    left: dict[Register, tuple[Register, int]]
    """For each output that lies in memory of the stage's: that memory, and its bytes."""


def course_of(
    pipeline: Pipeline,
    tasks: Sequence[Task],
    stage: int,
    mesh: Mesh,
    device: str,
    given: Mapping[Register, tuple[Register, int]],
) -> Course:
    """`given` is what an earlier pipeline has `left`. It is freed after its last use."""
    own = [task for task in tasks if task.piece.stage == stage]
    sizes = {
        each.register: shard_bytes(each.action.spec, each.action.layout, piece.mesh(mesh) if each.each_turn else mesh)
        for piece in pipeline.pieces
        for each in piece.messages
        if each.action.target == stage
    }
    outer, places = _Line(mesh, device, sizes), []
    turns: dict[Sliced, _Line] = {}
    inner: dict[Piece, int] = {}
    for piece, turn, *_ in own:
        sent = [each.register for each in piece.messages]
        if piece.loop is None:
            places.append(outer.add(piece.program, sent))
            continue
        if turn == 0:
            per_turn = {register: size for register, size in sizes.items() if register in pipeline.of_turns}
            inner[piece] = turns.setdefault(piece.loop, _Line(piece.mesh(mesh), device, per_turn)).add(
                piece.program, sent
            )
            totals = totals_of(piece.loop, mesh)
            outer.arriving |= {register: totals[total][0] for total, register in piece.results.items()}
            outer.extra += [(piece, totals[total][1]) for total in piece.results]
        if turn in (0, piece.turns - 1):
            read = [register for register in piece.program.inputs if register not in pipeline.of_turns]
            outer.add(Program((), ()), [*read, *piece.results.values()])
        places.append(len(outer.ends) - 1)
    base, left = outer.levels(pipeline.outputs, given)
    levels = {loop: line.levels((), {})[0] for loop, line in turns.items()}
    curve, in_flight = [], dict[tuple[Sliced, int], int]()
    for (piece, turn, *_), place in zip(own, places, strict=True):
        peak = base[place][0]
        if piece.loop:
            most, after = levels[piece.loop][inner[piece]]
            in_flight.pop((piece.loop, turn), None)
            peak += most + sum(in_flight.values()) + sum(size for each, size in outer.extra if each.loop is piece.loop)
            in_flight |= {(piece.loop, turn): after} if after else {}
        curve.append(peak)
    return Course(curve, [task.piece for task in own], left)


class _Line:
    """Programs, one after another, as one. What is `arriving` counts from the first that reads it."""

    def __init__(self, mesh: Mesh, device: str, arriving: Mapping[Register, int]) -> None:
        self._mesh, self._device, self.arriving = mesh, device, dict(arriving)
        self._instructions: list[Instruction] = []
        self._firsts: dict[Register, int] = {}
        self.ends: list[int] = []
        self.extra: list[tuple[Piece, int]] = []
        """What a piece's totals take beyond their results."""

    def add(self, program: Program, read: Sequence[Register]) -> int:
        """Gives its number."""
        for register in (*program.inputs, *read):
            self._firsts.setdefault(register, len(self._instructions))
        self._instructions += [*program.instructions, Instruction(_MARK, tuple(read)), Instruction(_MARK, ())]
        self.ends.append(len(self._instructions))
        return len(self.ends) - 1

    def levels(
        self, outputs: Sequence[Register], given: Mapping[Register, tuple[Register, int]]
    ) -> tuple[list[tuple[int, int]], dict[Register, tuple[Register, int]]]:
        """For each program, the most bytes during it and those after it; and `Course.left`."""
        program = Program(tuple(self._instructions), tuple(outputs))
        spans, ends = spans_of(program, self._mesh, self._device), lifetimes(program)
        spans += [Span(x, self._firsts[x], ends[x], size) for x, size in self.arriving.items() if x in self._firsts]
        until: dict[tuple[Register, int], int] = {}
        for register, block in given.items():
            until[block] = max(until.get(block, 0), ends.get(register, 0))
        sizes = {span.register: span.size for span in spans}
        spans += [Span(memory, 0, last, size) for (memory, size), last in until.items()]
        curve = curve_of(spans, len(self._instructions))
        levels = [
            (max(curve[first:end]), curve[end - 1]) for first, end in zip([0, *self.ends], self.ends, strict=False)
        ]
        return levels, {x: (memory, sizes[memory]) for x in outputs if (memory := program.owner(x)) in sizes}
