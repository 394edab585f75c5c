"""The memory of rank 0, whose shards are the largest, from the very programs that it would run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardplan.ir.graph import Graph
from shardplan.ir.optimizer_costs import FUSED_ITEMSIZES, OPTIMIZERS
from shardplan.ir.plan import STATE, WEIGHTS, PlanSpec
from shardplan.kernels.bags import BAGS, BAGS_BACKWARD
from shardplan.kernels.cross_entropy.op import LOGITS_GRADIENT
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import shard_bytes
from shardplan.ops.registry import aten
from shardplan.planner.staged_memory import course_of
from shardplan.program.footprint import Span, curve_of, hidden_bytes, largest_in_turns, spans_of
from shardplan.program.instructions import (
    SUMMED,
    UPLOADED,
    Instruction,
    Program,
    Register,
    Sliced,
)
from shardplan.program.liveness import lifetimes
from shardplan.program.lowering import LoweredStep
from shardplan.program.phases import Phases, copied_for
from shardplan.program.pipeline import Pipeline
from shardplan.program.slicing import output_program
from shardplan.program.time_axis import with_meshes
from shardplan.program.timetable import Task

GAPS, PROCESS = "gaps between the allocator's blocks", "the process itself"
_POINTS = 120
_LOSS_COPIES = 2
"""A loss that the script computes is taken to need so many tensors like the output, as cross-entropy does."""
_HOST_BYTES_AN_OP = 16 << 10
"""What tracing, planning and lowering leave in resident memory; see benchmarks/predictions.py."""
_HOST_BYTES_A_KERNEL = 6 << 10
"""What each distinct action of a loop adds to that in each turn."""
_LLVM_BYTES = 80 << 20
"""What compiling a tuned CPU kernel adds to that. Products are compiled before the first step, and don't count."""
_CONVOLUTION_BYTES = 24 << 20
"""What oneDNN's code and its kernels add to that."""
_GAPS_ON_GPU = 0.16
"""What torch's caching allocator reserves beyond the tensors, as a share of those; see tests/test_fake_cuda.py."""
_GAPS_IN_SLICES = 0.27
"""The same for a step in slices, whose tensors have more sizes."""


class Memory(NamedTuple):
    peak: int
    at: str
    parts: dict[str, int]
    curve: dict[str, tuple[int, ...]]


def sizer(step: LoweredStep) -> Callable[[Register], int]:
    """A function from a register to its bytes, with what it keeps allocated beside its own."""
    kept = {each.outputs[-1]: hidden_bytes(each, step.mesh)[1] for each in step.instructions}

    def size(register: Register) -> int:
        if register.role not in ("", SUMMED, UPLOADED):
            return 0
        spec = step.graph.values[register.value]
        return shard_bytes(spec, register.layout, step.mesh) + kept.get(register._replace(copy=0), 0)

    return size


def _fixed_parts(step: LoweredStep, plan: PlanSpec, stage: int = 0) -> tuple[dict[str, int], list[int]]:
    """With the bytes of each gradient. A call may use only some of the parameters that the example did."""
    graph, homes = step.graph, step.staging.homes if step.staging else {}
    planned = {} if step.staging else plan.forecast.peak_parts
    parameters = {
        value: _bytes_of(step, value) for value in graph.parameters.values() if homes.get(value, stage) == stage
    }
    trained = [each for value, each in parameters.items() if value in graph.gradients]
    residuals = sum(parameters.get(value, 0) for name, value in graph.parameters.items() if name in plan.compressed)
    states = OPTIMIZERS[plan.optimizer].states * sum(trained) + residuals
    own = {STATE: states, WEIGHTS: sum(parameters.values())}
    return {name: max(each, planned.get(name, 0)) for name, each in own.items() if name not in plan.offloaded}, trained


def _bytes_of(step: LoweredStep, value: int) -> int:
    return shard_bytes(step.graph.values[value], step.inputs[value].layout, step.mesh)


def resting_bytes(step: LoweredStep, plan: PlanSpec) -> int:
    """What no slicing makes smaller: parameters, their gradients and the optimizer's state."""
    parts = (_fixed_parts(step, plan, stage) for stage in range(plan.stages))
    return max(sum(fixed.values()) + sum(trained) for fixed, trained in parts)


