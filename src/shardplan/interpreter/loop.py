"""Running a program: its registers become slots of a list, and its actions the numbers of kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from shardplan._torch.autograd import plain_ops
from shardplan.host.memory import RETURNED_EVERY, ceiling, return_freed_memory
from shardplan.program.instructions import Free, Program

Kernel = Callable[..., Any]
"""From an instruction's inputs to its one output, or to a sequence of them."""


class _Line(NamedTuple):
    """An instruction, with the `Free` that follows it."""

    kernel: int
    inputs: Callable[[list[Any]], Sequence[Any]]
    output: int | None
    """Set if there is exactly one."""
    outputs: list[int]
    freed: list[int]
    finished: list[int]
    """The program's outputs that it is the last to use."""


class Loop:
    """It serves any kernels for the program's `actions`, and so any sizes."""

    def __init__(self, program: Program, returns_memory: bool = False) -> None:
        """With `returns_memory`, what is freed leaves resident memory soon after."""
        made = (register for each in program.instructions for register in each.outputs)
        slots = {register: slot for slot, register in enumerate([*program.inputs, *made])}
        numbers = {action: number for number, action in enumerate(program.actions)}
        self._lines: list[_Line] = []
        last: dict[int, _Line] = {}
        for each in program.instructions:
            inputs, outputs = [slots[r] for r in each.inputs], [slots[r] for r in each.outputs]
            if isinstance(each.action, Free):
                self._lines[-1].freed.extend(inputs)
            else:
                only = outputs[0] if len(outputs) == 1 else None
                self._lines.append(_Line(numbers[each.action], _picker(inputs), only, outputs, [], []))
                last.update(dict.fromkeys((*inputs, *outputs), self._lines[-1]))
        self._outputs = [slots[register] for register in program.outputs]
        for slot, count in Counter(self._outputs).items():
            if count == 1 and slot in last:
                last[slot].finished.append(slot)
        self._slot_count, self._returns_memory = len(slots), returns_memory

    def run(self, kernels: Sequence[Kernel], inputs: list[Any], sinks: Mapping[int, Kernel] | None = None) -> list[Any]:
        """Takes `inputs` over, so that a tensor that the caller has let go of is freed after its last use.

        An output whose position is in `sinks` may be given to that function as soon as it is done. It is then None.
        """
        sinks = sinks and {self._outputs[position]: sink for position, sink in sinks.items()}
        held, returns_memory, unreturned = inputs, self._returns_memory, RETURNED_EVERY
        held += [None] * (self._slot_count - len(inputs))
        with plain_ops():
            for number, arguments, only, results, freed, finished in self._lines:
                if returns_memory and unreturned >= RETURNED_EVERY and ceiling.is_passed():
                    return_freed_memory()
                    unreturned = 0
                if only is not None:
                    held[only] = kernels[number](*arguments(held))
                else:
                    _store(held, results, kernels[number](*arguments(held)))
                if returns_memory:
                    ceiling.note_allocation(sum(_bytes(held[slot]) for slot in results))
                if finished and sinks and (sunk := [slot for slot in finished if slot in sinks]):
                    for slot in sunk:
                        sinks[slot](held[slot])
                    freed = [*freed, *sunk]
                for slot in freed:
                    if returns_memory:
                        unreturned += _bytes(held[slot])
                    held[slot] = None
        if returns_memory and ceiling.is_passed():
            return_freed_memory()
        return [held[slot] for slot in self._outputs]


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _store(held: list[Any], slots: Sequence[int], results: Sequence[Any]) -> None:
    for slot, result in zip(slots, results, strict=True):
        held[slot] = result


def _bytes(item: Any) -> int:
    """A finished collective has held buffers of unknown size."""
    return item.nbytes if isinstance(item, Tensor) else RETURNED_EVERY
