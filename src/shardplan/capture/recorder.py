"""Writing down the ops that a traced model runs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import autograd, schema
from shardplan._torch.fake import DispatchMode, Tracer, current_value, is_fake
from shardplan._torch.schema import Op
from shardplan.capture.obstacle import Obstacle
from shardplan.capture.rewrites import known_answer, rewrite
from shardplan.core.graph import Node, Size
from shardplan.core.rule import TensorSpec
from shardplan.core.source import where_running
from shardplan.ops.calls import call_of, declared_form, draws, replayed_draw, tensors_in
from shardplan.ops.registry import as_sequence
from shardplan.tensor.global_tensor import GlobalTensor

MOST_NODES = 50_000
FIRST_DRAW = 0x5EED << 32
"""While tracing, the CPU generator's seed counts the draws from here. Code that restores the generator's state to
draw the same numbers again, as activation checkpointing does, thereby gets the same count again."""


class Recorder(DispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self.values: list[TensorSpec] = []
        self.strides: list[Any] = []
        self.nodes: list[Node] = []
        self.lines: list[str] = []
        """For each node of the forward, the model's line that ran it."""
        self.constants: dict[int, Tensor] = {}
        """Real tensors that the model used without holding them as attributes, by value."""
        self.modules = [""]
        """The names of the modules that are running."""
        self.backward = False
        self.tensors: list[Tensor] = []
        """Every tensor seen, kept alive so that its id stays its own."""
        self.shaped_like: dict[int, Tensor] = {}
        """For the id of each result of `empty_like`, its model."""
        self.computed: dict[object, int] = {}
        """The values of some calls that are not recorded twice."""
        self._value_of: dict[int, int] = {}
        self._producers: dict[int, int] = {}
        self._module_of: dict[int | None, str] = {}
        self._draws: dict[int, int] = {}

    def number(self, item: Any) -> Any:
        """`item`, with a `Size` in place of a symbolic number."""
        if not isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            return item
        text, evaluate = self._tracer.formula(item)
        return Size(text, evaluate) if "sizes" in text else evaluate(())

    def add_value(self, tensor: Tensor) -> int:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Obstacle("uses a sparse or nested tensor")
        self.values.append(TensorSpec(tuple(map(self.number, tensor.shape)), tensor.dtype))
        self.strides.append(tuple(map(self.number, tensor.stride())))
        return self.bind(tensor, len(self.values) - 1)

    def bind(self, tensor: Tensor, value: int) -> int:
        self.tensors.append(tensor)
        self._value_of[id(tensor)] = value
        return value

    def value(self, tensor: Tensor) -> int:
        """The value that a tensor, as ops see it, holds now."""
        if id(tensor) not in self._value_of:
            if is_fake(tensor) or tensor.requires_grad or isinstance(tensor, GlobalTensor):
                raise Obstacle(
                    "uses a trained or global tensor that is neither an argument nor an attribute of a module"
                )
            self.constants[self.add_value(tensor)] = tensor
        return self._value_of[id(tensor)]

    def traced_value(self, traced: Tensor) -> int:
        """The value that a tensor, as the model sees it, holds now."""
        return self.value(current_value(traced))

    def producer(self, value: int) -> Node | None:
        return self.nodes[self._producers[value]] if value in self._producers else None

    def line_of(self, value: int) -> str:
        return self.lines[self._producers[value]] if value in self._producers else ""

    def sparse_embedding(self) -> str | None:
        """The line of an embedding with sparse gradients, whose backward can't be traced."""
        for node, line in zip(self.nodes, self.lines, strict=True):
            if schema.named_arguments(node.call.op, node.call.args, node.call.kwargs).get("sparse"):
                return f"has an embedding with sparse gradients (`{node.module}`){line}"
        return None

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args)
        kwargs = kwargs or {}
        if schema.is_mutable(op):
            raise Obstacle(f"changes a tensor in place ({op}) that is neither its own nor an attribute of a module")
        for tensor in tensors_in((*args, *kwargs.values())):
            self.value(tensor)  # This raises for a global tensor, on which the op would communicate.
        if (answer := known_answer(self, op, args)) is not None:
            return answer
        result = op(*args, **kwargs)
        if declared := declared_form(op, args):
            self._update_statistics(declared, args, result)
        elif (value := rewrite(self, op, args, kwargs, result)) is not None:
            self.bind(result, value)
        elif next(tensors_in([result]), None) is not None:
            self.record(op, args, kwargs, result)
        return result

    def emit(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        """Run and record an op that the model did not call itself."""
        result = op(*args, **kwargs)
        self.record(op, args, kwargs, result)
        return result

    def record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if len(self.nodes) == MOST_NODES:
            raise Obstacle(f"runs more than {MOST_NODES:,} ops in a step, which is the limit for a graph,")
        call = call_of(op, args, kwargs, result, self.number)
        inputs = tuple(map(self.value, tensors_in((*args, *kwargs.values()))))
        outputs = tuple(self.add_value(x) for x, spec in zip(as_sequence(result), call.outputs, strict=True) if spec)
        draw = twin = None
        if draws(op, args, kwargs):
            draw = self._next_draw(schema.named_arguments(op, args, kwargs))
            first = self._draws.setdefault(draw, len(self.nodes))
            twin = first if first < len(self.nodes) and self.nodes[first].call == call else None
        elif (seed := replayed_draw(op, args, kwargs)) is not None:
            twin = self._producers[self.value(seed)]
        self._producers.update(dict.fromkeys(outputs, len(self.nodes)))
        self.lines.append("" if self.backward else where_running(sys._getframe()))
        self.nodes.append(Node(call, inputs, outputs, self._module(), self.backward, draw, twin))

    def _module(self) -> str:
        if self.backward and len(self.modules) == 1:
            return self._module_of.get(autograd.running_node_number(), "")
        self._module_of.setdefault(autograd.next_node_number() - 1, self.modules[-1])
        return self.modules[-1]

    def _next_draw(self, named: Mapping[str, Any]) -> int:
        if named.get("generator") is not None:
            raise Obstacle("draws from a generator of its own")
        draw = self.draw_count()
        torch.default_generator.manual_seed(FIRST_DRAW + draw + 1)
        return draw

    def draw_count(self) -> int:
        count = torch.default_generator.initial_seed() - FIRST_DRAW
        if not 0 <= count <= len(self._draws):
            raise Obstacle("seeds torch's generator")
        return count

    def _update_statistics(self, declared: Op, args: Sequence[Any], result: Any) -> None:
        for running in args[3:5]:
            source = self.producer(self.value(running))
            if not is_fake(running) or (source is not None and schema.is_view(source.call.op)):
                raise Obstacle(
                    "lets batch norm update running statistics that are a view, or not an attribute of a module"
                )
        for tensor, new in zip((*result, *args[3:5]), self.emit(declared, *args), strict=True):
            self.bind(tensor, self.value(new))
