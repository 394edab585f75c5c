"""One planned call of a model, as a single node of the autograd graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import autograd
from shardplan.comm.agreement import require_same
from shardplan.core.errors import ShardplanError
from shardplan.core.graph import Graph, Placement
from shardplan.core.plan import Plan
from shardplan.core.sbp import Layout, P, replicated
from shardplan.core.strides import memory_order
from shardplan.runtime.lowering import KEY, Instruction, Lowering, Register
from shardplan.runtime.phases import Phases, backward_program
from shardplan.runtime.program import Program, owners
from shardplan.tensor.form import dense_form
from shardplan.tensor.global_tensor import GlobalTensor, gather, in_memory_order, shard_of, wrap
from shardplan.tensor.plain import count_as_whole

OtherBackward = Callable[[frozenset[int]], tuple[Graph, Placement]]
"""The same forward, with a backward that starts from other outputs."""

_forward_numbers = itertools.count(1)


class _Port:
    """How a value crosses between a program and the user's tensors."""

    def __init__(self, graph: Graph, value: int, layout: Layout, plan: Plan) -> None:
        self._shape, self._layout, self._mesh = graph.values[value].shape, layout, plan.mesh
        self._order = memory_order(self._shape, graph.strides[value])

    def shard(self, x: Tensor) -> Tensor:
        return in_memory_order(shard_of(x, self._layout, self._mesh), self._order)

    def tensor(self, local: Tensor, plain: bool, shared: bool) -> Tensor:
        """With `shared`, something else holds the memory of `local` too."""
        local = in_memory_order(local.clone() if shared else local, self._order)
        if plain and P not in self._layout:
            return local
        tensor = wrap(local, dense_form(self._shape, local, self._mesh, self._layout, self._order))
        return gather(tensor) if plain else tensor


def _shared(registers: Iterable[Register], instructions: Sequence[Instruction]) -> list[bool]:
    """Which results lie in the memory of an input, or of an earlier result."""
    owner, free = (
        owners(instructions),
        {register for each in instructions if not each.view for register in each.outputs},
    )
    shared = []
    for register in registers:
        shared.append((memory := owner.get(register, register)) not in free)
        free.discard(memory)
    return shared


class _Backward:
    def __init__(self, graph: Graph, lowering: Lowering, program: Program, plan: Plan) -> None:
        self.program = program
        shared = _shared(lowering.gradients.values(), program.unscheduled)
        ports = [_Port(graph, value, layout, plan) for value, layout in lowering.gradient_layouts.items()]
        self.gradients = list(zip(lowering.gradients, ports, shared, strict=True))
        self.tangents = {
            position: (register, _Port(graph, graph.tangents[position], lowering.tangent_layouts[position], plan))
            for position, register in lowering.tangents.items()
        }


