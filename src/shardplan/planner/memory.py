"""The memory of rank 0, whose shards are the largest, from the very programs that it would run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from shardplan.ir.optimizer_costs import OPTIMIZERS
from shardplan.ir.plan import PlanSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.shards import local_shape
from shardplan.ops.registry import bind
from shardplan.program.instructions import SUMMED, Compute, InPlace, Instruction, Program, Register, Start, Wait
from shardplan.program.liveness import lifetimes
from shardplan.program.lowering import LoweredStep
from shardplan.program.phases import Phases
from shardplan.program.schedule import staging_bytes

_POINTS = 120
_HOST_BYTES_AN_OP = 16 << 10
"""What tracing, planning and lowering leave in resident memory; see benchmarks/predictions.py."""
_LLVM_BYTES = 80 << 20
"""What compiling a tuned CPU kernel adds to that. Products are compiled before the first step, and don't count."""
_GAPS_ON_GPU = 0.16
"""What torch's caching allocator reserves beyond the tensors, as a share of those; see tests/test_fake_cuda.py."""


class Memory(NamedTuple):
    peak: int
    at: str
    parts: dict[str, int]
    curve: dict[str, tuple[int, ...]]


class _Span(NamedTuple):
    """A block of memory, from its first instruction to its last."""

    register: Register | None
    first: int
    last: int
    size: int


def sizer(step: LoweredStep) -> Callable[[Register], int]:
    """A function from a register to its bytes, with what it keeps allocated beside its own."""
    kept = {each.outputs[-1]: _hidden_bytes(each, step.mesh)[1] for each in step.instructions}

    def size(register: Register) -> int:
        if register.role not in ("", SUMMED):
            return 0
        spec = step.graph.values[register.value]
        entries = math.prod(local_shape(spec.shape, register.layout, step.mesh))
        return entries * spec.dtype.itemsize + kept.get(register, 0)

    return size


def _hidden_bytes(instruction: Instruction, mesh: Mesh) -> tuple[int, int]:
    action = instruction.effect
    return bind(action.call).hidden_bytes(action.signature, mesh) if isinstance(action, Compute) else (0, 0)


def _spans(program: Program, size: Callable[[Register], int], plan: PlanSpec) -> list[_Span]:
    """Of all that the program allocates."""
    mesh = plan.mesh
    spans, ends = [], lifetimes(program)
    results = {each.inputs[0]: each.outputs for each in program.instructions if isinstance(each.action, Wait)}
    for time, each in enumerate(program.instructions):
        if isinstance(each.effect, Start):  # It allocates the results that its wait hands over.
            (handle,) = each.outputs
            held = sum(map(size, results[handle])) + staging_bytes(each.effect, mesh, plan.machine.device)
            spans.append(_Span(handle, time, ends[handle], held))
        elif not each.is_view:
            # What takes over another's memory is counted from when the other is not.
            first = time + 1 if isinstance(each.action, Wait | InPlace) else time
            spans += [_Span(register, first, ends[register], size(register)) for register in each.outputs]
        if scratch := _hidden_bytes(each, mesh)[0]:
            spans.append(_Span(None, time, time, scratch))
    return spans


def _curve(spans: Sequence[_Span], length: int) -> list[int]:
    changes = [0] * (length + 2)
    for _, first, last, size in spans:
        changes[first] += size
        changes[max(first, last + 1)] -= size
    return list(accumulate(changes[:-1]))


def forecast_memory(step: LoweredStep, phases: Phases, forward: Program, backward: Program, plan: PlanSpec) -> Memory:
    """For a step that starts without gradients, and holds on to the model's outputs until it ends."""
    graph, size, cost = step.graph, sizer(step), OPTIMIZERS[plan.optimizer]
    parameters = {value: size(step.inputs[value]) for value in graph.parameters.values()}
    trained = [each for value, each in parameters.items() if value in graph.gradients]
    outputs = set(map(forward.owner, step.outputs)) - phases.inputs
    given = sum(size(step.inputs[value]) for value in (*graph.arguments, *graph.constants))
    residuals = sum(parameters[value] for name, value in graph.parameters.items() if name in plan.compressed)
    fixed = {"optimizer state": cost.states * sum(trained) + residuals, "parameters": sum(parameters.values())}

    end, ends = len(backward.instructions), lifetimes(backward)
    until = dict.fromkeys(outputs, end) | dict.fromkeys(step.tangents.values(), end)
    for register in phases.saved:
        if (memory := forward.owner(register)) not in phases.inputs:
            until[memory] = max(until.get(memory, 0), ends[register])
    spans = [*_spans(backward, size, plan), *(_Span(each, 0, last, size(each)) for each, last in until.items())]
    # On CPU an optimizer takes one parameter at a time, and on a GPU all at once.
    temporaries = (
        cost.temporaries * max(trained, default=0)
        if plan.machine.device == "cpu"
        else sum(trained) * bool(cost.temporaries)
    )
    curves = {
        "forward": _curve(_spans(forward, size, plan), len(forward.instructions)),
        "backward": _curve(spans, end),
        "optimizer": [sum(trained) + sum(map(size, outputs)) + temporaries],
    }
    phase = max(curves, key=lambda name: max(curves[name]))
    most = max(curves[phase])
    time = curves[phase].index(most)
    gradients, at = sum(trained) * (phase == "optimizer"), "the optimizer's step"
    if phase != "optimizer":
        at = _moment(phase, (forward if phase == "forward" else backward).instructions[: time + 1])
    if phase == "backward":
        results = set(map(backward.owner, backward.outputs))
        gradients = sum(held for each, first, _, held in spans if each in results and first <= time)
    parts = {**fixed, "gradients": gradients, "activations and temporaries": most - gradients + given}
    if (reserved := plan.machine.reserved_memory) and plan.machine.device == "cpu":
        tuned = bool(plan.compressed) or any(node.call.op.namespace == "shardplan" for node in graph.nodes)
        reserved += _HOST_BYTES_AN_OP * len(graph.nodes) + _LLVM_BYTES * tuned
    if plan.machine.device == "cuda":
        parts["gaps between the allocator's blocks"] = int(_GAPS_ON_GPU * sum(parts.values()))
    # A small model also touches less of the libraries.
    parts["the process itself"] = min(reserved, sum(parts.values()) // 3)
    base = sum(parts.values()) - most
    return Memory(base + most, at, _largest_first(parts), {name: _thinned(x, base) for name, x in curves.items()})


def _moment(phase: str, instructions: Sequence[Instruction]) -> str:
    return f"the {phase} of " + next(
        (each.origin.module for each in reversed(instructions) if each.origin.module), "the model"
    )


def _largest_first(parts: Mapping[str, int]) -> dict[str, int]:
    return {name: size for name, size in sorted(parts.items(), key=lambda item: -item[1]) if size}


def _thinned(curve: list[int], base: int) -> tuple[int, ...]:
    step = -(-len(curve) // _POINTS)
    return tuple(base + max(curve[first : first + step]) for first in range(0, len(curve), step))
