"""A step's two programs under a plan, with its slices in time.

If the backward starts from one scalar, it is linear in that scalar's gradient. Each slice's backward then runs right
after its forward, as if that gradient were 1, and the totals are scaled when it arrives. Any other backward runs each
slice's forward again.
"""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from shardplan.ir.graph import Call
from shardplan.ir.plan import PlanSpec
from shardplan.layout.rule import shard_bytes
from shardplan.layout.sbp import replicated
from shardplan.layout.signatures import Signature
from shardplan.ops.registry import aten
from shardplan.program.instructions import (
    KEYS,
    Compute,
    Instruction,
    Origin,
    Prepare,
    Program,
    Register,
    Sliced,
    needed_for,
)
from shardplan.program.loops import Looped, with_loops
from shardplan.program.lowering import LoweredStep
from shardplan.program.microbatches import batch_region
from shardplan.program.phases import Phases, split_phases
from shardplan.program.regions import Body, Region, is_product
from shardplan.program.wide_regions import wide_regions

_SMALLER = 2
"""What is kept in place of an output must be so many times smaller."""


def phases_of(step: LoweredStep, plan: PlanSpec, deferrable: Collection[int], device: torch.device) -> Phases:
    """The outputs at the `deferrable` positions may be left to be computed when they are read."""
    if not plan.is_sliced:
        return _whole_phases(step, plan)
    deferred = _deferred(step, plan, deferrable)
    handed = [register for at, register in enumerate(step.outputs) if at not in deferred]
    kept = dict.fromkeys(register for each in deferred.values() for register in each or ())
    whole = _whole_phases(dataclasses.replace(step, outputs=(*handed, *kept)), plan)
    results = (*handed, *kept, *step.checks)
    slicing = _Slicing(step, plan, whole, results)
    looped = slicing.with_unit_tangent(device) if _is_linear_in_a_scalar(step) else None
    if looped is None or not looped.is_merged:
        slicing = _Slicing(step, plan, whole, results)
        looped = slicing.looped(results, merges=False)
    forward = needed_for(looped.instructions, results, whole.inputs)
    made = {register for each in forward for register in each.outputs}
    gradients = tuple(slicing.gradients)
    backward = Program(needed_for(looped.instructions, gradients, made | whole.inputs), gradients)
    saved = tuple(register for register in backward.inputs if register in made)
    return Phases(
        Program(forward, (*results, *saved)),
        backward,
        whole.inputs,
        saved,
        whole.dropped,
        deferred,
        tuple(kept),
    )


def _whole_phases(step: LoweredStep, plan: PlanSpec) -> Phases:
    return split_phases(step, plan.regathered, plan.recomputed, plan.recomputed_ops)


def rows_of(step: LoweredStep, plan: PlanSpec) -> Region | None:
    """The batch in as many microbatches as can be."""
    return _Slicing(step, plan, split_phases(step), ()).rows()


def backward_from_inputs(step: LoweredStep, plan: PlanSpec) -> Program:
    """The forward and the backward as one program, which needs nothing that another has saved."""
    step = dataclasses.replace(step, checks=())
    slicing = _Slicing(step, plan, _whole_phases(step, plan), ())
    return Program(tuple(slicing.looped((), merges=True).instructions), tuple(slicing.gradients))


def output_program(step: LoweredStep, plan: PlanSpec, positions: Sequence[int], kept: Collection[Register]) -> Program:
    """It computes deferred outputs from the step's inputs and what was `kept`."""
    outputs, inputs = tuple(step.outputs[at] for at in positions), frozenset([*step.inputs.values(), KEYS])
    program = Program(needed_for(step.instructions, outputs, {*inputs, *kept}), outputs)
    if kept:
        return program
    step = dataclasses.replace(step, outputs=outputs, checks=(), gradients={})
    slicing = _Slicing(step, plan, split_phases(step, plan.regathered), outputs)
    return Program(tuple(slicing.looped(outputs, merges=False).instructions), outputs)


