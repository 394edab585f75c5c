"""When collectives start, and which of them travel together.

A collective starts as soon as its input exists and is waited for only where its result is needed, so ops in between
run while it is under way. Small ones are held back until one of them is needed, and then go as one message.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from shardplan.core.routes import Kind
from shardplan.program.actions import Convert, Start, Wait
from shardplan.program.lowering import Instruction, Register

_SMALL_BYTES = 1 << 20
"""Up to here, copying a tensor into a shared message costs less than a collective of its own."""
_MESSAGE_BYTES = 1 << 22
_IN_FLIGHT = 2
"""Each collective under way holds its buffers, so older ones are waited for."""


def _bytes(collective: Instruction) -> int:
    assert collective.transfer and collective.dtype
    return collective.transfer.group_numel * collective.dtype.itemsize


class _Scheduler:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.result: list[Instruction] = []
        self._made = made = {register for instruction in instructions for register in instruction.outputs}
        self._followers: dict[Register, list[Instruction]] = defaultdict(list)
        self._held: dict[tuple[Any, ...], list[Instruction]] = defaultdict(list)
        self._flying: deque[Instruction] = deque()
        self._awaited: dict[Register, Instruction] = {}
        """For each result that is still to come, its collective."""
        self._started: set[Register] = set()
        self._weights: deque[Instruction] = deque()
        """Large collectives on inputs. Started all at once, their results would fill the memory."""

        for collective in (each for each in instructions if each.transfer):
            self._awaited[collective.outputs[0]] = collective
            if collective.inputs[0] in made:
                self._followers[collective.inputs[0]].append(collective)
            elif _bytes(collective) > _SMALL_BYTES:
                self._weights.append(collective)
            else:
                self._held[self._kind(collective)].append(collective)
        for instruction in (each for each in instructions if not each.transfer):
            for register in instruction.inputs:
                self._need(register)
            self._emit(instruction)
        while self._awaited:
            self._need(next(iter(self._awaited)))

    @staticmethod
    def _kind(collective: Instruction) -> tuple[Any, ...]:
        assert collective.transfer
        return collective.transfer.step.axis, collective.dtype, collective.transfer.kind is Kind.ALL_REDUCE

    def _emit(self, instruction: Instruction) -> None:
        self.result.append(instruction)
        for collective in [each for register in instruction.outputs for each in self._followers.pop(register, ())]:
            if _bytes(collective) > _SMALL_BYTES:
                self._launch([collective])
            else:
                held = self._held[self._kind(collective)]
                held.append(collective)
                if sum(map(_bytes, held)) >= _MESSAGE_BYTES:
                    self._launch(self._held.pop(self._kind(collective)))

    def _launch(self, batch: list[Instruction]) -> None:
        outputs = tuple(each.outputs[0] for each in batch)
        start = Start(tuple(each.action for each in batch if isinstance(each.action, Convert)))
        handle, inputs = ("under way", outputs), tuple(each.inputs[0] for each in batch)
        scratch = batch[0].scratch if len(batch) == 1 else 2 * sum(map(_bytes, batch))
        self.result.append(Instruction(start, inputs, (handle,), overwrite=True, lingers=True, scratch=scratch))
        self._flying.append(Instruction(Wait(), (handle,), outputs, lands=True))
        self._started.update(outputs)
        while len(self._flying) > _IN_FLIGHT:
            self._land(self._flying[0])

    def _land(self, finish: Instruction) -> None:
        self._flying.remove(finish)
        for register in finish.outputs:
            del self._awaited[register]
        self._emit(finish)

    def _need(self, register: Register) -> None:
        if register in self._awaited:
            self._need(self._awaited[register].inputs[0])
        if register in self._awaited and register not in self._started:
            collective = self._awaited[register]
            if collective in self._weights:
                self._weights.remove(collective)
                self._launch([collective])
            else:
                self._launch(self._held.pop(self._kind(collective)))
        if register in self._awaited:
            weight = (
                _bytes(self._awaited[register]) > _SMALL_BYTES and self._awaited[register].inputs[0] not in self._made
            )
            self._land(next(each for each in self._flying if register in each.outputs))
            if weight and self._weights:
                self._launch([self._weights.popleft()])


def schedule(instructions: Sequence[Instruction]) -> list[Instruction]:
    """The same instructions, with a start and a finish for each group of collectives. All ranks get the same order."""
    return _Scheduler(instructions).result
