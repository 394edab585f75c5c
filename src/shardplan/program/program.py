"""A list of instructions, ready to run: each tensor is dropped after its last use, or overwritten by it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from shardplan.program.actions import Action, Overwrite
from shardplan.program.fusion import fused
from shardplan.program.lowering import Instruction, Register
from shardplan.program.schedule import schedule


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
        """What it is given, in the first slots."""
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
        self.steps: list[tuple[int, list[int], int | None, list[int], list[int]]] = []
        """The action's number, and the slots that it reads, of its only result, of all, and that it frees."""
        numbers: dict[Action, int] = {}
        for time, instruction in enumerate(instructions):
            action = instruction.action
            if instruction.overwrite:
                memories = Counter(owner.get(register, register) for register in instruction.inputs)
                memory = owner.get(instruction.inputs[0], instruction.inputs[0])
                if memory in made and memories[memory] == 1 and busy_until[memory] == time:
                    self.overwrites.update([time] * (not instruction.lingers))
                    action = Overwrite(action, through_view=memory != instruction.inputs[0])
            for register in instruction.inputs if instruction.lingers else ():
                memory = owner.get(register, register)
                busy_until[memory] = max(busy_until[memory], last_use[instruction.outputs[0]])
            dead = [slots[r] for r in dict.fromkeys((*instruction.inputs, *instruction.outputs)) if last_use[r] == time]
            results = [slots[register] for register in instruction.outputs]
            number, only = numbers.setdefault(action, len(numbers)), results[0] if len(results) == 1 else None
            self.steps.append((number, [slots[r] for r in instruction.inputs], only, results, dead))
        self.actions = list(numbers)
        """The distinct ones. They alone know the sizes, so other actions make this a program for other sizes."""
        self.output_slots = [slots[register] for register in outputs]
        self.slot_count = len(slots)
