"""Weights that lie in the host's memory cross the link once for each use, as a matmul would read them many times.

y = mm(x, w)    →    v = upload(w)
                     y = mm(x, v)
"""

from __future__ import annotations

import dataclasses

from shardplan.program.instructions import UPLOADED, Instruction, Register, Upload
from shardplan.program.lowering import LoweredStep


def with_uploads(step: LoweredStep) -> LoweredStep:
    waiting = {step.inputs[value] for value in step.graph.parameters.values()}
    names: dict[Register, Register] = {}
    instructions = []
    for each in step.instructions:
        for register in each.inputs:
            if register in waiting and register not in names:
                names[register] = register._replace(role=UPLOADED)
                action = Upload(step.graph.values[register.value], register.layout)
                origin = each.origin._replace(node=None, forward=True)
                instructions.append(Instruction(action, (register,), (names[register],), origin))
        instructions.append(dataclasses.replace(each, inputs=tuple(names.get(x, x) for x in each.inputs)))
    return dataclasses.replace(step, instructions=tuple(instructions))