def _deferred(step: LoweredStep, plan: PlanSpec, deferrable: Collection[int]) -> dict[int, tuple[Register, ...] | None]:
    """With the registers that are kept to compute each from; None for one that needs the whole forward again."""
    graph, found = step.graph, dict[int, tuple[Register, ...] | None]()
    if not any(not graph.values[value].ndim for value in graph.outputs):  # Without a loss, a script wants the rest.
        return found
    made_by = {register: each for each in step.instructions for register in each.outputs}
    weights = set(graph.parameters.values())
    for _, node in graph.live_nodes():  # With what is made from nothing.
        if weights.issuperset(node.inputs):
            weights.update(node.outputs)
    for at in deferrable:
        register, spec = step.outputs[at], graph.values[graph.outputs[at]]
        if at in graph.tangents or at in graph.plain or register not in made_by:
            continue
        is_large = shard_bytes(spec, register.layout, step.mesh) > (plan.slice_bytes or 0)
        kept = _before_last_product(register, made_by, weights) if is_large or plan.microbatches > 1 else None
        if kept and _SMALLER * sum(graph.values[each.value].numel for each in kept) <= spec.numel:
            found[at] = kept
        elif plan.defers_outputs:
            found[at] = None
    return found


def _before_last_product(
    output: Register, made_by: Mapping[Register, Instruction], weights: Collection[int]
) -> tuple[Register, ...] | None:
    """The activations that go into the one product from which `output` is made, as logits are."""
    missing, seen, products = [output], {output}, list[Instruction]()
    while missing:
        maker = made_by.get(missing.pop())
        if maker is None or len(products) > 1:
            return None
        if is_product(maker):
            products.append(maker)
        else:
            missing += (new := [each for each in maker.inputs if each.value not in weights and each not in seen])
            seen.update(new)
    return tuple(each for each in products[0].inputs if each.value not in weights) if len(products) == 1 else None


def _is_linear_in_a_scalar(step: LoweredStep) -> bool:
    """Float16 needs a scaler's factor from the start, and a custom op's backward may do anything."""
    graph = step.graph
    if len(graph.tangents) != 1:
        return False
    tangent, ops = graph.values[next(iter(graph.tangents.values()))], {node.call.op for node in graph.nodes}
    return (
        not tangent.ndim
        and tangent.dtype.is_floating_point
        and all(op.namespace in ("aten", "shardplan") for op in ops)
        and all(spec.dtype != torch.float16 for spec in graph.values)
        and all(graph.values[value].ndim or graph.values[value].dtype == tangent.dtype for value in graph.gradients)
    )


