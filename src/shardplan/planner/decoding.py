"""The plan for the steps of a generation, whose weights may lie otherwise than they do for training."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from shardplan.ir.config import Config
from shardplan.ir.graph import Graph
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import Layout
from shardplan.planner.forecast import draft_of
from shardplan.planner.pricing import Pricing
from shardplan.planner.search import Search
from shardplan.planner.sites import Site, sites_of

_GROWTH = 4.0
"""Ops count so many times: the graph is a first step, whose cache is short, and no weight is in a processor's cache."""


def decoding_plan(known: PlanSpec, graph: Graph, pinned: Mapping[str, Layout]) -> PlanSpec:
    """`known`, with the fastest layouts and choices for one more graph.

    Its global arguments of over two dims are the cache. It stays as a step leaves it, so its layouts are free too.
    """
    cache = {value: f"<cache {value}>" for value in graph.layouts if graph.values[value].ndim > 2}
    free = dataclasses.replace(
        graph,
        parameters={**graph.parameters, **{name: value for value, name in cache.items()}},
        arguments=[value for value in graph.arguments if value not in cache],
        layouts={},
    )
    sites, pricing = sites_of(free), Pricing(known.mesh, known.machine, Config(computation_cost_ratio=_GROWTH), None)
    found = draft_of(free, sites, Search(free, sites, pricing, pinned, _growing(sites, cache)).run(0.0), pricing).plan
    return dataclasses.replace(
        known,
        layouts={**known.layouts, **{name: found.layouts[name] for name in graph.parameters}},
        shapes={**known.shapes, **{name: found.shapes[name] for name in graph.parameters}},
        choices={**known.choices, **found.choices},
    )


def _growing(sites: Sequence[Site], cache: Iterable[int]) -> set[int]:
    """The cache, and what is made of all of it on the way to a product. Moving those would cost more at every step."""
    found = set(cache)
    for site in (site for site in sites if not site.bound.is_product):
        sizes = [spec.numel for value, spec in zip(site.takes, site.bound.inputs, strict=False) if value in found]
        outputs = zip(site.gives, site.bound.outputs, strict=True)
        found.update(value for value, spec in outputs if sizes and spec.numel >= max(sizes))
    return found
