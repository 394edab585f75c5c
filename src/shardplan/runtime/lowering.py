"""From a graph and its placement to this rank's instructions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardplan._torch import schema
from shardplan.comm import world
from shardplan.comm.transfers import Transfer
from shardplan.core.graph import Call, Graph, Node, Placement
from shardplan.core.plan import Plan
from shardplan.core.routes import Kind, Step, route
from shardplan.core.sbp import Layout, replicated, summed_on
from shardplan.core.shards import Shape, effective, local_shape
from shardplan.core.signatures import BoundRule, Signature, Split
from shardplan.core.strides import memory_order
from shardplan.ops.kernel import Shard, is_memory_bound, kernel, overwriting_kernel
from shardplan.ops.registry import as_sequence, bind, prepared_operands
from shardplan.tensor import stream
from shardplan.tensor.global_tensor import in_memory_order
from shardplan.tensor.recipes import make_shard

Register = Hashable
"""Mostly a value and a layout: this rank's shard of that value."""

KEY: Register = "key"
"""Holds the step's key in the random stream."""


@dataclass(frozen=True, slots=True, eq=False)
class Instruction:
    run: Callable[..., Any]
    """From the inputs to the one output, or to a sequence of them."""
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    view: bool = False
    """Whether the outputs may share the memory of the first input."""
    overwrite: Callable[..., Any] | None = None
    """`run`, for when the first input is not needed again."""
    transfer: Transfer | None = None
    """Set if this is a collective, which the scheduler may start early and merge with others."""
    dtype: torch.dtype | None = None
    lingers: bool = False
    """Whether it goes on reading its inputs until its output is used."""
    lands: bool = False
    """Whether it is the end of a collective, whose start has allocated its outputs."""
    scratch: int = 0
    """Bytes that it needs, while it runs, beside its inputs and outputs."""
    fusion: Hashable | None = None
    """Set if it may be compiled together with neighbours that have the same value."""
    node: int = -1
    step: Step | None = None
    """Set if this is a conversion, and no node."""
    module: str = ""
    forward: bool = False
    final: bool = False
    """Whether it takes a finished gradient or buffer to its place."""


