"""A backward that leaves each rank its own terms of the gradients, for a script that accumulates.

g = mm(x, dy)
s = all-reduce(g)      →      g = mm(x, dy)
return s                      return g
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from shardplan.layout.routes import StepKind
from shardplan.program.instructions import Convert, Instruction, Program, Register


def without_last_sums(program: Program, positions: Collection[int]) -> tuple[Program, dict[int, Convert]]:
    """For those of the outputs at `positions` that end in an all-reduce, the step that is left to take."""
    made_by = {register: each for each in program.instructions for register in each.outputs}
    uses = Counter([*program.outputs, *(register for each in program.instructions for register in each.inputs)])
    left, names = dict[int, Convert](), dict[Register, Register]()
    for position in positions:
        register = program.outputs[position]
        if (maker := made_by.get(register)) and maker.origin.scales and uses[register] == 1:
            register = maker.inputs[0]
        maker = made_by.get(register)
        if maker and uses[register] == 1 and isinstance(action := maker.action, Convert):
            if action.step.kind is StepKind.ALL_REDUCE and action.spec.dtype.itemsize >= 4:
                left[position], names[register] = action, maker.inputs[0]
    instructions = tuple(
        Instruction(each.action, tuple(names.get(x, x) for x in each.inputs), each.outputs, each.origin)
        for each in program.instructions
        if each.outputs[0] not in names
    )
    return Program(instructions, tuple(names.get(x, x) for x in program.outputs)), left