def resting_bytes_by_parameter(step: LoweredStep, plan: PlanSpec) -> dict[str, int]:
    graph, copies = step.graph, 1 + OPTIMIZERS[plan.optimizer].states
    return {
        name: _bytes_of(step, value) * (1 + copies * (value in graph.gradients))
        for name, value in graph.parameters.items()
    }


def _given_bytes(step: LoweredStep, phases: Phases, plan: PlanSpec, size: Callable[[Register], int]) -> int:
    graph = step.graph
    given = sum(size(step.inputs[value]) for value in (*graph.arguments, *graph.constants))
    given += sum(size(step.inputs[value]) for value in copied_for(graph, phases.backward, step.mesh))
    for position, kept in phases.deferred.items():  # Copies of a head's weights.
        if kept:
            given += sum(size(each) for each in output_program(step, plan, [position], kept).inputs if each not in kept)
    return given


def _optimizer_temporaries(graph: Graph, plan: PlanSpec, trained: Sequence[int]) -> int:
    """On CPU an optimizer takes one parameter at a time, and on a GPU all at once."""
    if STATE in plan.offloaded and all(graph.values[v].dtype.itemsize in FUSED_ITEMSIZES for v in graph.gradients):
        return 0
    count = OPTIMIZERS[plan.optimizer].temporaries
    return count * max(trained, default=0) if plan.machine.device == "cpu" else sum(trained) * bool(count)


def staged_memory(
    step: LoweredStep,
    phases: Phases,
    runs: Sequence[tuple[Pipeline, Sequence[Task]]],
    plan: PlanSpec,
    accumulates: bool,
) -> Memory:
    """That of the fullest stage. `runs` are the forward and the backward."""
    assert step.staging is not None
    graph, mesh, size, device, found = step.graph, step.mesh, sizer(step), plan.machine.device, []
    given, homes = _given_bytes(step, phases, plan, size), step.staging.homes
    handed = runs[0][0].outputs[: len(step.outputs) - len(phases.deferred) + len(phases.kept)]
    for stage in range(plan.stages):
        fixed, trained = _fixed_parts(step, plan, stage)
        forward = course_of(*runs[0], stage, mesh, device, {})
        outputs = {forward.left[register] for register in handed if register in forward.left}
        saved = {register: block for register, block in forward.left.items() if block not in outputs}
        backward = course_of(*runs[1], stage, mesh, device, saved)
        scored = [
            size(x) for x in step.tangents.values() if graph.values[x.value].ndim and homes.get(x.value, stage) == stage
        ]
        held, earlier = sum(each for _, each in outputs), sum(trained) * accumulates
        curves = {
            "forward": [earlier + each for each in forward.curve or [0]],
            "backward": [
                earlier + held + (1 + _LOSS_COPIES) * max(scored, default=0) + x for x in backward.curve or [0]
            ],
            "optimizer": [sum(trained) + held + _optimizer_temporaries(graph, plan, trained)],
        }
        phase = max(curves, key=lambda name: max(curves[name]))
        at = "the optimizer's step" if phase == "optimizer" else f"the {phase}"
        programs = [(x.program, x.mesh(mesh)) for each, _ in runs for x in each.pieces if x.stage == stage]
        gradients = min(sum(trained) + earlier, max(curves[phase]))
        found.append(_memory(step, plan, curves, f"{at} of stage {stage}", fixed, gradients, given, programs))
    return max(found, key=lambda memory: memory.peak)


