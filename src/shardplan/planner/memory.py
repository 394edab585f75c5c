"""The memory of rank 0, whose shards are the largest, from the very programs that it would run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from shardplan.comm.transfer import HALF
from shardplan.ir.optimizer_costs import FUSED_ITEMSIZES, OPTIMIZERS
from shardplan.ir.plan import STATE, WEIGHTS, PlanSpec
from shardplan.kernels.bags import BAGS, BAGS_BACKWARD
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import P
from shardplan.layout.shards import local_shape
from shardplan.ops.registry import bind
from shardplan.program.instructions import (
    SUMMED,
    UPLOADED,
    Collect,
    Compute,
    Convert,
    InPlace,
    Instruction,
    Program,
    Register,
    Sliced,
    Start,
    Upload,
    Wait,
)
from shardplan.program.liveness import lifetimes
from shardplan.program.lowering import LoweredStep
from shardplan.program.phases import Phases
from shardplan.program.schedule import staging_bytes
from shardplan.program.slicing import output_program
from shardplan.program.time_axis import ports, shard_bytes, with_meshes

_POINTS = 120
_LOSS_COPIES = 2
"""A loss that the script computes is taken to need so many tensors like the output, as cross-entropy does."""
_HOST_BYTES_AN_OP = 16 << 10
"""What tracing, planning and lowering leave in resident memory; see benchmarks/predictions.py."""
_HOST_BYTES_A_KERNEL = 6 << 10
"""What each distinct action of a loop adds to that in each turn."""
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
        if register.role not in ("", SUMMED, UPLOADED):
            return 0
        spec = step.graph.values[register.value]
        entries = math.prod(local_shape(spec.shape, register.layout, step.mesh))
        return entries * spec.dtype.itemsize + kept.get(register._replace(copy=0), 0)

    return size


def _hidden_bytes(instruction: Instruction, mesh: Mesh) -> tuple[int, int]:
    action = instruction.effect
    return bind(action.call).hidden_bytes(action.signature, mesh) if isinstance(action, Compute) else (0, 0)


def _made_bytes(program: Program, mesh: Mesh) -> dict[Register, int]:
    """Of each register that it makes. They follow from the actions, which alone know a slice's size."""
    sizes: dict[Register, int] = {}
    started: dict[Register, list[int]] = {}
    for each in program.instructions:
        action = each.effect
        if isinstance(action, Start):
            started[each.outputs[0]] = [_result_bytes(convert, mesh)[0] for convert in action.converts]
            sizes[each.outputs[0]] = sum(started[each.outputs[0]])
        elif isinstance(action, Wait):
            sizes.update(zip(each.outputs, started[each.inputs[0]], strict=True))
        elif isinstance(action, Compute | Convert | Upload):
            sizes.update(zip(each.outputs, _result_bytes(action, mesh), strict=False))
        elif isinstance(action, Sliced):
            totals = _totals(action, mesh)
            sizes.update(zip(each.outputs, (totals[total][0] for total in action.totals), strict=True))
    return sizes


@lru_cache(maxsize=1 << 14)
def _result_bytes(action: Compute | Convert | Upload, mesh: Mesh) -> tuple[int, ...]:
    sizes = [shard_bytes(*each, mesh) for each in ports(action)[1]]
    if isinstance(action, Compute) and sizes:
        sizes[-1] += bind(action.call).hidden_bytes(action.signature, mesh)[1]
    return tuple(sizes)


def _totals(loop: Sliced, mesh: Mesh) -> dict[Register, tuple[int, int]]:
    """The bytes of each result, and those that it takes beyond them while its terms are added in float32."""
    found = {}
    for each in loop.body.instructions:
        if isinstance(each.action, Collect):
            convert = each.action.convert
            (size,) = _result_bytes(convert, mesh.with_axis(loop.count))
            found[each.inputs[1]] = size, size * (convert.step.source[-1] is P and convert.spec.dtype in HALF)
    return found


def _spans(program: Program, mesh: Mesh, device: str) -> list[_Span]:
    """Of all that the program allocates."""
    spans, ends, sizes = [], lifetimes(program), _made_bytes(program, mesh)
    for time, each in enumerate(program.instructions):
        if isinstance(each.effect, Start):  # It allocates the results that its wait hands over.
            (handle,) = each.outputs
            spans.append(_Span(handle, time, ends[handle], sizes[handle] + staging_bytes(each.effect, mesh, device)))
        elif not each.is_view:
            # What takes over another's memory is counted from when the other is not.
            first = time + 1 if isinstance(each.action, Wait | InPlace) else time
            spans += [_Span(register, first, ends[register], sizes.get(register, 0)) for register in each.outputs]
        if isinstance(loop := each.action, Sliced):
            turn = _curve(_spans(loop.body, mesh.with_axis(loop.count), device), len(loop.body.instructions))
            spans.append(_Span(None, time, time, max(turn) + sum(more for _, more in _totals(loop, mesh).values())))
        elif scratch := _hidden_bytes(each, mesh)[0]:
            spans.append(_Span(None, time, time, scratch))
    return spans


def _curve(spans: Sequence[_Span], length: int, base: int = 0) -> list[int]:
    changes = [base] + [0] * (length + 1)
    for _, first, last, size in spans:
        changes[first] += size
        changes[max(first, last + 1)] -= size
    return list(accumulate(changes[:-1]))


