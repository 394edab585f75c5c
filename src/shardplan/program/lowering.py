"""From a graph and its placement to instructions, which are the same on every rank."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.comm.transfers import Transfer
from shardplan.core.graph import Call, Graph, Node, Placement
from shardplan.core.plan import Plan
from shardplan.core.routes import Kind, Step, route
from shardplan.core.sbp import Layout, reduced, summed_on
from shardplan.core.shards import effective, local_shape
from shardplan.core.signatures import BoundRule, Signature, Split
from shardplan.core.strides import memory_order
from shardplan.ops.kernel import is_memory_bound, may_overwrite
from shardplan.ops.registry import bind, prepared_operands
from shardplan.program.actions import Action, Compute, Convert, Prepare

Register = Hashable
"""Mostly a value and a layout: this rank's shard of that value."""

KEYS: Register = "keys"
"""Holds the step's keys in the random stream."""


@dataclass(slots=True, eq=False)
class Instruction:
    action: Action
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    view: bool = False
    """Whether the outputs may share the memory of the first input."""
    overwrite: bool = False
    """Whether it can take over the memory of the first input, when that is not needed again."""
    transfer: Transfer | None = None
    """Rank 0's, if this is a collective, which the scheduler may start early and merge with others."""
    dtype: torch.dtype | None = None
    lingers: bool = False
    """Whether it goes on reading its inputs until its output is used."""
    lands: bool = False
    """Whether it is the end of a collective, whose start has allocated its outputs."""
    scratch: int = 0
    """Bytes that it needs, while it runs, beside its inputs and outputs."""
    fusion: Hashable | None = None
    """Set if it may be compiled together with neighbours that have the same value."""
    node: int | None = None
    step: Step | None = None
    """Set if this is a conversion, and no node."""
    module: str = ""
    region: int | None = None
    forward: bool = False
    final: bool = False
    """Whether it takes a finished gradient to its place."""