class _Slicing:
    """Holds both phases as one list, in which what is recomputed has new registers."""

    def __init__(self, step: LoweredStep, plan: PlanSpec, whole: Phases, results: Collection[Register]) -> None:
        self._step, self._plan, self._copies = step, plan, itertools.count(1)
        self._light = step.graph.light
        self._early, self._late, self._repeated = list[Instruction](), list[Instruction](), set[Instruction]()
        made: set[Register] = set()
        names: dict[Register, Register] = {}
        gathers = {register for register, reason in whole.dropped.items() if isinstance(reason, str)}
        for program, instructions in ((whole.forward, self._early), (whole.backward, self._late)):
            for each in program.instructions:
                inputs = tuple(names.get(register, register) for register in each.inputs)
                if isinstance(each.action, Prepare):  # It only lets layers share work on a whole operand.
                    names[each.outputs[0]] = inputs[0]
                    continue
                names.update((r, r._replace(copy=next(self._copies))) for r in each.outputs if r in made)
                made.update(each.outputs)
                outputs = tuple(names.get(register, register) for register in each.outputs)
                instructions.append(Instruction(each.action, inputs, outputs, each.origin))
                if each.outputs[0] in gathers:
                    self._repeated.add(instructions[-1])
        self.gradients = [names.get(register, register) for register in whole.backward.outputs]
        self._results = results
        regathered = {step.graph.parameters.get(name) for name in plan.regathered}
        self._scattered = [r for value, r in zip(step.gradients, self.gradients, strict=True) if value in regathered]

    def rows(self) -> Region | None:
        step = self._step
        body = Body([*self._early, *self._late], set(self._late), step.graph, step.mesh, self._light)
        return batch_region(body, sys.maxsize, (), ())

    def with_unit_tangent(self, device: torch.device) -> Looped:
        step, axes = self._step, self._step.mesh.ndim
        (tangent,) = step.tangents.values()
        scalar, unit = step.graph.values[tangent.value], tangent._replace(copy=next(self._copies))

        def with_unit(registers: Sequence[Register]) -> tuple[Register, ...]:
            return tuple(unit if register == tangent else register for register in registers)

        for at, each in enumerate(self._late):
            if tangent in each.inputs:
                self._late[at] = dataclasses.replace(each, inputs=with_unit(each.inputs))
        ones = Call(aten.ones.default, ([],), {"dtype": scalar.dtype, "device": device}, (scalar,))
        self._late.insert(
            0, Instruction(Compute(ones, Signature((None,) * axes, (), (replicated(axes),))), (), (unit,))
        )
        self.gradients = list(with_unit(self.gradients))
        looped = self.looped(self._results, merges=True)

        scales: dict[Register, list[Instruction]] = {}
        for at, (value, register) in enumerate(zip(step.gradients, self.gradients, strict=True)):
            spec, layout = step.graph.values[value], register.layout
            signature = Signature((None,) * axes, (layout, replicated(axes)), (layout,))
            action = Compute(Call(aten.mul.Tensor, (spec, scalar), {}, (spec,)), signature)
            self.gradients[at] = scaled = register._replace(copy=next(self._copies))
            scales.setdefault(register, []).append(
                Instruction(action, (register, tangent), (scaled,), Origin(scales=True))
            )
        instructions = []
        for each in looped.instructions:
            instructions += [each, *(scale for register in each.outputs for scale in scales.pop(register, ()))]
        return dataclasses.replace(looped, instructions=[*instructions, *itertools.chain(*scales.values())])

    def looped(self, results: Collection[Register], merges: bool) -> Looped:
        step, plan, outputs = self._step, self._plan, [*results, *self.gradients]
        looped = Looped([*self._early, *self._late], set(self._late), is_merged=False)
        if plan.microbatches > 1:
            body = Body(looped.instructions, looped.late, step.graph, step.mesh, self._light)
            region = batch_region(body, plan.microbatches, self._scattered, plan.stage_modules)
            if region and region.count > 1:
                repeated = self._repeated | set(self._large_and_light(body))
                looped = with_loops(body, outputs, [region], repeated, merges, self._copies)
        if plan.slice_bytes:
            for at, each in enumerate(looped.instructions):
                if isinstance(loop := each.action, Sliced):
                    mesh = step.mesh.with_axis(loop.count)
                    body = Body(loop.body.instructions, looped.late, step.graph, mesh, self._light)
                    turn = Program(
                        tuple(self._by_tokens(body, loop.body.outputs, True).instructions), loop.body.outputs
                    )
                    looped.instructions[at] = new = dataclasses.replace(
                        each, action=dataclasses.replace(loop, body=turn)
                    )
                    looped.late.update([new] * (each in looped.late))
            body = Body(looped.instructions, looped.late, step.graph, step.mesh, self._light)
            outer = self._by_tokens(body, outputs, merges)
            looped = dataclasses.replace(outer, is_merged=outer.is_merged or looped.is_merged)
        return dataclasses.replace(looped, instructions=list(needed_for(looped.instructions, outputs, ())))

    def _by_tokens(self, body: Body, outputs: Collection[Register], merges: bool) -> Looped:
        assert self._plan.slice_bytes
        regions: list[Region] = wide_regions(body, self._plan.slice_bytes)
        if not regions:
            return Looped(list(body.instructions), set(body.late), is_merged=False)
        return with_loops(body, outputs, regions, (), merges, self._copies)

    def _large_and_light(self, body: Body) -> Iterator[Instruction]:
        """A mask that all rows share is made in each turn, where attention's own loop can slice it."""
        for each in body.instructions if self._plan.slice_bytes else ():
            if body.is_light(each):
                spec, layout = self._step.graph.values[each.outputs[0].value], each.outputs[0].layout
                if shard_bytes(spec, layout, body.mesh) > (self._plan.slice_bytes or 0):
                    yield each
