"""Which partial sums must not be added up in half precision.

Under autocast, a float32 weight's gradient is computed in half precision and then cast. Ranks add their terms after
the cast, as under DDP. Adding them before it would send half the bytes, and round away the smaller terms.
"""

from __future__ import annotations

from shardplan.ir.graph import Graph
from shardplan.layout.sbp import Layout, P
from shardplan.ops.registry import bind, widens_exactly


def awaiting_cast(graph: Graph) -> set[int]:
    """The half-precision values that become a wider parameter's gradient through ops that terms can pass one by one."""
    gradients = {graph.gradients[value] for value in graph.parameters.values() if value in graph.gradients}
    found: set[int] = set()
    for index in reversed(graph.live):
        node = graph.nodes[index]
        if node.backward and not gradients.isdisjoint(node.outputs):
            bound = bind(node.call)
            linear = any(len(each.operands) == len(node.inputs) for each in bound.linear)
            # What a reduction takes is the gradient of an activation.
            reduces = bound.rule.kind != "view" and any(x.numel > bound.outputs[0].numel for x in bound.inputs)
            if linear and not reduces:
                gradients.update(node.inputs)
                if widens_exactly(node.call) or not found.isdisjoint(node.outputs):
                    found.update(node.inputs)
    return found


def adds_terms(source: Layout, target: Layout) -> bool:
    return any(old is P and new is not P for old, new in zip(source, target, strict=True))
