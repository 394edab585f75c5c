"""Mixture of experts: a layer, and the routing ops to build others from."""

from shardplan.moe import rule  # noqa: F401  (it registers the rules)
from shardplan.moe.exchange import global_gather, global_scatter
from shardplan.moe.layer import MoE
from shardplan.moe.routing import assign_pos, limit_by_capacity, prune_gate_by_capacity, random_routing

__all__ = [
    "MoE",
    "assign_pos",
    "global_gather",
    "global_scatter",
    "limit_by_capacity",
    "prune_gate_by_capacity",
    "random_routing",
]