def forecast_memory(
    step: LoweredStep, phases: Phases, forward: Program, backward: Program, plan: PlanSpec, accumulates: bool
) -> Memory:
    """For a step that holds on to the model's outputs until it ends. With `accumulates`, it starts with gradients."""
    graph, size, (fixed, trained) = step.graph, sizer(step), _fixed_parts(step, plan)
    handed = (register for at, register in enumerate(step.outputs) if at not in phases.deferred)
    outputs = {forward.owner(register) for register in (*handed, *phases.kept)} - phases.inputs
    earlier = sum(trained) * accumulates
    if accumulates:  # Each is added to the earlier one, and freed.
        backward = Program(backward.instructions, ())

    end, ends = len(backward.instructions), lifetimes(backward)
    until = dict.fromkeys(outputs, end) | dict.fromkeys(step.tangents.values(), end)
    for register in phases.saved:
        if (memory := forward.owner(register)) not in phases.inputs:
            until[memory] = max(until.get(memory, 0), ends.get(register, 0))
    device = plan.machine.device
    spans = [*spans_of(backward, step.mesh, device), *(Span(each, 0, last, size(each)) for each, last in until.items())]
    scored = (register for register in step.tangents.values() if graph.values[register.value].ndim)
    spans.append(Span(None, 0, 0, _LOSS_COPIES * max(map(size, scored), default=0)))
    curves = {
        "forward": curve_of(spans_of(forward, step.mesh, device), len(forward.instructions), earlier),
        "backward": curve_of(spans, end, earlier),
        "optimizer": [sum(trained) + sum(map(size, outputs)) + _optimizer_temporaries(graph, plan, trained)],
    }
    phase = max(curves, key=lambda name: max(curves[name]))
    most = max(curves[phase])
    time = curves[phase].index(most)
    gradients, at = sum(trained) if phase == "optimizer" else earlier, "the optimizer's step"
    if phase != "optimizer":
        at = _moment(phase, (forward if phase == "forward" else backward).instructions[: time + 1])
    if phase == "backward":
        results = set(map(backward.owner, backward.outputs))
        gradients += sum(held for each, first, _, held in spans if each in results and first <= time)
    programs = [(each, step.mesh) for each in (forward, backward)]
    return _memory(step, plan, curves, at, fixed, gradients, _given_bytes(step, phases, plan, size), programs)


def _memory(
    step: LoweredStep,
    plan: PlanSpec,
    curves: Mapping[str, list[int]],
    at: str,
    fixed: Mapping[str, int],
    gradients: int,
    given: int,
    programs: Sequence[tuple[Program, Mesh]],
) -> Memory:
    """With all that is not in the `curves`."""
    graph, most = step.graph, max(map(max, curves.values()))
    parts = {**fixed, "gradients": gradients, "activations and temporaries": most - gradients + given}
    if (reserved := plan.machine.reserved_memory) and plan.machine.device == "cpu":
        ops = {node.call.op for node in graph.nodes}
        tuned = bool(plan.compressed) or any(
            op.namespace == "shardplan" and op not in (BAGS, BAGS_BACKWARD, LOGITS_GRADIENT) for op in ops
        )
        turns = sum(on.size // step.mesh.size for each in programs for on in _kernel_meshes(*each, step.mesh))
        loops = ((each, on) for program, on in programs for each in program.actions if isinstance(each, Sliced))
        unreturned = 2 * max((largest_in_turns(*each) for each in loops), default=0)  # See `Turns`.
        reserved += _HOST_BYTES_A_KERNEL * turns + unreturned
        reserved += _HOST_BYTES_AN_OP * len(graph.nodes) + _LLVM_BYTES * tuned
        reserved += _CONVOLUTION_BYTES * (aten.convolution.default in ops)
    if plan.machine.device == "cuda":
        parts[GAPS] = int((_GAPS_IN_SLICES if plan.is_sliced else _GAPS_ON_GPU) * sum(parts.values()))
    # A small model also touches less of the libraries.
    parts[PROCESS] = min(reserved, sum(parts.values()) // 3)
    base = sum(parts.values()) - most
    return Memory(base + most, at, _largest_first(parts), {name: _thinned(x, base) for name, x in curves.items()})


def _kernel_meshes(program: Program, mesh: Mesh, ranks: Mesh) -> list[Mesh]:
    return [on for _, on in {(each.action, on) for each, on in with_meshes(program, mesh) if on is not ranks}]


def _moment(phase: str, instructions: Sequence[Instruction]) -> str:
    return f"the {phase} of " + next(
        (each.origin.module for each in reversed(instructions) if each.origin.module), "the model"
    )


def _largest_first(parts: Mapping[str, int]) -> dict[str, int]:
    return {name: size for name, size in sorted(parts.items(), key=lambda item: -item[1]) if size}


def _thinned(curve: list[int], base: int) -> tuple[int, ...]:
    step = -(-len(curve) // _POINTS)
    return tuple(base + max(curve[first : first + step]) for first in range(0, len(curve), step))
