"""Keeping the memory limit in calls that are unlike the example: a larger batch, or gradients that are accumulated."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from typing import NamedTuple

from shardplan.errors import NoPlanFits
from shardplan.executor.step import Target
from shardplan.host.memory import RETURNED_EVERY
from shardplan.ir.config import Config
from shardplan.ir.plan import PlanSpec
from shardplan.planner.forecast import Draft
from shardplan.planner.memory import resting_bytes
from shardplan.planner.pricing import Pricing
from shardplan.planner.savings import fitted
from shardplan.planner.sites import sites_of
from shardplan.program.lowering import LoweredStep
from shardplan.units import size_at_least, size_text

_log = logging.getLogger(__name__)

_SLACK = 1.03
"""A call's graph differs a little from the example's, and a forecast errs by more on the safe side."""


class Fit(NamedTuple):
    plan: PlanSpec
    """With the slices and the recomputation for one graph."""
    growth: float
    """The factor by which its tensors may grow within the limit."""
    room: float = math.inf
    """The bytes of the limit that it leaves."""


def fit(step: LoweredStep, plan: PlanSpec, target: Target, deferrable: Collection[int], accumulates: bool) -> Fit:
    """Under no limit but the machine's, a call that can't fit is tried as it is."""
    limit = target.limit
    most, graph = limit or plan.memory_limit, step.graph
    if not most:
        return Fit(plan, math.inf)
    everything = sum(spec.numel * spec.dtype.itemsize for spec in graph.values)
    if (growth := (most - plan.forecast.peak_memory) / max(2 * everything, 1)) >= 1:
        return Fit(plan, (growth + 1) / 2, most - plan.forecast.peak_memory)
    pricing = Pricing(plan.mesh, plan.machine, Config(optimizer=plan.optimizer), RETURNED_EVERY if limit else None)
    draft = Draft(plan, step, sites_of(graph), pricing, deferrable, accumulates)
    found = fitted(draft, most, target.keeps_microbatches)
    forecast = found.forecast
    if forecast.peak_memory <= most * _SLACK:
        resting = min(resting_bytes(step, plan), forecast.peak_memory - 1)
        _log.info("a call needs %s, in %d microbatch(es)", size_text(forecast.peak_memory), found.microbatches)
        growth = max(1.0, (most - target.most_kept - resting) / (forecast.peak_memory - resting))
        return Fit(found, growth, most - forecast.peak_memory)
    if limit is None:
        return Fit(plan, math.inf)
    held = ", beside the gradients that it adds to" if accumulates else ""
    raise NoPlanFits(
        f"This call needs {size_text(forecast.peak_memory)} a rank at {forecast.peak_at}{held}, however it is sliced, "
        f"and memory_limit is {size_text(limit)}. Pass a smaller batch; or parallelize with this one as the example, "
        f'or with memory_limit="{size_at_least(forecast.peak_memory)}".'
    )
