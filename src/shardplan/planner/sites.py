"""The places in a graph where there is a choice to make: its ops, and also its parameters, inputs and outputs."""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache

from shardplan.caches import size_cache
from shardplan.ir.graph import Graph, Node
from shardplan.ir.names import blocks_around
from shardplan.layout.pattern import fit
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.layout.sbp import without_partial
from shardplan.layout.signatures import BoundRule, Signature, unsplit
from shardplan.ops.pins import pinned_signature
from shardplan.ops.registry import bind
from shardplan.ops.unsteady import may_vary


class Role(Enum):
    PARAMETER = "parameter"
    """Gives the parameter, and takes its gradient in the same layout."""
    INPUT = "input"
    """Gives a tensor as it lies, and takes its gradient in the same layout."""
    OP = "op"
    OUTPUT = "output"
    """Takes an output, and gives its gradient in the same layout."""


@dataclass(frozen=True)
class Site:
    role: Role
    index: int
    """Of the node, or the position of the output, or the value of the input."""
    bound: BoundRule
    takes: tuple[int, ...]
    gives: tuple[int, ...]
    place: str
    """Names the site across the graphs of one model."""
    call: str
    """A hash of what is computed there, with its shapes."""
    family: object
    """Equal for the sites that play the same part in repeated blocks."""
    saved: tuple[int, ...] = ()
    """What it gives in the forward that the backward reads, itself or through a view."""
    pin: Signature | None = None
    """Its only signature, if the layout is given: by a global argument, or by hand in the forward."""
    may_vary: bool = False
    """As in `ops.unsteady`."""


def sites_of(graph: Graph) -> list[Site]:
    """Inputs first, and every other site after those that give what it takes."""
    sites = []
    takes: tuple[int, ...]
    for name, value in graph.parameters.items():
        takes = (graph.gradients[value],) if value in graph.gradients else ()
        bound, (owner, _, leaf) = _identity(graph.values[value], len(takes)), name.rpartition(".")
        sites.append(Site(Role.PARAMETER, value, bound, takes, (value,), name, "", (_unnumbered(owner), leaf, bound)))
    for value in (*graph.arguments, *graph.constants):
        takes = (graph.gradients[value],) if value in graph.gradients else ()
        bound, layout = unsplit([graph.values[value]] * len(takes), [graph.values[value]]), graph.layouts.get(value)
        pin = layout and Signature((None,) * len(layout), (without_partial(layout),) * len(takes), (layout,))
        family = graph.values[value], len(takes)
        sites.append(Site(Role.INPUT, value, bound, takes, (value,), "", "", family, pin=pin or None))
    ops = _op_sites(graph)
    forward = sum(not graph.nodes[site.index].backward for site in ops)
    sites += ops[:forward]
    producers = {value: site.place for site in ops[:forward] for value in site.gives}
    for position, value in enumerate(graph.outputs):
        spec, gives = graph.values[value], (graph.tangents[position],) if position in graph.tangents else ()
        if gives or position in graph.plain:  # Other outputs are handed over as they lie.
            bound = unsplit([spec], [spec] * len(gives)) if position in graph.plain else _identity(spec, 1)
            place = f"{'plain ' * (position in graph.plain)}output of {producers.get(value, 'an input')}"
            sites.append(Site(Role.OUTPUT, position, bound, (value,), gives, place, repr(spec), position))
    saved = _saved_values(graph, ops)
    return [
        replace(site, saved=held)
        if (held := tuple(filter(saved.__contains__, site.gives))) and site.role is not Role.OUTPUT
        else site
        for site in sites
    ] + ops[forward:]


def _saved_values(graph: Graph, ops: Sequence[Site]) -> set[int]:
    saved: set[int] = set()
    for site in reversed(ops):
        if graph.nodes[site.index].backward or (site.bound.rule.kind == "view" and not saved.isdisjoint(site.gives)):
            saved.update(site.takes)
    return saved


def _op_sites(graph: Graph) -> list[Site]:
    groups: dict[tuple[str, bool], list[Node]] = defaultdict(list)
    for _, node in graph.live_nodes():
        groups[node.module, node.backward].append(node)
    names = {op: str(op) for op in {node.call.op for node in graph.nodes}}
    programs = {
        key: zlib.crc32(" ".join(names[node.call.op] for node in nodes).encode()) for key, nodes in groups.items()
    }
    parents = {module.rpartition(".")[0] for module, _ in groups}
    calls = {call: f"{zlib.crc32(repr(call).encode()):08x}" for call in {node.call for node in graph.nodes}}
    counts: Counter[tuple[str, bool, object]] = Counter()
    sites = []
    for index, node in graph.live_nodes():
        bound, key = bind(node.call), (node.module, node.backward, node.call.op)
        counts[key] += 1
        # A module's second matmul is the same one in any graph. Its fifth view is so only if all its ops agree.
        # A random op's place is as steady, so that a forward that is run again draws the same numbers.
        steady = bound.is_product or node.draw is not None
        program = "" if steady else programs[node.module, node.backward]
        part = f"{'backward' if node.backward else 'forward'} {names[node.call.op]} {counts[key]} {program}"
        family = (_unnumbered(node.module + "." * (node.module in parents)), part, node.call)
        place, pin = f"{node.module} {part}", pinned_signature(node.call)
        fields = index, bound, node.inputs, node.outputs, place, calls[node.call], family
        sites.append(Site(Role.OP, *fields, pin=pin, may_vary=may_vary(node.call)))
    return sites


@lru_cache(maxsize=1 << 12)
def _unnumbered(module: str) -> str:
    """A module's name without the numbers of the blocks that it is in. A number at the end is a layer's, and stays."""
    numbers = {block.count(".") for block in blocks_around(module) if block != module}
    return ".".join("*" if at in numbers else part for at, part in enumerate(module.split(".")))


@size_cache(1 << 12)
def _identity(spec: TensorSpec, operands: int) -> BoundRule:
    rule = Rule("..." * operands + " -> ...", split="...", kind="view")
    return BoundRule(rule, fit(rule.pattern, [spec.shape] * operands, [spec.shape], {}), [spec] * operands, [spec])
