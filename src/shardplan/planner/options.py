"""What each site may do on an axis.

A factor can be split in as many ways as its size has divisors, and nearly all are useless. The useful ones are found
by a fixpoint: the plain splits of the ops that do real work spread along the graph, both ways, and are translated by
each rule that they pass. So a split by heads at the attention becomes S(1, outer=3, inner=64) at a fused QKV weight.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from shardplan.ir.graph import Graph
from shardplan.ir.strategies import Strategy
from shardplan.layout.sbp import B, Layout, P, S
from shardplan.layout.signatures import Choice, Split
from shardplan.ops.registry import aten
from shardplan.planner.sites import Role, Site

_MOST_SPLITS = 12


def useful_splits(graph: Graph, sites: Sequence[Site], layouts: Mapping[str, Layout]) -> list[list[Split]]:
    """For each site, given some parameters' `layouts`. Of two that give the same shards, larger blocks come first."""
    ends: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, site in enumerate(sites):
        for index, value in enumerate((*site.takes, *site.gives)):
            ends[value].append((number, index))
    found: list[dict[Split, None]] = [{} for _ in sites]
    seen: set[tuple[int, S]] = set()
    queue = deque((value, S(0)) for value in batch_arguments(graph))
    known = [
        (graph.parameters[name], sbp) for name, layout in layouts.items() for sbp in layout if name in graph.parameters
    ]
    known += [(value, sbp) for site in sites if site.pin for value in site.gives for sbp in site.pin.outputs[0]]
    known += [(site.takes[0], sbp) for site in sites if site.pin and site.takes for sbp in site.pin.inputs[0]]
    queue.extend((value, sbp) for value, sbp in known if isinstance(sbp, S))

    def add(number: int, split: Split) -> None:
        if split not in found[number] and len(found[number]) < _MOST_SPLITS:
            found[number][split] = None
            site = sites[number]
            pairs = zip((*site.takes, *site.gives), site.bound.sbps(split), strict=True)
            queue.extend((value, sbp) for value, sbp in pairs if isinstance(sbp, S))

    for number, site in enumerate(sites):
        if site.bound.is_product or site.bound.summed or site.bound.exchanged:
            for split in site.bound.splits:
                add(number, split)
    while queue:
        if (item := queue.popleft()) not in seen:
            seen.add(item)
            for number, index in ends[item[0]]:
                for split in sites[number].bound.with_pairs(sites[number].bound.split_for(index, item[1])):
                    add(number, split)
    for site, splits in zip(sites, found, strict=True):
        if site.role is not Role.OP or site.bound.rule.kind != "view":
            splits.update(dict.fromkeys(site.bound.splits))
    return [sorted(splits, key=lambda split: -split.inner) for splits in found]


def batch_arguments(graph: Graph) -> list[int]:
    """The arguments to split by rows, which decides only the speed: those that are, and those as long as the first."""
    shaped = [value for value in graph.arguments if graph.values[value].ndim]
    return [
        value
        for value in shaped
        if S(0) in graph.layouts.get(value, ()) or graph.values[value].shape[0] == graph.values[shaped[0]].shape[0]
    ]


def weights(graph: Graph, sites: Sequence[Site], least_dims: int = 0) -> set[int]:
    """The values that are parameters of at least `least_dims` dims, or are computed from those alone."""
    found = {value for value in graph.parameters.values() if graph.values[value].ndim >= least_dims}
    for site in sites:
        if site.role is Role.OP and site.takes and found.issuperset(site.takes):
            found.update(site.gives)
    return found


def _narrowing(graph: Graph, sites: Sequence[Site], weights: set[int]) -> set[int]:
    """The ops that cast a weight to a narrower dtype, as under autocast, and the views before those."""
    found, taken = set(), set[int]()
    for site in reversed(sites):
        if site.role is Role.OP and len(site.takes) == 1 and site.takes[0] in weights:
            before, after = site.bound.inputs[0], site.bound.outputs
            is_cast = graph.nodes[site.index].call.op is aten._to_copy.default
            is_view = site.bound.rule.kind == "view" and not taken.isdisjoint(site.gives)
            if is_view or (is_cast and after[0].dtype.itemsize < before.dtype.itemsize):
                found.add(site.index)
                taken.update(site.takes)
    return found


def options_for(
    graph: Graph, sites: Sequence[Site], strategy: Strategy, pinned: Mapping[str, Layout], keeps_rows: bool = False
) -> list[list[Choice]]:
    """For each site, never none. A fixed strategy only takes options away. With `keeps_rows`, none splits the batch."""
    if strategy == "replicate":
        return [[None] for _ in sites]
    by_batch = strategy in ("data", "zero")
    batch = dict.fromkeys(batch_arguments(graph), S(0))
    whole = weights(graph, sites)
    on_shards = _narrowing(graph, sites, whole) if strategy == "zero" else set()
    sums: set[int] = set()
    result = []
    for site, splits in zip(sites, useful_splits(graph, sites, pinned), strict=True):
        bound = site.bound
        options: list[Choice] = [None, *splits]
        options += [linear for linear in bound.linear if any(site.takes[i] in sums for i in linear.operands)]
        if site.role is Role.PARAMETER:
            if strategy == "data":
                options = [None]
            elif strategy != "auto" and (ndim := bound.outputs[0].ndim) >= 2:
                options = [*splits] or [Split(bound.dims[-1][ndim - 1][0])]
        elif (by_batch or keeps_rows) and (site.role is not Role.OP or site.index not in on_shards):
            carried = (bound.split_for(i, batch[value]) for i, value in enumerate(site.takes) if value in batch)
            if split := next(filter(None, carried), None):
                options = [split] if by_batch else [x for x in options if not _splits_alike(x, split)]
                pairs = zip(site.gives, bound.sbps(split)[len(site.takes) :], strict=True)
                batch.update((value, sbp) for value, sbp in pairs if isinstance(sbp, S))
            elif by_batch:
                options = [
                    c
                    for c in options
                    if all(sbp is B for v, sbp in zip(site.takes, bound.sbps(c), strict=False) if v in whole)
                ]
        for choice in options:
            sums.update(v for v, sbp in zip(site.gives, bound.sbps(choice)[len(site.takes) :], strict=True) if sbp is P)
        result.append(options)
    return result


def _splits_alike(choice: Choice, split: Split) -> bool:
    return isinstance(choice, Split) and (choice.factor, choice.outer) == (split.factor, split.outer)
