"""The graphs of one model, and their programs for each set of sizes.

A call is traced once for each state of the model and kind of arguments. When a size changes, it is traced once more
with that size as a symbol; from then on a new size only puts numbers into that graph. Nothing is ever solved again.
"""

from __future__ import annotations

import contextlib
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardplan.api.calls import autocast_state, module_facts
from shardplan.capture.trace import Capture, Dim, Input, Request, capture
from shardplan.comm.agreement import digest, require_same
from shardplan.core.collection import without_collection
from shardplan.core.errors import ShardplanError
from shardplan.core.graph import Graph, Placement
from shardplan.core.plan import Plan
from shardplan.core.sbp import replicated
from shardplan.planner.follow import follow
from shardplan.runtime.step import Step
from shardplan.tensor.global_tensor import GlobalTensor

T = TypeVar("T")

MOST_KINDS = 32
MOST_TRACES = 16
"""For one kind of call."""
MOST_SIZES = 64
"""For one trace."""
MOST_COMPILED = 4
"""Steps, each for one set of sizes. Compiling one more would take longer than it saves if sizes keep changing."""
_MOST_MISSES = 8
"""After this many traces in a row of which none was used twice, a kind of call runs op by op."""
_NEVER_REPEATS = "is passed a Python value that changes from call to call (pass it as a tensor)"
_SAME_GRAPH = (
    "The model must do the same on every rank: nothing that it reads, but for weights, may depend on the rank."
)


def _recent(cache: OrderedDict[Any, T], key: Any, make: Callable[[], T], limit: int) -> T:
    if key not in cache:
        cache[key] = make()
        if len(cache) > limit:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


@dataclass
class Trace:
    request: Request
    capture: Capture
    steps: OrderedDict[tuple[int, ...], Step] = field(default_factory=OrderedDict)
    others: dict[frozenset[int], Capture] = field(default_factory=dict)
    """The same forward, with backwards from other outputs."""

    def sizes(self, inputs: Sequence[Input]) -> tuple[int, ...] | None:
        """The value of each of the graph's symbols, or None if the graph does not hold for the shapes of `inputs`."""
        sizes = tuple(inputs[dims[0][0]].shape[dims[0][1]] for dims in self.capture.symbols)
        shapes = [list(each.shape) for each in self.request.inputs]
        for size, dims in zip(sizes, self.capture.symbols, strict=True):
            for position, dim in dims:
                shapes[position][dim] = size
        return sizes if shapes == [list(each.shape) for each in inputs] and self.capture.allows(sizes) else None

    @cached_property
    def digest(self) -> int:
        """Equal on ranks that have traced the same ops, each for its own device."""
        graph = self.capture.graph
        text = repr(graph and ([(node.call, node.inputs) for node in graph.nodes], graph.outputs, graph.gradients))
        return digest(re.sub(r", index=\d+\)| at 0x[0-9a-f]+", "", text))

    def is_current(self) -> bool:
        """Whether the model is as it was when this was traced."""
        held = (slot.get() for slot in self.capture.held)
        return self.capture.start() and all(
            isinstance(x, Tensor)
            and (x.shape, x.dtype, x.device, x.requires_grad) == (was.shape, was.dtype, was.device, was.requires_grad)
            for x, was in zip(held, self.capture.held_inputs, strict=True)
        )


class Found(NamedTuple):
    trace: Trace
    sizes: tuple[int, ...]


@dataclass
class _Kind:
    traces: list[Trace] = field(default_factory=list)
    dynamic: frozenset[Dim] = frozenset()
    seen: bool = False
    misses: int = 0
    cause: str = ""
    """Of the last miss."""


def _too_changeable(kind: _Kind) -> str:
    return f"depends on {kind.cause}, which changes from call to call"


def fingerprint(found: Found | str | None) -> int:
    """Equal on ranks that would run a call in the same way."""
    return hash((found.trace.digest, *found.sizes)) if isinstance(found, Found) else int(found is None)


