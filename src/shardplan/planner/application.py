"""Applying a plan to a graph without solving: to the graph that it was made for, or to another call of the same model.

Every signature is right, so a poor choice here costs only time. All ranks make the same choices.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache

from shardplan.ir.graph import Graph, GraphSharding
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import Layout, replicated, unplaced
from shardplan.layout.signatures import BoundRule, Choice, Signature, Split
from shardplan.planner.options import options_for, useful_splits
from shardplan.planner.sites import Role, sites_of


def apply_plan(
    plan: PlanSpec, graph: Graph, inputs: Mapping[int, Layout], forward: GraphSharding | None = None
) -> GraphSharding:
    """`inputs` has the layouts of those that are not whole on every rank.

    With `forward`, which is for a graph with the same forward, only the backward is left to choose.
    """
    mesh, sites = plan.mesh, sites_of(graph)
    given = dict.fromkeys(graph.inputs, replicated(mesh.ndim)) | dict(inputs)
    layout_of = {value: unplaced(layout) for value, layout in given.items()}
    splits = cache(lambda: useful_splits(graph, sites, {}))
    signatures: dict[int, Signature] = {}
    outputs: dict[int, Layout] = {}
    cheapest: dict[tuple[object, ...], Signature] = {}
    for number, site in enumerate(sites):
        if site.role in (Role.PARAMETER, Role.INPUT):
            continue
        bound, layouts = site.bound, [layout_of[value] for value in site.takes]
        call, planned = plan.choices.get(site.place, (None, None))
        same_rng_as = graph.nodes[site.index].same_rng_as if site.role is Role.OP else None
        signature = site.pin
        if signature is None and forward and site.role is Role.OP and not graph.nodes[site.index].backward:
            signature = forward.signatures.get(site.index)
        if signature is None and same_rng_as in signatures:
            signature = bound.signature(signatures[same_rng_as].choices, mesh)
        if signature is None and planned is not None:
            if call != site.call or not all(map(bound.allows, planned)):
                planned = tuple(
                    _adapt(c, bound, bound.choices_at_hand(layouts, a), splits()[number]) for a, c in enumerate(planned)
                )
            signature = bound.signature(planned, mesh)
        if signature is None:
            if (key := (bound, *layouts)) not in cheapest:
                options = [[*bound.choices_at_hand(layouts, axis), None] for axis in range(mesh.ndim)]
                cheapest[key] = bound.cheapest(layouts, options, mesh, plan.machine)
            signature = cheapest[key]
        layout_of.update(zip(site.gives, signature.outputs, strict=True))
        if site.role is Role.OP:
            signatures[site.index] = signature
        else:
            outputs[site.index] = signature.inputs[0]
    handed_over = [outputs.get(position, layout_of[value]) for position, value in enumerate(graph.outputs)]
    return GraphSharding(signatures, given, handed_over)


def by_rows(plan: PlanSpec, graph: Graph) -> PlanSpec:
    """With the same layouts, but with each op that has the batch's rows split by them."""
    sites, skipped = sites_of(graph), bool(plan.stage_modules)
    choices = {
        site.place: (site.call, (None,) * skipped + (options[0],) * (plan.mesh.ndim - skipped))
        for site, options in zip(sites, options_for(graph, sites, "data", {}), strict=True)
        if site.role is Role.OP and len(options) == 1
    }
    return dataclasses.replace(plan, choices=choices)


def _adapt(choice: Choice, bound: BoundRule, at_hand: Sequence[Choice], useful: Sequence[Split]) -> Choice:
    """The choice that means, at this call's sizes, what `choice` meant at the planned ones."""
    if not isinstance(choice, Split):
        return choice if bound.allows(choice) else None

    def likeness(split: Split) -> tuple[bool, ...]:
        return (
            (split.outer > 1) == (choice.outer > 1),
            split in at_hand,
            split == choice,
            (split.inner > 1) == (choice.inner > 1),
        )

    same = [
        each
        for each in (*at_hand, *useful, Split(choice.factor))
        if isinstance(each, Split) and each.factor == choice.factor
    ]
    return max(filter(bound.allows, same), key=likeness, default=None)