class Step:
    """Runs the forward, and keeps what the planned backward needs. Any other backward recomputes what it lacks."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        plan: Plan,
        device: torch.device,
        other_backward: OtherBackward,
        compiled: bool,
    ) -> None:
        self._graph, self._plan, self._device, self._other_backward = graph, plan, device, other_backward
        self._compiled = compiled
        lowering = Lowering(graph, placement, plan, device, compiled=compiled)
        read = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs, graph.updates)
        self._used = [position for position, value in enumerate(graph.inputs) if value in read]
        self._registers = {value: register for value, register in lowering.inputs.items() if value in read}
        layouts = {value: placement.parameters[name] for name, value in graph.parameters.items()}
        self._ports = {
            value: _Port(graph, value, layouts.get(value, replicated(plan.mesh.ndim)), plan)
            for value in self._registers
        }
        self._output_ports = [
            _Port(graph, value, layout, plan) for value, layout in zip(graph.outputs, placement.outputs, strict=True)
        ]
        self.draws = any(node.draw is not None for node in graph.nodes)
        """Whether a call uses the random stream."""

        phases = Phases(graph, lowering, plan.regathered, plan.recomputed)
        self._backwards = {frozenset(graph.tangents): _Backward(graph, lowering, phases.backward, plan)}
        self._forward, self._saved, self._owner = phases.forward, phases.saved, phases.owner
        self._at_hand = phases.inputs.union(self._saved)
        self._shared_outputs = _shared(lowering.outputs, phases.instructions)
        saved_memory = {self._owner.get(register, register) for register in self._saved}
        self._saved_outputs = [
            i
            for i, each in enumerate(lowering.outputs)
            if self._owner.get(each, each) in saved_memory and not self._shared_outputs[i]
        ]

    def __call__(self, inputs: Sequence[Tensor], key: int) -> Sequence[Tensor]:
        """`inputs` are the tensors for `graph.inputs`."""
        used = [inputs[position] for position in self._used]
        if self._graph.differentiable:
            return _StepFunction.apply(self, key, *used)
        with torch.no_grad():
            return self.forward(used, key)[0]

    def forward(self, inputs: Sequence[Tensor], key: int) -> tuple[list[Tensor], dict[Register, Any]]:
        """The outputs, and what a backward may need."""
        graph = self._graph
        tensors = dict(zip(self._registers, inputs, strict=True))
        held: dict[Register, Any] = {KEY: key}
        for value, x in tensors.items():
            local = self._ports[value].shard(x)
            held[self._registers[value]] = local.clone() if value in graph.updates else local
        results = iter(self._forward.run([held[register] for register in self._forward.inputs]))
        outputs = [
            port.tensor(next(results), not graph.values[value].ndim, shared)
            for value, port, shared in zip(graph.outputs, self._output_ports, self._shared_outputs, strict=True)
        ]
        for value in graph.updates:
            tensors[value].copy_(next(results))
        held.update(zip(self._saved, results, strict=True))
        return outputs, held

    def backward(self, ctx: Any, grads: Sequence[Any]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise ShardplanError(
                "A planned step can't be differentiated twice (create_graph=True). Take the inner gradient inside the "
                "model's forward, or call type(model).forward(model, ...), which runs op by op."
            )
        if ctx.held is None:
            raise ShardplanError(
                "This call's backward has run already, and freed what it saved. Pass retain_graph=True the first time."
            )
        positions = [position for position, grad in enumerate(grads) if grad is not None]
        for position in positions:
            if not isinstance(grads[position], GlobalTensor):
                count_as_whole(grads[position], f"the gradient of the model's output {position}")
        facts = {"the call": f"a backward from output(s) {positions} of the model's forward number {ctx.number}"}
        require_same(facts, "Every rank must run each backward, from the same outputs.")
        backward = self._backward_from(frozenset(positions))
        ctx.saved_tensors  # noqa: B018  (raises if an output that the backward needs has been changed in place)
        needed = {self._owner.get(register, register) for register in backward.program.inputs}
        needed_values = {register[0] for register in needed if isinstance(register, tuple)}  # In any layout.
        for value, x, version in zip(self._registers, ctx.inputs, ctx.versions, strict=True):
            if autograd.version(x) != version and value in needed_values and value not in self._graph.updates:
                names = [f"parameter {name}" for name, each in self._graph.parameters.items() if each == value]
                raise ShardplanError(
                    f"The backward needs {names[0] if names else 'an argument or a buffer'} as it was in the forward, "
                    "but it has been modified by an inplace operation since. Run the backward first, or change a "
                    "clone."
                )
        held = ctx.held | {
            register: port.shard(grads[position]) for position, (register, port) in backward.tangents.items()
        }
        arguments, plain = (
            [held[register] for register in backward.program.inputs],
            [not isinstance(x, GlobalTensor) for x in ctx.inputs],
        )
        del held
        if not autograd.keeps_graph():
            ctx.held = ctx.inputs = None
        results = dict.fromkeys(self._registers)
        is_plain = dict(zip(self._registers, plain, strict=True))
        locals_ = backward.program.run(arguments)[::-1]
        for value, port, shared in backward.gradients:
            results[value] = port.tensor(locals_.pop(), is_plain[value], shared)
        return list(results.values())

    def _backward_from(self, positions: frozenset[int]) -> _Backward:
        if positions not in self._backwards:
            graph, placement = self._other_backward(positions)
            lowering = Lowering(graph, placement, self._plan, self._device, compiled=self._compiled)
            program = backward_program(lowering, self._at_hand)
            self._backwards[positions] = _Backward(graph, lowering, program, self._plan)
        return self._backwards[positions]

    def mark(self, ctx: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Tell autograd about a forward that has just run."""
        ctx.inputs, ctx.versions = inputs, list(map(autograd.version, inputs))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(outputs[position] for position in self._saved_outputs))
        ctx.mark_non_differentiable(
            *(x for position, x in enumerate(outputs) if position not in self._graph.differentiable)
        )


class _StepFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, key: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.step, ctx.number = step, next(_forward_numbers)
        outputs, ctx.held = step.forward(inputs, key)
        step.mark(ctx, inputs, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.step.backward(ctx, grads)