class Steps:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], plan: Plan, device: torch.device, compiled: bool
    ) -> None:
        self._model, self._forward, self._plan, self._device = model, forward, plan, device
        self._kinds: OrderedDict[Any, _Kind] = OrderedDict()
        self._unused = 0
        """How many traces in a row have been made without one being used again."""
        self._to_compile = MOST_COMPILED * compiled
        self.tracing = False

    def _kind(self, request: Request, grad_enabled: bool) -> _Kind:
        key = (request.structure, tuple(each[1:] for each in request.inputs), grad_enabled, autocast_state())
        return _recent(self._kinds, key, _Kind, MOST_KINDS)

    def remember(self, request: Request, captured: Capture) -> None:
        self._kind(request, grad_enabled=True).traces.append(Trace(request, captured))

    def look_up(self, request: Request) -> Found | str | None:
        """The trace for a call, or why there can be none; or None if it has yet to be traced."""
        kind = self._kind(request, torch.is_grad_enabled())
        for trace in filter(Trace.is_current, kind.traces):
            if trace.capture.obstacle or (sizes := trace.sizes(request.inputs)) is not None:
                return trace.capture.obstacle or Found(trace, sizes)  # type: ignore[arg-type]
        if not kind.traces and self._unused >= _MOST_MISSES and not kind.seen:
            return _NEVER_REPEATS
        return None if kind.misses < _MOST_MISSES else _too_changeable(kind)

    def settle(self, request: Request, found: Found | str | None, alike: bool) -> Found | str:
        """What all ranks run, given what `look_up` has found, and whether it found the same on all."""
        kind = self._kind(request, torch.is_grad_enabled())
        if not alike:
            kind.traces.clear()
        elif found is not None:
            kind.seen = True
            if found not in (_too_changeable(kind), _NEVER_REPEATS):
                kind.misses = self._unused = 0
            return found
        found = self._trace(kind, request) if kind.misses < _MOST_MISSES else _too_changeable(kind)
        try:
            facts = {"the ops that the model runs": f"graph {fingerprint(found) % (1 << 32):08x}"}
            require_same(facts, _SAME_GRAPH, details=lambda: module_facts(self._model))
        except ShardplanError:
            vars(kind).update(vars(_Kind()))
            raise
        return found

    def _trace(self, kind: _Kind, request: Request) -> Found | str:
        for trace in filter(Trace.is_current, kind.traces):
            pairs = enumerate(zip(request.inputs, trace.request.inputs, strict=True))
            kind.dynamic |= {(i, dim) for i, (a, b) in pairs for dim, n in enumerate(a.shape) if n != b.shape[dim]}
        kind.cause = (kind.traces and kind.traces[0].capture.guard.what_changed()) or "a size"
        kind.misses += 1
        self._unused += 1
        trace = Trace(request := request._replace(dynamic=kind.dynamic), self._capture(request))
        if trace.capture.failure and request.dynamic:  # Not all code takes symbols for sizes.
            trace = Trace(request := request._replace(dynamic=frozenset()), self._capture(request))
        kind.traces = [trace, *kind.traces[: MOST_TRACES - 1]]
        trace.capture.start()
        sizes = tuple(request.inputs[position].shape[dim] for (position, dim), *_ in trace.capture.symbols)
        return trace.capture.obstacle or Found(trace, sizes)

    def _capture(self, request: Request) -> Capture:
        self.tracing = True
        try:
            grad_enabled = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
                return capture(self._model, self._forward, request)
        finally:
            self.tracing = False

    def step(self, trace: Trace, sizes: tuple[int, ...]) -> Step:
        @without_collection()
        def lower() -> Step:
            graph, placement = self._place(trace.capture, sizes)
            modes = [(module, module.training) for module in self._model.modules()]
            other = partial(self._other_backward, trace, sizes, placement, modes, autocast_state())
            self._to_compile -= 1
            return Step(graph, placement, self._plan, self._device, other, self._to_compile >= 0)

        return _recent(trace.steps, sizes, lower, MOST_SIZES)

    def _place(
        self, captured: Capture, sizes: tuple[int, ...], forward: Placement | None = None
    ) -> tuple[Graph, Placement]:
        assert captured.graph is not None
        graph = captured.graph.at(sizes) if sizes else captured.graph
        if forward is not None:
            return graph, follow(self._plan, graph, forward.parameters, forward)
        held = (slot.get() for slot in captured.held)
        layouts = [x.sbp if isinstance(x, GlobalTensor) else replicated(self._plan.mesh.ndim) for x in held]
        return graph, follow(self._plan, graph, dict(zip(graph.parameters, layouts, strict=False)))

    def _other_backward(
        self,
        trace: Trace,
        sizes: tuple[int, ...],
        forward: Placement,
        modes: Sequence[tuple[nn.Module, bool]],
        autocast: Sequence[tuple[str, torch.dtype]],
        positions: frozenset[int],
    ) -> tuple[Graph, Placement]:
        if positions not in trace.others or not trace.others[positions].allows(sizes):
            with _as_in_forward(modes, autocast):
                again = self._capture(
                    trace.request._replace(
                        differentiated=positions,
                        held=tuple(zip(trace.capture.held, trace.capture.held_inputs, strict=True)),
                    )
                )
            if again.obstacle or not again.allows(sizes) or again.forward_ops() != trace.capture.forward_ops():
                raise ShardplanError(
                    "This backward starts from other outputs than the planned one, and could not be traced: the "
                    f"model {again.obstacle or 'has changed since the forward'}. Run the backward before changing the "
                    "model, or call type(model).forward(model, ...), which runs op by op."
                )
            trace.others[positions] = again
        return self._place(trace.others[positions], sizes, forward)


@contextlib.contextmanager
def _as_in_forward(
    modes: Sequence[tuple[nn.Module, bool]], autocast: Sequence[tuple[str, torch.dtype]]
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for kind in {kind for kind, _ in (*autocast, *autocast_state())}:
            stack.enter_context(torch.autocast(kind, dict(autocast).get(kind), enabled=kind in dict(autocast)))
        for module, training in modes:
            stack.callback(setattr, module, "training", module.training)
            module.training = training
        yield
