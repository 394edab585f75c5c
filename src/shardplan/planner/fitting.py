"""The fastest plan that fits the memory limit.

A limit as a constraint ruins the integer program's relaxation. Instead, memory gets a price in seconds a byte, which is
raised until a plan fits. At each price, a plan that is still too large is sliced, or drops what it saves for the
backward. Whether it fits is always decided by walking its programs, never by the prices.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from shardplan.host.gc_pause import gc_paused
from shardplan.ir.graph import Graph
from shardplan.ir.plan import Forecast, PlanSpec
from shardplan.ir.strategies import has_stages
from shardplan.layout.sbp import Layout
from shardplan.planner.cuts import in_stages
from shardplan.planner.forecast import Draft, draft_of
from shardplan.planner.memory import resting_bytes
from shardplan.planner.pricing import Pricing
from shardplan.planner.savings import CLOSE, fitted
from shardplan.planner.search import Search
from shardplan.planner.sites import sites_of

_PRICES = (0.03, 0.2, 1.0, 5.0, 30.0, 1e4)
"""In step times for all of the memory, both of the fastest plan."""
_REFINEMENTS = 2
_ALIKE = 0.99
"""Signatures from a higher price that save less memory than this are not worth fitting."""
_ALIKE_IN_HELD = 0.9
"""Likewise for a large graph, where that is told without walking its programs."""


@gc_paused()
def fastest_plan(
    graph: Graph,
    pricing: Pricing,
    pinned: Mapping[str, Layout],
    memory_limit: int | None,
    saved: PlanSpec | None = None,
    to_beat: float = math.inf,
) -> PlanSpec:
    """If no plan fits the limit, this is the smallest that was found. It keeps the stages of a `saved` one.

    It gives up with any plan once it sees that stages can't beat `to_beat` seconds.
    """
    sites, limit = sites_of(graph), memory_limit or math.inf
    search = Search(graph, sites, pricing, pinned)
    tried: dict[object, PlanSpec] = {}
    drafts: dict[int, Draft] = {}
    """By the memory that they came to."""
    keeps_microbatches = pricing.config.microbatches is not None
    fit: dict[tuple[int, int], PlanSpec] = {}
    """By the peak and the resting bytes that they had before they were made to fit."""
    fitting: dict[int, PlanSpec] = {}
    """Of a large graph, by the bytes that their signatures hold."""
    stage_count = pricing.mesh.shape[0] if has_stages(pricing.config.strategy, pricing.mesh) else 1
    is_large = graph.is_large
    least_time = math.inf  # Of the plan without a limit.

    def at(price: float, price_transients: bool = False) -> PlanSpec:
        nonlocal least_time
        answer = search.run(price, price_transients)
        found: PlanSpec | None
        for held, found in fitting.items():
            if answer.held > _ALIKE_IN_HELD * held:
                return found
        if (key := tuple(s.choices for s in answer.signatures)) not in tried:
            draft = draft_of(graph, sites, answer, pricing)
            resting = resting_bytes(draft.step, draft.plan)
            if resting > limit * stage_count and not price_transients and is_large:
                least_time = min(least_time, draft.rough_seconds / stage_count)
                return dataclasses.replace(draft.plan, forecast=Forecast(peak_memory=resting + answer.held))
            if saved and saved.stage_modules:
                stages = {"layouts": {**draft.plan.layouts, **pinned}, "stage_modules": saved.stage_modules}
                count = pricing.config.microbatches or saved.microbatches
                draft = draft.under(dataclasses.replace(draft.plan, microbatches=count, **stages))  # type: ignore[arg-type]
            elif stage_count > 1:
                found = dataclasses.replace(
                    in_stages(draft, limit, keeps_microbatches, to_beat), memory_limit=memory_limit
                )
                least_time = min(least_time, found.forecast.step_time)
                if is_large and found.forecast.peak_memory <= limit:
                    fitting[answer.held] = found
                return tried.setdefault(key, found)
            forecast = draft.finish(draft.plan).forecast
            least_time = min(least_time, forecast.step_time)
            sizes = forecast.peak_memory, resting
            alike = (plan for (peak, resting), plan in fit.items() if min(sizes[0] / peak, sizes[1] / resting) > _ALIKE)
            if forecast.peak_memory <= limit or (found := next(alike, None)) is None:
                found = fitted(draft, limit, keeps_microbatches)
            drafts[found.forecast.peak_memory] = draft
            tried[key] = dataclasses.replace(found, memory_limit=memory_limit)
            if found.forecast.peak_memory <= limit and all(sizes):
                fit.setdefault(sizes, found)
                if is_large:
                    fitting[answer.held] = tried[key]
        return tried[key]

    def rank(price: float) -> tuple[float, float]:
        return max(plans[price].forecast.peak_memory, limit), plans[price].forecast.step_time

    def is_good_enough(plan: PlanSpec) -> bool:
        return plan.forecast.peak_memory <= limit and plan.forecast.step_time <= CLOSE * least_time

    plans = {0.0: at(0.0)}
    if least_time > to_beat:
        return plans[0.0]
    unit = (least_time or 1e-6) / max(plans[0.0].forecast.peak_memory, 1)
    for price in _PRICES[1::2] if is_large else _PRICES:
        best, last = plans[min(plans, key=rank)], plans[max(plans)]
        fits_outright = last.forecast.peak_memory <= limit and not _saves(last, pricing)
        if (
            is_good_enough(best)
            or fits_outright
            or (best.forecast.peak_memory <= limit and last.forecast.step_time > CLOSE * best.forecast.step_time)
        ):
            break
        plans[price] = at(price * unit)
        if plans[price].forecast.step_time > to_beat:
            return min(plans.values(), key=lambda each: (each.forecast.peak_memory > limit, each.forecast.step_time))
    # A slightly lower price than the best one's may do as well, and be faster.
    for _ in range(0 if is_large else _REFINEMENTS):
        high = min(plans, key=rank)
        if high and plans[high].forecast.peak_memory <= limit and not is_good_enough(plans[high]):
            middle = math.sqrt(high * (max(each for each in plans if each < high) or high / 25))
            plans[middle] = at(middle * unit)
    if (
        plans[min(plans, key=rank)].forecast.peak_memory > limit
    ):  # The peak may be one of weights and gradients under way.
        plans[math.inf] = at(_PRICES[-1] * unit, price_transients=True)
    best = plans[min(plans, key=rank)]
    for draft in drafts[min(drafts)].offloading() if best.forecast.peak_memory > limit and drafts else ():
        if best.forecast.peak_memory > limit:
            found = dataclasses.replace(fitted(draft, limit, keeps_microbatches), memory_limit=memory_limit)
            best = min(best, found, key=lambda each: each.forecast.peak_memory)
    return best


def _saves(plan: PlanSpec, pricing: Pricing) -> bool:
    is_sliced = plan.slice_bytes or plan.microbatches != (pricing.config.microbatches or 1)
    return bool(is_sliced or plan.regathered or plan.recomputed or plan.recomputed_ops)