class Lowering:
    """The instructions of a whole step, with each conversion just before the first op that needs it."""

    def __init__(self, graph: Graph, placement: Placement, plan: Plan, compiled: bool = False) -> None:
        self._graph, self._plan, self._mesh, self.compiled = graph, plan, plan.mesh, compiled
        self._labels: dict[str, Any] = {}
        self._modules: dict[int, str] = {}
        self._facts: dict[tuple[Call, Signature], tuple[bool, bool, int, int]] = {}
        self._transfers: dict[Convert, Transfer] = {}
        self._lies: dict[int, Layout] = {}
        self._made: set[Register] = set()
        self.instructions: list[Instruction] = []
        self.kept: dict[Register, int] = {}
        """Bytes that some registers keep allocated beside their own."""
        self.checks: list[Register] = []
        """Each stands for a check that has passed."""

        self.inputs = {value: self._define(value, placement.inputs[value]) for value in graph.inputs}
        self.tangent_layouts = {position: placement.outputs[position] for position in graph.tangents}
        self.tangents = {
            position: self._define(value, self.tangent_layouts[position]) for position, value in graph.tangents.items()
        }
        for index, node in graph.live_nodes():
            self._labels = {"module": node.module, "forward": not node.backward, "region": node.region}
            self._lower(index, node, placement.signatures[index])
        self._labels = {}
        self.outputs = [
            self._get(value, layout) for value, layout in zip(graph.outputs, placement.outputs, strict=True)
        ]
        self._labels = {"final": True}
        layouts = dict(zip(graph.outputs, placement.outputs, strict=True)) | dict(placement.inputs)
        compressed = {value: plan.compressed.get(name, ()) for name, value in graph.parameters.items()}
        self.gradient_layouts = {
            value: summed_on(compressed.get(value, ()), reduced(layouts[value])) for value in graph.gradients
        }
        self.gradients = {
            value: self._get(gradient, self.gradient_layouts[value]) for value, gradient in graph.gradients.items()
        }

    def _register(self, value: int, layout: Layout) -> Register:
        return value, effective(self._graph.values[value].shape, layout, self._mesh)

    def _define(self, value: int, layout: Layout) -> Register:
        self._lies[value] = layout
        self._made.add(register := self._register(value, layout))
        return register

    def _get(self, value: int, layout: Layout) -> Register:
        """The register that holds `value` under `layout`, after any steps that are still missing."""
        spec, wanted = self._graph.values[value], self._register(value, layout)
        if wanted in self._made:
            return wanted
        order = memory_order(spec.shape, self._graph.strides[value])
        steps = route(spec.shape, spec.dtype.itemsize, self._lies[value], layout, self._mesh, self._plan.machine).steps
        for step in steps:
            source, target = self._register(value, step.source), self._register(value, step.target)
            if target not in self._made:
                self._made.add(target)
                self._convert(Convert(spec, order, step), source, target, self._modules.get(value, ""))
        return wanted

    def _convert(self, action: Convert, source: Register, target: Register, module: str) -> None:
        step, transfer, scratch = action.step, None, 0
        if step.kind.communicates:
            if action not in self._transfers:
                first = self._mesh.coordinate(0)
                self._transfers[action] = Transfer(step, action.spec.shape, self._mesh, first, action.order)
            transfer = self._transfers[action]
            # Parts that are not contiguous are packed, and terms of a sum arrive beside the result.
            packed = step.kind is not Kind.ALL_REDUCE and not transfer.is_even_and_outermost()
            if packed or (step.kind is Kind.REDUCE_SCATTER and self._mesh.shape[step.axis] > 2):
                scratch = int(step.sent)
        labels = {"module": module, **self._labels, "scratch": scratch}
        self.instructions.append(
            Instruction(action, (source,), (target,), transfer=transfer, dtype=action.spec.dtype, step=step, **labels)
        )

    def _lower(self, index: int, node: Node, signature: Signature) -> None:
        call, graph = node.call, self._graph
        inputs = self._prepared(call, list(map(self._get, node.inputs, signature.inputs)))
        outputs = tuple(map(self._define, node.outputs, signature.outputs))
        if not outputs:
            outputs = (("check", index),)
            self.checks += outputs
        if (call, signature) not in self._facts:
            bound = bind(call)
            hidden = bound.hidden_bytes(signature, self._mesh)
            self._facts[call, signature] = bound.rule.kind == "view", may_overwrite(call), *hidden
        view, overwrite, scratch, kept = self._facts[call, signature]
        if kept:
            self.kept[outputs[-1]] = kept
        self._modules.update(dict.fromkeys(node.outputs, node.module))
        orders = None
        if call.op.namespace != "aten":  # A custom kernel may count on the strides that it gets in one process.
            orders = tuple(memory_order(graph.values[value].shape, graph.strides[value]) for value in node.inputs)
        self.instructions.append(
            Instruction(
                Compute(call, signature, orders, node.draw),
                inputs if node.draw is None else (*inputs, KEYS),
                outputs,
                view,
                overwrite,
                scratch=scratch,
                fusion=self._fusion(node, signature) if self.compiled else None,
                node=index,
                **self._labels,
            )
        )

    def _prepared(self, call: Call, inputs: list[Any]) -> tuple[Register, ...]:
        position, prepare = prepared_operands.get(call.op, (len(inputs), None))
        if prepare and position < len(inputs):
            source = inputs[position]
            inputs[position] = target = (*source, prepare)
            if target not in self._made:
                self._made.add(target)
                self.instructions.append(Instruction(Prepare(prepare), (source,), (target,), True, **self._labels))
        return tuple(inputs)

    def _fusion(self, node: Node, signature: Signature) -> Hashable | None:
        """Replicas must get the same bits, so their work is never fused with what differs in shape between them."""
        bound = bind(node.call)
        if not is_memory_bound(node.call, bound) or bound.exchange_axes(signature) or node.draw is not None:
            return None
        if self._plan.machine.device == "cpu" and _builds_a_mask(bound):
            return None
        last = self._mesh.coordinate(self._mesh.size - 1)
        shapes = [
            (spec.shape, layout, self._mesh)
            for spec, layout in zip(bound.tensors, (*signature.inputs, *signature.outputs), strict=True)
        ]
        if not all(all(local_shape(*each, last)) for each in shapes):
            return None
        even = all(local_shape(*each) == local_shape(*each, last) for each in shapes)
        return () if even else tuple(isinstance(choice, Split) for choice in signature.choices)


def _builds_a_mask(bound: BoundRule) -> bool:
    """Inductor's C++ stores booleans several times as slowly as torch's own kernels."""
    exact = not any(spec.dtype.is_floating_point for spec in bound.inputs)
    return exact and bound.rule.kind != "view" and any(spec.dtype == torch.bool for spec in bound.outputs)


def needed_for(
    instructions: Sequence[Instruction], wanted: Iterable[Register], at_hand: Collection[Register]
) -> list[Instruction]:
    """The instructions that compute `wanted` from what is at hand."""
    missing = {register for register in wanted if register not in at_hand}
    needed = []
    for instruction in reversed(instructions):
        if not missing.isdisjoint(instruction.outputs):
            missing.update(register for register in instruction.inputs if register not in at_hand)
            needed.append(instruction)
    return needed[::-1]
