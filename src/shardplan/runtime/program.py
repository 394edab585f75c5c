"""A list of instructions, ready to run: each tensor is dropped after its last use, or overwritten by it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from shardplan._torch.autograd import plain_ops
from shardplan.core.strides import is_dense
from shardplan.runtime.fusion import fused
from shardplan.runtime.lowering import Instruction, Register
from shardplan.runtime.schedule import schedule


def owners(instructions: Iterable[Instruction]) -> dict[Register, Register]:
    """For each view, the register whose memory it may share."""
    found: dict[Register, Register] = {}
    for instruction in instructions:
        if instruction.view:
            found.update(dict.fromkeys(instruction.outputs, found.get(instruction.inputs[0], instruction.inputs[0])))
    return found


class Program:
    def __init__(
        self, instructions: Sequence[Instruction], outputs: Sequence[Register], compiled: bool = False
    ) -> None:
        self.unscheduled, instructions = instructions, schedule(instructions)
        self.instructions = instructions = fused(instructions, outputs) if compiled else instructions
        made = {register for instruction in instructions for register in instruction.outputs}
        used = dict.fromkeys([*(register for instruction in instructions for register in instruction.inputs), *outputs])
        self.inputs = [register for register in used if register not in made]
        """What `run` takes."""
        slots = {register: slot for slot, register in enumerate([*self.inputs, *made])}
        self.owner = owner = owners(instructions)

        end = len(instructions)
        last_use = {
            register: time
            for time, instruction in enumerate(instructions)
            for register in (*instruction.outputs, *instruction.inputs)
        }
        last_use.update(dict.fromkeys(outputs, end))
        busy_until: dict[Register, int] = {}
        for register, time in last_use.items():
            memory = owner.get(register, register)
            busy_until[memory] = max(busy_until.get(memory, 0), time)

        self.freed = busy_until
        """For each register that is no view, the last instruction that needs its memory."""
        self.overwrites: set[int] = set()
        self._steps = []
        for time, instruction in enumerate(instructions):
            run = instruction.run
            if instruction.overwrite:
                memories = Counter(owner.get(register, register) for register in instruction.inputs)
                memory = owner.get(instruction.inputs[0], instruction.inputs[0])
                if memory in made and memories[memory] == 1 and busy_until[memory] == time:
                    self.overwrites.update([time] * (not instruction.lingers))
                    run = (
                        instruction.overwrite
                        if memory == instruction.inputs[0]
                        else _if_dense(instruction.overwrite, run)
                    )
            for register in instruction.inputs if instruction.lingers else ():
                memory = owner.get(register, register)
                busy_until[memory] = max(busy_until[memory], last_use[instruction.outputs[0]])
            dead = [slots[r] for r in dict.fromkeys((*instruction.inputs, *instruction.outputs)) if last_use[r] == time]
            results = [slots[register] for register in instruction.outputs]
            self._steps.append(
                (run, [slots[r] for r in instruction.inputs], results[0] if len(results) == 1 else None, results, dead)
            )
        self._outputs = [slots[register] for register in outputs]
        self._spare_slots = [None] * len(made)

    def run(self, inputs: list[Any]) -> list[Any]:
        """Takes `inputs` over, so that a tensor that the caller has let go of is freed after its last use."""
        held = inputs
        held += self._spare_slots
        with plain_ops():
            for run, arguments, only, results, dead in self._steps:
                if only is not None:
                    held[only] = run(*[held[slot] for slot in arguments])
                else:
                    _store(held, results, run(*[held[slot] for slot in arguments]))
                for slot in dead:
                    held[slot] = None
        return [held[slot] for slot in self._outputs]


def _store(held: list[Any], slots: Sequence[int], results: Sequence[Any]) -> None:
    for slot, result in zip(slots, results, strict=True):
        held[slot] = result


def _if_dense(overwrite: Any, run: Any) -> Any:
    """A view may be broadcast, and writing over a small part of a large tensor would keep all of it alive."""

    def choose(x: Any, *rest: Any) -> Any:
        whole = x.nbytes == x.untyped_storage().nbytes() and (x.is_contiguous() or is_dense(x.shape, x.stride()))
        return (overwrite if whole else run)(x, *rest)

    return choose
