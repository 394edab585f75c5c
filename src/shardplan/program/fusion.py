"""`compile=True`: each run of memory-bound ops between matmuls and collectives becomes one of Inductor's functions.

Runs are small, and those of repeated blocks are equal, so the time to compile does not grow with the layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from shardplan.program.actions import Fused
from shardplan.program.lowering import Instruction, Register, needed_for


def fused(instructions: Sequence[Instruction], outputs: Collection[Register]) -> list[Instruction]:
    """Instructions that give the same `outputs`. Views stay outside a run too, so that aliases are still known."""
    last_use = {register: time for time, each in enumerate(instructions) for register in each.inputs}
    last_use.update(dict.fromkeys(outputs, len(instructions)))
    result: list[Instruction] = []
    end = 0
    for run in _runs(instructions):
        end += len(run)
        ops = [each for each in run if not each.view]
        if run[0].fusion is None or len(ops) < 2:
            result += run
            continue
        wanted = [register for each in run for register in each.outputs if last_use.get(register, -1) >= end]
        computed = {register for each in ops for register in each.outputs}
        views = needed_for(run, wanted, computed)
        gives = [r for r in dict.fromkeys([*wanted, *(r for each in views for r in each.inputs)]) if r in computed]
        body = needed_for(run, gives, ())
        made = {register for each in body for register in each.outputs}
        takes = list(dict.fromkeys(register for each in body for register in each.inputs if register not in made))
        result += [Instruction(_function(body, takes, gives), tuple(takes), tuple(gives)), *views]
    return result


def _runs(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    for _, run in itertools.groupby(instructions, lambda each: each.fusion):
        yield list(run)


def _function(body: Sequence[Instruction], takes: Sequence[Register], gives: Sequence[Register]) -> Fused:
    """With its registers numbered from 0, so that the functions of repeated blocks are equal."""
    made = (register for each in body for register in each.outputs)
    number = {register: index for index, register in enumerate([*takes, *made])}.__getitem__
    steps = tuple((each.action, tuple(map(number, each.inputs)), len(each.outputs)) for each in body)
    return Fused(steps, tuple(map(number, gives)))
