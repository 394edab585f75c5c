"""The calls inside `generate()`, which have a plan of their own.

A step on a few tokens reads every weight for little arithmetic, so its best layouts are seldom those of training. The
weights that differ are moved when a generation first reads them, and those copies go when it ends.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan._torch import autograd
from shardplan.capture import stitch
from shardplan.capture.tape import Source, Tape
from shardplan.comm.agreement import broadcast_object, failing_together, require_same
from shardplan.eager.aliasing import watch
from shardplan.engine.steps import Steps
from shardplan.engine.template import working
from shardplan.ir.graph import Graph
from shardplan.ir.plan import PlanSpec
from shardplan.layout.rule import shard_bytes
from shardplan.layout.sbp import Layout
from shardplan.planner.decoding import decoding_plan


class _Copy(NamedTuple):
    weight: Tensor
    version: int
    has_changed: Callable[[], bool]
    moved: Tensor


class Generation:
    def __init__(self, training: Steps) -> None:
        plan = training.plan
        self._training, self._job = training, training.job_mesh.job
        self._room = (plan.memory_limit or plan.machine.memory or math.inf) - plan.forecast.peak_memory
        """The bytes that are left for copies."""
        self._is_possible = not plan.offloaded and (
            plan.stages == 1 or self._room > plan.forecast.peak_memory * plan.stages
        )
        self.steps = self._steps_under(PlanSpec(mesh=plan.mesh, layouts={}, shapes={}, machine=plan.machine))
        self._called: set[str] | None = None
        """During a generation, the modules that it has called."""
        self._copies: dict[int, _Copy] = {}

    def _steps_under(self, plan: PlanSpec) -> Steps:
        target = self._training.target._replace(limit=None, habits=None, replayed=False)
        return Steps(plan, target, self._training.library, self._training.in_backward, reads_outputs=False)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer = self._called
        self._called = set() if outer is None else outer
        try:
            yield
        finally:
            self._called = outer
            if outer is None:
                self._copies = {}

    def takes_call_of(self, module: str) -> bool:
        """Until there is a plan, a module's first call is left out: it reads the prompt, and is unlike the rest."""
        if self._called is None or torch.is_grad_enabled() or not self._is_possible:
            return False
        is_later = module in self._called
        self._called.add(module)
        return is_later or bool(self.steps.plan.layouts)

    def with_layouts(self, tape: Tape) -> Tape:
        """As if the weights lay as a generation wants them. All ranks must call this."""
        shapes = self.steps.plan.shapes
        if any(source.name and shapes.get(source.name) != source.meta.spec.shape for source in tape.sources):
            self._extend_plan(tape)
        layouts = self.steps.plan.layouts
        return tape._replace(
            sources=tuple([Source(x.value, x.meta, layouts[x.name], x.name) if x.name else x for x in tape.sources])
        )

    def moved(self, sources: Sequence[Source], tensors: Sequence[Any]) -> list[Tensor]:
        return [
            self._copy(x, source.layout) if source.name and x.sbp != source.layout else x
            for source, x in zip(sources, tensors, strict=True)
        ]

    def _copy(self, weight: Any, layout: Layout | None) -> Tensor:
        known, version = self._copies.get(id(weight)), autograd.version(weight)
        if known is None or known.version != version or known.has_changed():
            known = self._copies[id(weight)] = _Copy(weight, version, watch(weight), weight.detach().to_global(layout))
        return known.moved

    def _extend_plan(self, tape: Tape) -> None:
        require_same(
            self._job, {"the call": "a new kind of step of generate()"}, "Every rank must call generate alike."
        )
        found: Any = None
        with working(self._job, tape), failing_together(self._job, "Planning generate()", alone=True):
            if self._job.rank == 0:
                graph = stitch.stitch(tape, stitch.Backward(frozenset())).graph
                found = self._search(graph, {x.name: x.layout for x in tape.sources if x.name and x.layout})
        plan, self._room = broadcast_object(self._job, found)
        self.steps = self._steps_under(plan)

    def _search(self, graph: Graph, at_rest: dict[str, Layout]) -> tuple[PlanSpec, float]:
        """With the room that it leaves. If there is none for copies, the new weights are used as they lie."""
        known, specs = self.steps.plan, {name: graph.values[value] for name, value in graph.parameters.items()}
        settled = {name: known.layouts[name] for name, spec in specs.items() if known.shapes.get(name) == spec.shape}
        plan = decoding_plan(known, graph, settled)
        moved = (name for name in specs if name not in settled and plan.layouts[name] != at_rest[name])
        size = sum(shard_bytes(specs[name], plan.layouts[name], plan.mesh) for name in moved)
        if size <= self._room or self._training.plan.stages > 1:
            return plan, self._room - size
        return decoding_plan(known, graph, at_rest | settled), self._room
