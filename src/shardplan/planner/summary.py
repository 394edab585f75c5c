"""What a plan is for, and how it splits that, in the words that people use for their jobs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardplan._torch import schema
from shardplan.ir.graph import Graph
from shardplan.ir.plan import PlanSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import S
from shardplan.layout.signatures import Signature, Split
from shardplan.planner.options import weights
from shardplan.planner.sites import Role, Site

_ATTENTION = {"b": "batch", "h": "heads", "q": "sequence"}
_EXPERTS = {"e": "experts", "r": "experts", "h": "features"}
_ORDER = ("batch", "sequence", "heads", "features", "experts")


def summary(
    graph: Graph, sites: Sequence[Site], signatures: Sequence[Signature], plan: PlanSpec, has_stages: bool
) -> dict[str, Any]:
    """Fields of the forecast."""
    first = graph.values[graph.arguments[0]] if graph.arguments else None
    shape = first.shape if first else ()
    products = [x for x in zip(sites, signatures, strict=True) if x[0].bound.is_product]
    machine = plan.machine
    work = {site.index: _whole_work(graph, site) for site, _ in products}
    gain = {
        site.index: machine.half_precision_gain if site.bound.inputs[0].dtype.itemsize == 2 else 1
        for site, _ in products
    }
    peak = machine.matmul_rate / machine.reached_share * plan.mesh.size
    specs = [graph.values[value] for value in graph.parameters.values()]
    trained = (graph.values[value].numel for value in graph.parameters.values() if value in graph.gradients)
    return {
        "example": shape,
        "tokens": math.prod(shape) if first and not first.dtype.is_floating_point else 0,
        "trained": sum(trained),
        "dtype": str(max(specs, key=lambda spec: spec.numel).dtype).removeprefix("torch.") if specs else "",
        "time_at_peak": sum(each / gain[index] for index, each in work.items()) / peak,
        "splits": _splits(graph, sites, products, work, plan, shape[0] if shape else 1, has_stages),
    }


def _whole_work(graph: Graph, site: Site) -> float:
    signature = site.bound.signature((None,), alone := Mesh(1))
    assert signature is not None
    call = graph.nodes[site.index].call
    is_causal = schema.named_arguments(call.op, call.args, call.kwargs).get("is_causal")
    return site.bound.work(signature, alone) / (2 if is_causal else 1)


def _splits(
    graph: Graph,
    sites: Sequence[Site],
    products: Sequence[tuple[Site, Signature]],
    work: dict[int, float],
    plan: PlanSpec,
    rows: int,
    has_stages: bool,
) -> dict[str, str]:
    from_weights, total = weights(graph, sites), 0.0
    shares: dict[str, Counter[int]] = defaultdict(Counter)
    for site, signature in products:
        if site.role is Role.OP and not graph.nodes[site.index].backward:
            total += work[site.index]
            ways: dict[str, int] = defaultdict(lambda: 1)
            for name, size in _meanings(site, signature, plan.mesh, rows, from_weights):
                ways[name] *= size
            for name, count in ways.items():
                shares[name][count] += int(work[site.index])
    found = {name: _ways(shares[name], total, "the forward's arithmetic") for name in _ORDER if name in shares}
    held: Counter[int] = Counter()
    for name, layout in plan.layouts.items():
        count = math.prod(size for sbp, size in zip(layout, plan.mesh.shape, strict=True) if type(sbp) is S)
        held[count] += math.prod(plan.shapes[name]) * (count > 1)
    entries = sum(map(math.prod, plan.shapes.values()))
    whole = "whole on every rank" + " of their stage" * has_stages
    return found | {"weights": _ways(+held, entries, "their entries") if +held else whole}


def _meanings(
    site: Site, signature: Signature, mesh: Mesh, rows: int, from_weights: set[int]
) -> Iterator[tuple[str, int]]:
    """What each axis splits in a product of the forward, and how many ways."""
    bound = site.bound
    for choice, size in zip(signature.choices, mesh.shape, strict=True):
        if not isinstance(choice, Split) or size == 1:
            continue
        sbps = bound.sbps(choice)
        if {"h", "r"} <= bound.sizes.keys() and not bound.paired and "e" not in bound.sizes:
            yield _ATTENTION[choice.factor], size
        elif "e" in bound.sizes and choice.factor in _EXPERTS:
            yield _EXPERTS[choice.factor], size
        elif any(isinstance(sbp, S) for value, sbp in zip(site.takes, sbps, strict=False) if value in from_weights):
            yield "features", size
        elif first := next((sbp for sbp in sbps if isinstance(sbp, S)), None):
            is_batch = not first.dim and first.outer < rows
            yield "batch" if is_batch else "sequence", size


def _ways(shares: Counter[int], total: float, of: str) -> str:
    count = shares.most_common(1)[0][0]
    return f"split {count} ways in {shares.total() / max(total, 1):.0%} of {of}"
