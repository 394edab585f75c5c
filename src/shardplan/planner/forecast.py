"""Turning the chosen signatures into a `PlanSpec`, with the time and memory of the programs that they lower to."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardplan.ir.config import Config
from shardplan.ir.graph import Graph, GraphSharding
from shardplan.ir.plan import Forecast, PlanSpec
from shardplan.layout.machine import MachineSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import B, Layout, S, replicated
from shardplan.layout.shards import Shape
from shardplan.ops.registry import bind
from shardplan.planner.memory import forecast_memory
from shardplan.planner.pricing import Pricing, compressed_axes
from shardplan.planner.search import Answer
from shardplan.planner.sites import Role, Site
from shardplan.program.instructions import Compute, Convert, Instruction, Start
from shardplan.program.lowering import lower_step
from shardplan.program.passes import finalize
from shardplan.program.phases import ModuleRun, Phases, split_phases


class Cost(NamedTuple):
    """Seconds."""

    module: str
    compute: float
    communication: float


class Draft:
    """A signature for every site. What is dropped after the forward is still open."""

    def __init__(self, graph: Graph, sites: Sequence[Site], answer: Answer, pricing: Pricing) -> None:
        self._answer, self._pricing, config = answer, pricing, pricing.config
        chosen = list(zip(sites, answer.signatures, strict=True))
        layout_of = {value: layout for site, s in chosen for value, layout in zip(site.gives, s.outputs, strict=True)}
        self._ops = {site.index: (site, s) for site, s in chosen if site.role is Role.OP}
        self._parameters = [(site, s) for site, s in chosen if site.role is Role.PARAMETER]
        self._module_of = {value: node.module for node in graph.nodes for value in node.outputs}
        self._module_of |= {value: name.rpartition(".")[0] for name, value in graph.parameters.items()}
        self._op_seconds: dict[object, tuple[float, float]] = {}
        self.plan = PlanSpec(
            mesh=pricing.mesh,
            layouts={name: layout_of[value] for name, value in graph.parameters.items()},
            shapes={name: graph.values[value].shape for name, value in graph.parameters.items()},
            strategy=config.strategy,
            machine=pricing.machine,
            optimizer=config.optimizer,
            compressed={site.place: axes for site, s in chosen if (axes := compressed_axes(s))},
            choices={site.place: (site.call, s.choices) for site, s in chosen if site.role in (Role.OP, Role.OUTPUT)},
        )
        handed_over = {site.index: s.inputs[0] for site, s in chosen if site.role is Role.OUTPUT}
        outputs = [handed_over.get(position, layout_of[value]) for position, value in enumerate(graph.outputs)]
        inputs = {value: layout_of[value] for value in graph.inputs}
        sharding = GraphSharding({index: s for index, (_, s) in self._ops.items()}, inputs, outputs)
        self.step = lower_step(graph, sharding, pricing.mesh, pricing.machine, self.plan.compressed)

    def costs(self, instruction: Instruction) -> Iterator[Cost]:
        """One for an op, and one for each conversion in a collective."""
        action, module = instruction.effect, instruction.origin.module
        if isinstance(action, Start):
            for convert, source in zip(action.converts, instruction.inputs, strict=True):
                yield self._conversion(convert, self._module_of.get(source.value, ""))
        elif isinstance(action, Convert):
            yield self._conversion(action, module)
        elif instruction.origin.node is not None:
            site, signature = self._ops[instruction.origin.node]
            key = site.bound, signature, bool(site.saved)
            if key not in self._op_seconds:
                self._op_seconds[key] = self._pricing.compute(site, signature), self._pricing.exchange(site, signature)
            yield Cost(module, *self._op_seconds[key])

    def _conversion(self, convert: Convert, module: str) -> Cost:
        seconds = self._pricing.step(convert.step, convert.spec, convert.overlapped)
        return Cost(module, 0.0, seconds) if convert.step.kind.communicates else Cost(module, seconds, 0.0)

    def finish(self, regathered: Sequence[str] = (), recomputed: Sequence[ModuleRun] = ()) -> tuple[PlanSpec, Phases]:
        """Time and memory are counted without fusion, which a call may or may not get."""
        phases, pricing = split_phases(self.step, regathered, recomputed), self._pricing
        forward, backward = (
            finalize(each, pricing.mesh, pricing.machine.device) for each in (phases.forward, phases.backward)
        )
        instructions = (*forward.instructions, *backward.instructions)
        times: dict[str, tuple[float, float]] = {}
        for module, compute, communication in (cost for each in instructions for cost in self.costs(each)):
            before = times.get(module, (0.0, 0.0))
            times[module] = before[0] + compute, before[1] + communication
        exchanging = sum(pricing.exchange(*each) for each in self._parameters)
        memory = forecast_memory(self.step, phases, forward, backward, self.plan)
        forecast = Forecast(
            compute_time=sum(each[0] for each in times.values()),
            communication_time=exchanging + sum(each[1] for each in times.values()),
            optimizer_time=sum(pricing.compute(*each) for each in self._parameters),
            module_times=times,
            peak_memory=memory.peak,
            peak_at=memory.at,
            peak_parts=memory.parts,
            memory_curve=memory.curve,
            conversions=self._collectives(instructions),
            without_rule=self._without_rule(instructions),
            gap=self._answer.gap,
            by_turns=self._answer.by_turns,
        )
        dropped = {"regathered": tuple(regathered), "recomputed": tuple(recomputed)}
        return dataclasses.replace(self.plan, forecast=forecast, **dropped), phases  # type: ignore[arg-type]

    def _collectives(self, instructions: Sequence[Instruction]) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for action in (each.effect for each in instructions):
            if isinstance(action, Start):
                counts.update(convert.step.kind.value for convert in action.converts)
            elif isinstance(action, Compute):
                counts.update("exchange inside an op" for _ in bind(action.call).exchange_axes(action.signature))
        return dict(counts.most_common())

    def _without_rule(self, instructions: Sequence[Instruction]) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for each in instructions:
            if isinstance(each.effect, Compute):
                bound = bind(each.effect.call)
                if bound.inputs and bound.outputs and not bound.rule.pattern:
                    seconds[str(each.effect.call.op)] += next(self.costs(each)).compute
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def plan_without_graph(
    shapes: Mapping[str, Shape], pinned: Mapping[str, Layout], mesh: Mesh, machine: MachineSpec, config: Config
) -> PlanSpec:
    """A plan for a model without a graph: parameters are split along their longest dim if the strategy demands it."""

    def layout(shape: Shape) -> Layout:
        if config.strategy in ("zero", "tensor") and len(shape) >= 2:
            return (S(shape.index(max(shape))),) * mesh.ndim
        return replicated(mesh.ndim)

    layouts = {name: pinned.get(name) or layout(shape) for name, shape in shapes.items()}
    compressed = {}
    if config.compression and config.strategy != "replicate":  # With nothing to price, it is done as asked.
        large = (name for name, shape in shapes.items() if math.prod(shape) >= config.compression.min_numel)
        whole = {
            name: [axis for axis, n in enumerate(mesh.shape) if n > 1 and layouts[name][axis] is B] for name in large
        }
        compressed = {name: tuple(axes) for name, axes in whole.items() if axes}
    return PlanSpec(
        mesh=mesh, layouts=layouts, shapes=shapes, strategy=config.strategy, machine=machine, compressed=compressed
    )
