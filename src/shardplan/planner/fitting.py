"""The fastest plan that fits the memory limit.

A limit as a constraint ruins the integer program's relaxation. Instead, memory gets a price in seconds a byte, which is
raised until a plan fits. At each price, a plan that is still too large drops what it saves for the backward, cheapest
first. Whether it fits is always decided by walking its programs, never by the prices.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from shardplan.host.gc_pause import gc_paused
from shardplan.ir.graph import Graph
from shardplan.ir.names import blocks_around, modules_around
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import Layout
from shardplan.planner.forecast import Draft
from shardplan.planner.memory import sizer
from shardplan.planner.pricing import Pricing
from shardplan.planner.search import Search
from shardplan.planner.sites import sites_of
from shardplan.program.phases import ModuleRun, Phases, Reason, split_phases

_PRICES = (0.03, 0.2, 1.0, 5.0, 30.0, 1e4)
"""In step times for all of the memory, both of the fastest plan."""
_REFINEMENTS = 2
_CLOSE = 1.02


@gc_paused()
def fastest_plan(graph: Graph, pricing: Pricing, pinned: Mapping[str, Layout], memory_limit: int | None) -> PlanSpec:
    """If no plan fits the limit, this is the smallest that was found."""
    sites, limit = sites_of(graph), memory_limit or math.inf
    search = Search(graph, sites, pricing, pinned)
    tried: dict[object, PlanSpec] = {}

    least_time = math.inf  # Of the plan without a limit.

    def at(price: float, price_transients: bool = False) -> PlanSpec:
        nonlocal least_time
        answer = search.run(price, price_transients)
        if (key := tuple(s.choices for s in answer.signatures)) not in tried:
            draft = Draft(graph, sites, answer, pricing)
            plan, phases = draft.finish()
            least_time = min(least_time, plan.forecast.step_time)
            found = plan if plan.forecast.peak_memory <= limit else _within(draft, plan, phases, limit)
            tried[key] = dataclasses.replace(found, memory_limit=memory_limit)
        return tried[key]

    def rank(price: float) -> tuple[float, float]:
        return max(plans[price].forecast.peak_memory, limit), plans[price].forecast.step_time

    def is_good_enough(plan: PlanSpec) -> bool:
        return plan.forecast.peak_memory <= limit and plan.forecast.step_time <= _CLOSE * least_time

    plans = {0.0: at(0.0)}
    unit = (least_time or 1e-6) / max(plans[0.0].forecast.peak_memory, 1)
    for price in _PRICES:
        best, last = plans[min(plans, key=rank)], plans[max(plans)]
        fits_outright = last.forecast.peak_memory <= limit and not last.recomputed and not last.regathered
        if (
            is_good_enough(best)
            or fits_outright
            or (best.forecast.peak_memory <= limit and last.forecast.step_time > _CLOSE * best.forecast.step_time)
        ):
            break
        plans[price] = at(price * unit)
    for _ in range(_REFINEMENTS):  # A slightly lower price than the best one's may do as well, and be faster.
        high = min(plans, key=rank)
        if high and plans[high].forecast.peak_memory <= limit and not is_good_enough(plans[high]):
            middle = math.sqrt(high * (max(each for each in plans if each < high) or high / 25))
            plans[middle] = at(middle * unit)
    if (
        plans[min(plans, key=rank)].forecast.peak_memory > limit
    ):  # The peak may be one of weights and gradients under way.
        plans[math.inf] = at(_PRICES[-1] * unit, price_transients=True)
    return plans[min(plans, key=rank)]


def _within(draft: Draft, plan: PlanSpec, phases: Phases, limit: float) -> PlanSpec:
    """A plan that is too large, with as little dropped as makes it fit, or else with whatever makes it smallest."""
    savings, plans = _savings(draft, phases), [plan]
    taken: list[Reason] = []
    while savings and plan.forecast.peak_memory > limit:
        # At least half as many again each time, as a saving may miss the peak.
        excess, least = plan.forecast.peak_memory - limit, len(taken) * 3 // 2 * (len(plans) > 2)
        while savings and (excess > 0 or len(taken) < least):
            taken.append((saving := savings.pop())[0])
            excess -= saving[1]
        order = {name: index for index, name in enumerate(plan.layouts)}
        regathered = sorted((each for each in taken if isinstance(each, str)), key=order.__getitem__)
        plans.append(plan := draft.finish(regathered, [each for each in taken if isinstance(each, tuple)])[0])
    return min(plans, key=lambda each: each.forecast.peak_memory)


def _savings(draft: Draft, phases: Phases) -> list[tuple[Reason, int]]:
    """What could be dropped, and the bytes that this frees, with the least time a byte last."""
    graph, size = draft.step.graph, sizer(draft.step)
    everything = split_phases(draft.step, list(graph.parameters), _runs(graph))
    freed, seconds = Counter[Reason](), defaultdict[Reason, float](float)
    for memory in dict.fromkeys(map(phases.forward.owner, phases.saved)):
        if memory in everything.dropped and memory not in phases.inputs:
            freed[everything.dropped[memory]] += size(memory)
    for each in everything.backward.instructions:
        if each.origin.forward and (reason := everything.dropped.get(each.outputs[0])):
            seconds[reason] += sum(cost.compute + cost.communication for cost in draft.costs(each))
    # Of equal ones the earliest goes first: the backward reaches it when the least else is held.
    position = {reason: index for index, reason in enumerate(dict.fromkeys(everything.dropped.values()))}
    return sorted(
        (+freed).items(), key=lambda x: (float(f"{seconds.get(x[0], 0) / x[1]:.2g}"), position[x[0]]), reverse=True
    )


def _runs(graph: Graph) -> list[ModuleRun]:
    """Each numbered block, or else each child of the model. Of n that are single layers, √n at a time."""
    modules = dict.fromkeys(node.module for _, node in graph.live_nodes() if node.module and not node.backward)
    blocks: dict[str, list[str]] = {}
    for module in modules:
        blocks.setdefault(next(iter(blocks_around(module)), module), []).append(module)
    # A model that has a few stages of many blocks each is cut at those blocks.
    for name, inside in list(blocks.items()):
        inner = {block: [module] for module in inside if (block := _inner_block(module))}
        if len(inner) > 1:
            del blocks[name]
            blocks.update(inner)
    outer = {each for name in blocks for each in modules_around(name)}
    layers = [name for name, inside in blocks.items() if inside == [name] and name not in outer]
    step = max(2, math.isqrt(len(layers)))
    runs: list[ModuleRun] = [(name,) for name, inside in blocks.items() if inside != [name] and name not in outer]
    return runs + [tuple(layers[first : first + step]) for first in range(0, len(layers), step)]


def _inner_block(module: str) -> str | None:
    """The second block that a module is in, if it lies at least two levels below that."""
    blocks = blocks_around(module)
    return blocks[1] if len(blocks) > 1 and module.count(".") >= blocks[1].count(".") + 2 else None
