"""The memory of rank 0, whose shards are the largest, from the very programs that it would run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from shardplan.core.graph import Graph
from shardplan.core.optimizers import OPTIMIZERS
from shardplan.core.plan import Plan
from shardplan.core.shards import local_shape
from shardplan.program.lowering import Instruction, Lowering, Register
from shardplan.program.phases import Phases
from shardplan.program.program import Program

_POINTS = 120
_HOST_BYTES_AN_OP = 16 << 10
"""What tracing, planning and lowering leave in resident memory; see benchmarks/predictions.py."""
_LLVM_BYTES = 80 << 20
"""What compiling a tuned CPU kernel adds to that. Products are compiled before the first step, and don't count."""


class Memory(NamedTuple):
    peak: int
    at: str
    parts: dict[str, int]
    curve: dict[str, tuple[int, ...]]


def sizer(graph: Graph, lowering: Lowering, plan: Plan) -> Callable[[Any], int]:
    """A function from a register to its bytes."""

    def size(register: Any) -> int:
        if not isinstance(register[0], int) or len(register) > 2:
            return 0
        spec = graph.values[register[0]]
        return math.prod(local_shape(spec.shape, register[1], plan.mesh)) * spec.dtype.itemsize + lowering.kept.get(
            register, 0
        )

    return size


def _spans(program: Program, size: Callable[[Any], int]) -> list[tuple[Register, int, int, int]]:
    """For each block of memory that the program allocates: its register, its first and last instruction, its bytes."""
    spans = []
    landing = {each.inputs[0]: each for each in program.instructions if each.inputs and each.lands}
    for time, each in enumerate(program.instructions):
        for register in () if each.view else each.outputs:
            held = sum(map(size, landing[register].outputs)) + each.scratch if register in landing else size(register)
            # What takes over another's memory is counted from when the other is not.
            spans.append((register, time + (each.lands or time in program.overwrites), program.freed[register], held))
        if each.scratch and not each.lingers:
            spans.append((None, time, time, each.scratch))
    return spans


def _curve(spans: list[tuple[Register, int, int, int]], length: int) -> list[int]:
    changes = [0] * (length + 2)
    for _, first, last, size in spans:
        changes[first] += size
        changes[max(first, last + 1)] -= size
    return list(accumulate(changes[:-1]))


def memory_of(graph: Graph, lowering: Lowering, phases: Phases, plan: Plan) -> Memory:
    """For a step that starts without gradients, and holds on to the model's outputs until it ends."""
    size, cost, owner = sizer(graph, lowering, plan), OPTIMIZERS[plan.optimizer], phases.owner
    parameters = {value: size(lowering.inputs[value]) for value in graph.parameters.values()}
    trained = [each for value, each in parameters.items() if value in graph.gradients]
    outputs = {owner.get(each, each) for each in lowering.outputs} - phases.inputs
    given = sum(size(lowering.inputs[value]) for value in (*graph.arguments, *graph.constants))
    residuals = sum(parameters[value] for name, value in graph.parameters.items() if name in plan.compressed)
    fixed = {"optimizer state": cost.states * sum(trained) + residuals, "parameters": sum(parameters.values())}

    backward, end = phases.backward, len(phases.backward.instructions)
    until = dict.fromkeys(outputs, end) | dict.fromkeys(lowering.tangents.values(), end)
    for register in phases.saved:
        if (memory := owner.get(register, register)) not in phases.inputs:
            until[memory] = max(until.get(memory, 0), backward.freed[register])
    spans = [*_spans(backward, size), *((each, 0, last, size(each)) for each, last in until.items())]
    # On CPU an optimizer takes one parameter at a time, and on a GPU all at once.
    temporaries = (
        cost.temporaries * max(trained, default=0)
        if plan.machine.device == "cpu"
        else sum(trained) * bool(cost.temporaries)
    )
    curves = {
        "forward": _curve(_spans(phases.forward, size), len(phases.forward.instructions)),
        "backward": _curve(spans, end),
        "optimizer": [sum(trained) + sum(map(size, outputs)) + temporaries],
    }
    phase = max(curves, key=lambda name: max(curves[name]))
    most = max(curves[phase])
    time = curves[phase].index(most)
    gradients, at = sum(trained) * (phase == "optimizer"), "the optimizer's step"
    if phase != "optimizer":
        at = _moment(phase, (phases.forward if phase == "forward" else backward).instructions[: time + 1])
    if phase == "backward":
        results = {backward.owner.get(each, each) for each in lowering.gradients.values()}
        gradients = sum(held for each, first, _, held in spans if each in results and first <= time)
    parts = {**fixed, "gradients": gradients, "activations and temporaries": most - gradients + given}
    if (reserved := plan.machine.reserved_memory) and plan.machine.device == "cpu":
        tuned = bool(plan.compressed) or any(node.call.op.namespace == "shardplan" for node in graph.nodes)
        reserved += _HOST_BYTES_AN_OP * len(graph.nodes) + _LLVM_BYTES * tuned
    # A small model also touches less of the libraries.
    parts["the process itself"] = min(reserved, sum(parts.values()) // 3)
    base = sum(parts.values()) - most
    return Memory(base + most, at, _largest_first(parts), {name: _thinned(x, base) for name, x in curves.items()})


def _moment(phase: str, instructions: list[Instruction]) -> str:
    return f"the {phase} of " + next((each.module for each in reversed(instructions) if each.module), "the model")


def _largest_first(parts: Mapping[str, int]) -> dict[str, int]:
    return {name: size for name, size in sorted(parts.items(), key=lambda item: -item[1]) if size}


def _thinned(curve: list[int], base: int) -> tuple[int, ...]:
    step = -(-len(curve) // _POINTS)
    return tuple(base + max(curve[first : first + step]) for first in range(0, len(curve), step))
