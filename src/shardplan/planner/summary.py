"""Turning the chosen signatures into a `Plan`, with the time and memory of the programs that they lower to."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from shardplan.core.config import Config
from shardplan.core.graph import Graph, Placement
from shardplan.core.machine import Machine
from shardplan.core.mesh import Mesh
from shardplan.core.plan import Plan
from shardplan.core.sbp import B, Layout, S, replicated
from shardplan.core.shards import Shape
from shardplan.planner.memory import memory_of
from shardplan.planner.options import weights
from shardplan.planner.pricing import Pricing, compressed_axes
from shardplan.planner.search import Answer
from shardplan.planner.sites import Role, Site
from shardplan.program.lowering import Instruction, Lowering
from shardplan.program.phases import Phases, Run


class Draft:
    """A signature for every site. What is dropped after the forward is still open."""

    def __init__(self, graph: Graph, sites: Sequence[Site], answer: Answer, pricing: Pricing) -> None:
        self.graph, self._sites, self._pricing, config = graph, sites, pricing, pricing.config
        chosen = list(zip(sites, answer.signatures, strict=True))
        lies = {value: layout for site, s in chosen for value, layout in zip(site.gives, s.outputs, strict=True)}
        self._ops = {site.index: (site, s) for site, s in chosen if site.role is Role.OP}
        handed_over = {site.index: s.inputs[0] for site, s in chosen if site.role is Role.OUTPUT}
        self.plan = Plan(
            mesh=pricing.mesh,
            layouts={name: lies[value] for name, value in graph.parameters.items()},
            shapes={name: graph.values[value].shape for name, value in graph.parameters.items()},
            strategy=config.strategy,
            machine=pricing.machine,
            optimizer=config.optimizer,
            optimizer_time=sum(pricing.compute(site, s) for site, s in chosen if site.role is Role.PARAMETER),
            communication_time=sum(pricing.exchange(site, s) for site, s in chosen if site.role is Role.PARAMETER),
            compressed={site.place: axes for site, s in chosen if (axes := compressed_axes(s))},
            gap=answer.gap,
            by_turns=answer.by_turns,
            choices={site.place: (site.call, s.choices) for site, s in chosen if site.role in (Role.OP, Role.OUTPUT)},
        )
        outputs = [handed_over.get(position, lies[value]) for position, value in enumerate(graph.outputs)]
        inputs = {value: lies[value] for value in graph.inputs}
        placement = Placement({index: s for index, (_, s) in self._ops.items()}, inputs, outputs)
        self.lowering = Lowering(graph, placement, self.plan)

    @cached_property
    def seconds(self) -> dict[Instruction, tuple[float, float]]:
        """Of compute and of communication."""
        pricing, from_weights, found, by_call = self._pricing, weights(self.graph, self._sites), {}, {}
        for each in self.lowering.instructions:
            if each.step:
                hidden = each.final or each.inputs[0][0] in from_weights  # type: ignore[index]
                found[each] = (0.0, pricing.step(each.step, hidden)) if each.transfer else (each.step.time, 0.0)
            elif each.node is None:
                found[each] = 0.0, 0.0
            else:
                site, signature = self._ops[each.node]
                if (key := (site.bound, signature, bool(site.saved))) not in by_call:
                    by_call[key] = pricing.compute(site, signature), pricing.exchange(site, signature)
                found[each] = by_call[key]
        return found

    def finish(self, regathered: Sequence[str] = (), recomputed: Sequence[Run] = ()) -> tuple[Plan, Phases]:
        phases = Phases(self.graph, self.lowering, regathered, recomputed)
        times: dict[str, tuple[float, float]] = {}
        without_rule: dict[str, float] = defaultdict(float)
        conversions: Counter[str] = Counter()
        for each in (*phases.forward.unscheduled, *phases.backward.unscheduled):
            (compute, communication), before = self.seconds[each], times.get(each.module, (0.0, 0.0))
            times[each.module] = before[0] + compute, before[1] + communication
            if each.transfer:
                conversions[each.transfer.kind.value] += 1
            elif each.node is not None:
                site, signature = self._ops[each.node]
                conversions.update(["exchange inside an op"] * len(site.bound.exchange_axes(signature)))
                if site.takes and site.gives and not site.bound.rule.pattern:
                    without_rule[str(self.graph.nodes[each.node].call.op)] += compute
        memory = memory_of(self.graph, self.lowering, phases, self.plan)
        plan = dataclasses.replace(
            self.plan,
            regathered=tuple(regathered),
            recomputed=tuple(recomputed),
            compute_time=sum(each[0] for each in times.values()),
            communication_time=self.plan.communication_time + sum(each[1] for each in times.values()),
            module_times=times,
            peak_memory=memory.peak,
            peak_at=memory.at,
            peak_parts=memory.parts,
            memory_curve=memory.curve,
            conversions=dict(conversions.most_common()),
            without_rule=dict(sorted(without_rule.items(), key=lambda item: -item[1])),
        )
        return plan, phases


def plan_blind(
    shapes: Mapping[str, Shape], pinned: Mapping[str, Layout], mesh: Mesh, machine: Machine, config: Config
) -> Plan:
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
    return Plan(
        mesh=mesh, layouts=layouts, shapes=shapes, strategy=config.strategy, machine=machine, compressed=compressed
    )