def _fixed_parts(step: LoweredStep, plan: PlanSpec) -> tuple[dict[str, int], list[int]]:
    """With the bytes of each gradient. A call may use only some of the parameters that the example did."""
    graph, size, planned = step.graph, sizer(step), plan.forecast.peak_parts
    parameters = {value: size(step.inputs[value]) for value in graph.parameters.values()}
    trained = [each for value, each in parameters.items() if value in graph.gradients]
    residuals = sum(parameters[value] for name, value in graph.parameters.items() if name in plan.compressed)
    states = OPTIMIZERS[plan.optimizer].states * sum(trained) + residuals
    own = {STATE: states, WEIGHTS: sum(parameters.values())}
    return {name: max(each, planned.get(name, 0)) for name, each in own.items() if name not in plan.offloaded}, trained


def resting_bytes(step: LoweredStep, plan: PlanSpec) -> int:
    """What no slicing makes smaller: parameters, their gradients and the optimizer's state."""
    fixed, trained = _fixed_parts(step, plan)
    return sum(fixed.values()) + sum(trained)


def forecast_memory(
    step: LoweredStep, phases: Phases, forward: Program, backward: Program, plan: PlanSpec, accumulates: bool
) -> Memory:
    """For a step that holds on to the model's outputs until it ends. With `accumulates`, it starts with gradients."""
    graph, size, cost, (fixed, trained) = step.graph, sizer(step), OPTIMIZERS[plan.optimizer], _fixed_parts(step, plan)
    handed = (register for at, register in enumerate(step.outputs) if at not in phases.deferred)
    outputs = {forward.owner(register) for register in (*handed, *phases.kept)} - phases.inputs
    given = sum(size(step.inputs[value]) for value in (*graph.arguments, *graph.constants))
    for position, kept in phases.deferred.items():  # Copies of a head's weights.
        if kept:
            given += sum(size(each) for each in output_program(step, plan, [position], kept).inputs if each not in kept)
    earlier = sum(trained) * accumulates
    if accumulates:  # Each is added to the earlier one, and freed.
        backward = Program(backward.instructions, ())

    end, ends = len(backward.instructions), lifetimes(backward)
    until = dict.fromkeys(outputs, end) | dict.fromkeys(step.tangents.values(), end)
    for register in phases.saved:
        if (memory := forward.owner(register)) not in phases.inputs:
            until[memory] = max(until.get(memory, 0), ends.get(register, 0))
    device = plan.machine.device
    spans = [*_spans(backward, step.mesh, device), *(_Span(each, 0, last, size(each)) for each, last in until.items())]
    scored = (register for register in step.tangents.values() if graph.values[register.value].ndim)
    spans.append(_Span(None, 0, 0, _LOSS_COPIES * max(map(size, scored), default=0)))
    # On CPU an optimizer takes one parameter at a time, and on a GPU all at once.
    temporaries = (
        cost.temporaries * max(trained, default=0)
        if plan.machine.device == "cpu"
        else sum(trained) * bool(cost.temporaries)
    )
    if STATE in plan.offloaded and all(graph.values[v].dtype.itemsize in FUSED_ITEMSIZES for v in graph.gradients):
        temporaries = 0
    curves = {
        "forward": _curve(_spans(forward, step.mesh, device), len(forward.instructions), earlier),
        "backward": _curve(spans, end, earlier),
        "optimizer": [sum(trained) + sum(map(size, outputs)) + temporaries],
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
    parts = {**fixed, "gradients": gradients, "activations and temporaries": most - gradients + given}
    if (reserved := plan.machine.reserved_memory) and plan.machine.device == "cpu":
        ops = {node.call.op for node in graph.nodes}
        tuned = bool(plan.compressed) or any(
            op.namespace == "shardplan" and op not in (BAGS, BAGS_BACKWARD) for op in ops
        )
        turns = sum(on.size // step.mesh.size for each in (forward, backward) for on in _kernel_meshes(each, step.mesh))
        reserved += _HOST_BYTES_A_KERNEL * turns
        reserved += _HOST_BYTES_AN_OP * len(graph.nodes) + _LLVM_BYTES * tuned
    if plan.machine.device == "cuda":
        parts["gaps between the allocator's blocks"] = int(_GAPS_ON_GPU * sum(parts.values()))
    # A small model also touches less of the libraries.
    parts["the process itself"] = min(reserved, sum(parts.values()) // 3)
    base = sum(parts.values()) - most
    return Memory(base + most, at, _largest_first(parts), {name: _thinned(x, base) for name, x in curves.items()})


def _kernel_meshes(program: Program, mesh: Mesh) -> list[Mesh]:
    return [on for _, on in {(each.action, on) for each, on in with_meshes(program, mesh) if on is not mesh}]


def _moment(phase: str, instructions: Sequence[Instruction]) -> str:
    return f"the {phase} of " + next(
        (each.origin.module for each in reversed(instructions) if each.origin.module), "the model"
    )


def _largest_first(parts: Mapping[str, int]) -> dict[str, int]:
    return {name: size for name, size in sorted(parts.items(), key=lambda item: -item[1]) if size}


def _thinned(curve: list[int], base: int) -> tuple[int, ...]:
    step = -(-len(curve) // _POINTS)
    return tuple(base + max(curve[first : first + step]) for first in range(0, len(curve), step))