class Lowering:
    """The instructions of a whole step, with each conversion just before the first op that needs it."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        plan: Plan,
        device: torch.device,
        dry: bool = False,
        compiled: bool = False,
    ) -> None:
        """A `dry` lowering is rank 0's, needs no process group, and is only for counting time and memory."""
        self._graph, self._plan, self._mesh, self._device = graph, plan, plan.mesh, device
        self._coordinate = plan.mesh.coordinate(0) if dry else world.coordinate(plan.mesh)
        self._dry, self.compiled = dry, compiled
        self._labels: dict[str, Any] = {}
        self._modules: dict[int, str] = {}
        self._kernels: dict[tuple[Call, Signature], tuple[Callable[..., Any], Callable[..., Any] | None, int, int]] = {}
        self._lies: dict[int, Layout] = {}
        self._made: set[Register] = set()
        self.instructions: list[Instruction] = []
        self.kept: dict[Register, int] = {}
        """Bytes that some registers keep allocated beside their own."""

        layouts = dict.fromkeys(graph.inputs, replicated(plan.mesh.ndim))
        layouts.update((value, placement.parameters[name]) for name, value in graph.parameters.items())
        self.inputs = {value: self._define(value, layout) for value, layout in layouts.items()}
        self.tangent_layouts = {position: placement.outputs[position] for position in graph.tangents}
        self.tangents = {
            position: self._define(value, self.tangent_layouts[position]) for position, value in graph.tangents.items()
        }
        for index, node in graph.live_nodes():
            self._labels = {"module": node.module, "forward": not node.backward}
            self._lower(index, node, placement.signatures[index])
        self._labels = {}
        self.outputs = [
            self._get(value, layout) for value, layout in zip(graph.outputs, placement.outputs, strict=True)
        ]
        self._labels = {"final": True}
        self.updates = {value: self._get(new, layouts[value]) for value, new in graph.updates.items()}
        for name, value in graph.parameters.items():
            layouts[value] = summed_on(plan.compressed.get(name, ()), layouts[value])
        self.gradient_layouts = {value: layouts[value] for value in graph.gradients}
        self.gradients = {value: self._get(gradient, layouts[value]) for value, gradient in graph.gradients.items()}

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
        for step in route(
            spec.shape, spec.dtype.itemsize, self._lies[value], layout, self._mesh, self._plan.machine
        ).steps:
            source, target = self._register(value, step.source), self._register(value, step.target)
            if target not in self._made:
                self._made.add(target)
                transfer = Transfer(step, spec.shape, self._mesh, self._coordinate, order)
                collective = transfer if step.kind.communicates else None
                # Terms of a sum arrive beside the result, and parts that are not contiguous are packed.
                spare = step.kind is not Kind.ALL_REDUCE and collective and not transfer.is_even_and_outermost()
                spare = spare or (step.kind is Kind.REDUCE_SCATTER and self._mesh.shape[step.axis] > 2)
                labels = {
                    "module": self._modules.get(value, ""),
                    **self._labels,
                    "scratch": int(step.sent) * bool(spare),
                }
                self.instructions.append(
                    Instruction(
                        transfer.run, (source,), (target,), transfer=collective, dtype=spec.dtype, step=step, **labels
                    )
                )
        return wanted

    def _lower(self, index: int, node: Node, signature: Signature) -> None:
        call, bound = node.call, bind(node.call)
        inputs = self._prepared(call, list(map(self._get, node.inputs, signature.inputs)))
        outputs = tuple(map(self._define, node.outputs, signature.outputs))
        if (call, signature) not in self._kernels:
            if self._dry:
                shard = Shard(bound, signature, self._mesh, self._coordinate, {})
            else:
                shard = make_shard(bound, signature, self._mesh, self._device)
            run = _present(kernel(call, bound, signature, shard, self._device), call)
            hidden = bound.hidden_bytes(signature, self._mesh)
            self._kernels[call, signature] = run, overwriting_kernel(call, shard), *hidden
        run, overwrite, scratch, kept = self._kernels[call, signature]
        self.kept.update({outputs[-1]: kept} if kept else {})
        self._modules.update(dict.fromkeys(node.outputs, node.module))
        if call.op.namespace != "aten":  # A custom kernel may count on the strides that it gets in one process.
            orders = [memory_order(self._graph.values[v].shape, self._graph.strides[v]) for v in node.inputs]
            run = partial(_with_orders, run, orders)
        fusion = self._fusion(node, signature) if self.compiled else None
        if node.draw is not None:
            numbers = (node.draw, *stream.shard_number(signature.choices, self._coordinate))
            run, inputs = partial(_draw, run, numbers, self._device), (*inputs, KEY)
        self.instructions.append(
            Instruction(
                run,
                inputs,
                outputs,
                bound.rule.kind == "view",
                overwrite,
                scratch=scratch,
                fusion=fusion,
                node=index,
                **self._labels,
            )
        )

    def _prepared(self, call: Call, inputs: list[Any]) -> tuple[Register, ...]:
        position, prepare = prepared_operands.get(call.op, (len(inputs), None))
        if prepare and position < len(inputs) and not self._dry:
            source = inputs[position]
            inputs[position] = target = (*source, prepare)
            if target not in self._made:
                self._made.add(target)
                self.instructions.append(Instruction(prepare, (source,), (target,), view=True, **self._labels))
        return tuple(inputs)

    def _fusion(self, node: Node, signature: Signature) -> Hashable | None:
        """Replicas must get the same bits, so their work is never fused with what differs in shape between them."""
        bound = bind(node.call)
        if not is_memory_bound(node.call, bound) or bound.exchange_axes(signature) or node.draw is not None:
            return None
        if self._device.type == "cpu" and _builds_a_mask(bound):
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


def _present(run: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """`run`, giving only the results that the graph has values for, and a lone one bare."""
    if schema.returns_one_tensor(call.op):
        return run
    pick = operator.itemgetter(*(index for index, spec in enumerate(call.outputs) if spec))
    return lambda *tensors: pick(as_sequence(run(*tensors)))


def _with_orders(run: Callable[..., Any], orders: Sequence[Shape], *tensors: torch.Tensor) -> Any:
    return run(*map(in_memory_order, tensors, orders))


def _draw(run: Callable[..., Any], numbers: tuple[int, ...], device: torch.device, *inputs: Any) -> Any:
    with stream.seeded(stream.seed_for(inputs[-1], *numbers), device):
        return run(*inputs[:-1])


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
