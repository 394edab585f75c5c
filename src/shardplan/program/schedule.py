"""When collectives start, and which of them travel together.

    b = all-reduce(a)          h = start all-reduce(a)
    d = mm(c, w)          →    d = mm(c, w)
    e = add(b, d)              b = wait(h)
                               e = add(b, d)

A collective starts as soon as its input exists and is waited for only where its result is needed, so ops in between
run while it is under way. Small ones are held back until one of them is needed, and then go as one message.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shardplan.comm.transfers import Transfer
from shardplan.layout.mesh import Mesh
from shardplan.layout.routes import StepKind
from shardplan.program.instructions import Convert, Instruction, Program, Register, Start, Wait

_SMALL_BYTES = 1 << 20
"""Up to here, copying a tensor into a shared message costs less than a collective of its own."""
_MESSAGE_BYTES = 1 << 22
_IN_FLIGHT = 2
"""Each collective under way holds its buffers, so older ones are waited for."""


def schedule(program: Program, mesh: Mesh) -> Program:
    """The same program, with a `Start` and a `Wait` for each group of collectives."""
    return Program(_Scheduler(mesh).run(program.instructions), program.outputs)


def staging_bytes(start: Start, mesh: Mesh) -> int:
    """What a collective holds beside its inputs and its results, while it is under way."""
    if len(start.converts) > 1:
        return 2 * sum(_group_bytes(each, mesh) for each in start.converts)
    step = start.converts[0].step
    # Parts that are not contiguous are packed, and terms of a sum arrive beside the result.
    packed = step.kind is not StepKind.ALL_REDUCE and not _transfer(start.converts[0], mesh).is_even_and_outermost()
    has_terms = step.kind is StepKind.REDUCE_SCATTER and mesh.shape[step.axis] > 2
    return int(step.sent) if packed or has_terms else 0


@lru_cache(maxsize=1 << 12)
def _transfer(convert: Convert, mesh: Mesh) -> Transfer:
    """Rank 0's."""
    return Transfer(convert.step, convert.spec.shape, mesh, mesh.coordinate(0), convert.order)


def _group_bytes(convert: Convert, mesh: Mesh) -> int:
    return _transfer(convert, mesh).group_numel * convert.spec.dtype.itemsize


class _Collective(NamedTuple):
    convert: Convert
    source: Register
    target: Register
    size: int

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for those that can share a message."""
        step = self.convert.step
        return step.axis, self.convert.spec.dtype, step.kind is StepKind.ALL_REDUCE


class _Scheduler:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._result: list[Instruction] = []
        self._made: set[Register] = set()
        self._followers: dict[Register, list[_Collective]] = defaultdict(list)
        self._held: dict[tuple[Any, ...], list[_Collective]] = defaultdict(list)
        self._waits: deque[Instruction] = deque()
        """Of the collectives that are under way."""
        self._awaited: dict[Register, _Collective] = {}
        """For each result that is still to come, its collective."""
        self._started: set[Register] = set()
        self._weights: dict[Register, _Collective] = {}
        """Large collectives on inputs, by their results. Started all at once, those would fill the memory."""

    def run(self, instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
        self._made = {register for each in instructions for register in each.outputs}
        local = []
        for each in instructions:
            if isinstance(each.action, Convert) and each.action.step.kind.communicates:
                size = _group_bytes(each.action, self._mesh)
                self._expect(_Collective(each.action, each.inputs[0], each.outputs[0], size))
            else:
                local.append(each)
        for each in local:
            for register in each.inputs:
                self._need(register)
            self._emit(each)
        while self._awaited:
            self._need(next(iter(self._awaited)))
        return tuple(self._result)

    def _expect(self, collective: _Collective) -> None:
        self._awaited[collective.target] = collective
        if collective.source in self._made:
            self._followers[collective.source].append(collective)
        elif collective.size > _SMALL_BYTES:
            self._weights[collective.target] = collective
        else:
            self._held[collective.kind].append(collective)

    def _emit(self, instruction: Instruction) -> None:
        self._result.append(instruction)
        for collective in [each for register in instruction.outputs for each in self._followers.pop(register, ())]:
            if collective.size > _SMALL_BYTES:
                self._start([collective])
            else:
                held = self._held[collective.kind]
                held.append(collective)
                if sum(each.size for each in held) >= _MESSAGE_BYTES:
                    self._start(self._held.pop(collective.kind))

    def _start(self, batch: Sequence[_Collective]) -> None:
        converts, sources, targets, _ = zip(*batch, strict=True)
        handle = targets[0]._replace(role="pending")
        self._result.append(Instruction(Start(converts), sources, (handle,)))
        self._waits.append(Instruction(Wait(), (handle,), targets))
        self._started.update(targets)
        while len(self._waits) > _IN_FLIGHT:
            self._wait(self._waits[0])

    def _wait(self, wait: Instruction) -> None:
        self._waits.remove(wait)
        for register in wait.outputs:
            del self._awaited[register]
        self._emit(wait)

    def _need(self, register: Register) -> None:
        collective = self._awaited.get(register)
        if collective is None:
            return
        self._need(collective.source)
        if register not in self._started:
            self._start([self._weights.pop(register)] if register in self._weights else self._held.pop(collective.kind))
        if register in self._awaited:
            self._wait(next(each for each in self._waits if register in each.outputs))
            is_weight = collective.size > _SMALL_BYTES and collective.source not in self._made
            if is_weight and self._weights:
                self._start([self._weights.pop(next(iter(self._weights)))])
