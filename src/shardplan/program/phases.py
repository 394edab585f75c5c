"""Cutting a step's instructions into a forward and a backward, and deciding what is kept between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shardplan.caches import size_cache
from shardplan.ir.graph import Graph
from shardplan.layout.mesh import Mesh
from shardplan.ops.registry import aten, bind
from shardplan.program.instructions import KEYS, Compute, Instruction, Program, Register, needed_for
from shardplan.program.lowering import LoweredStep
from shardplan.program.time_axis import with_meshes

_SMALL = 1 << 14
ModuleRun = tuple[str, ...]
"""Modules that are recomputed together."""


@dataclass(frozen=True)
class CheapOps:
    run: ModuleRun


Reason = str | ModuleRun | CheapOps
"""Why a register is not kept for the backward: a parameter that is gathered again, or what is recomputed."""


@dataclass(frozen=True)
class Phases:
    forward: Program
    """Its outputs are the step's but for `deferred`, then `kept`, the checks, and `saved`."""
    backward: Program
    inputs: frozenset[Register]
    """The step's, which both have."""
    saved: tuple[Register, ...]
    dropped: Mapping[Register, Reason]
    deferred: Mapping[int, tuple[Register, ...] | None] = field(default_factory=dict)
    """The positions of the outputs that the forward leaves out, each with what it is computed from if it is read.
    With None, that is the step's inputs."""
    kept: tuple[Register, ...] = ()
    """All that those are computed from."""


def split_phases(
    step: LoweredStep,
    regathered: Collection[str] = (),
    recomputed: Sequence[ModuleRun] = (),
    recomputed_ops: Sequence[ModuleRun] = (),
) -> Phases:
    inputs, results = frozenset([*step.inputs.values(), KEYS]), (*step.outputs, *step.checks)
    forward = Program(needed_for(step.instructions, results, inputs), results)
    dropped = _inside(forward, _checkpoint_of) | _inside(forward, _run_of(recomputed))
    dropped |= _copies(step, forward, regathered)
    kept = {register for each in forward.instructions for register in each.outputs if register not in dropped}
    backward = backward_program(step, inputs | kept)
    if recomputed_ops:
        dropped |= _cheap(forward, {*inputs, *kept.intersection(backward.inputs)}, dropped, _run_of(recomputed_ops))
        kept.difference_update(dropped)
        backward = backward_program(step, inputs | kept)
    saved = tuple(register for register in backward.inputs if register in kept)
    return Phases(Program(forward.instructions, (*results, *saved)), backward, inputs, saved, dropped)


def backward_program(step: LoweredStep, at_hand: Collection[Register]) -> Program:
    """Whatever it needs of the forward and is not at hand is computed again, as late as can be."""
    gradients = tuple(step.gradients.values())
    needed = needed_for(step.instructions, gradients, {*at_hand, *step.tangents.values()})
    position = {each: index for index, each in enumerate(needed)}
    waiting = {register: each for each in needed if each.origin.forward for register in each.outputs}
    ordered: list[Instruction] = []

    def bring(registers: Collection[Register]) -> None:
        missing, found = list(registers), set()
        while missing:
            each = waiting.pop(missing.pop(), None)
            if each and each in position and each not in found:
                found.add(each)
                missing += each.inputs
        ordered.extend(sorted(found, key=position.pop))

    for each in needed:
        if not each.origin.forward:
            bring(each.inputs)
            ordered.append(each)
    bring(gradients)
    return Program(tuple(ordered), gradients)


def recomputed_from(graph: Graph, backward: Program, mesh: Mesh) -> set[int]:
    """The inputs from which a backward makes activations again that one process would have saved."""
    origins = [each.origin for each, _ in with_meshes(backward, mesh)]
    nodes = {origin.node for origin in origins if origin.forward and origin.region is None}
    source, found = {value: value for value in graph.inputs}, set[int]()
    for index, node in graph.live_nodes() if nodes - {None} else ():
        if node.inputs and (node.call.op is aten._to_copy.default or bind(node.call).rule.kind == "view"):
            source.update((value, source[node.inputs[0]]) for value in node.outputs if node.inputs[0] in source)
        elif index in nodes:
            found.update(source[value] for value in node.inputs if value in source)
    return found


def copied_for(graph: Graph, backward: Program, mesh: Mesh) -> list[int]:
    """The plain tensors among those, as nothing would tell of a write to their `data`; but not a large batch."""
    again = recomputed_from(graph, backward, mesh) - graph.layouts.keys()
    specs = {value: graph.values[value] for value in graph.arguments}
    rows = next((spec.shape[:1] for spec in specs.values() if spec.ndim), ())
    return [v for v, spec in specs.items() if v in again and (spec.shape[:1] != rows or spec.numel <= _SMALL)]


def _copies(step: LoweredStep, forward: Program, names: Collection[str]) -> dict[Register, Reason]:
    """What is computed from one of these parameters alone."""
    parameters = step.graph.parameters
    found: dict[Register, Reason] = {step.inputs[parameters[name]]: name for name in names if name in parameters}
    if not found:
        return found
    for each in forward.instructions:
        sources = {found.get(register) for register in each.inputs}
        if len(sources) == 1 and (name := sources.pop()):
            found.update(dict.fromkeys(each.outputs, name))
    return found


def _cheap(
    forward: Program,
    saved: Collection[Register],
    dropped: Collection[Register],
    run_of: Callable[[Instruction], ModuleRun | None],
) -> dict[Register, Reason]:
    """What ops that only pass over memory can make again, from what is saved in any case."""
    owner, found = forward.owner, dict[Register, Reason]()
    at_hand, handed = set(map(owner, saved)), set(map(owner, forward.outputs))
    for each in forward.instructions:
        action, run = each.action, run_of(each)
        if each.is_view:
            reason = found.get(each.inputs[0])
        elif run and isinstance(action, Compute) and _is_cheap(action) and handed.isdisjoint(each.outputs):
            is_possible = all(owner(register) in at_hand or register in found for register in each.inputs)
            reason = CheapOps(run) if is_possible and each.outputs[0] not in dropped else None
        else:
            reason = None
        if reason:
            found.update(dict.fromkeys(each.outputs, reason))
    return found


@size_cache(1 << 12)
def _is_cheap(action: Compute) -> bool:
    bound = bind(action.call)
    is_local = bool(bound.rule.pattern) and not bound.exchange_axes(action.signature)
    return is_local and bound.rule.kind == "memory" and action.draw is None


def _checkpoint_of(instruction: Instruction) -> ModuleRun | None:
    region = instruction.origin.region
    return None if region is None else (f"checkpoint {region}",)


def _run_of(runs: Sequence[ModuleRun]) -> Callable[[Instruction], ModuleRun | None]:
    known: dict[str, ModuleRun | None] = {"": None} | {name: run for run in runs for name in run}

    def around(module: str) -> ModuleRun | None:
        if module not in known:
            known[module] = around(module.rpartition(".")[0])
        return known[module]

    return lambda instruction: around(instruction.origin.module)


def _inside(forward: Program, run_of: Callable[[Instruction], ModuleRun | None]) -> dict[Register, Reason]:
    """What is computed in a run, and used nowhere else in the forward."""
    if not any(map(run_of, forward.instructions)):
        return {}
    owner = forward.owner
    made_in = {register: run_of(each) for each in forward.instructions for register in each.outputs}
    uses = [(register, run_of(each)) for each in forward.instructions if not each.is_view for register in each.inputs]
    uses += [(register, None) for register in forward.outputs]
    leaving = {owner(register) for register, run in uses if made_in.get(owner(register)) != run}
    runs = {register: made_in.get(owner(register)) for register in made_in if owner(register) not in leaving}
    return {register: run for register, run in runs.items() if run}
