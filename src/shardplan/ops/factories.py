"""Ops that make a tensor from a shape: each rank makes its shard."""

from __future__ import annotations

from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule
from shardplan.ops.notation import Named, call_with
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import sample


@rule(aten.zeros.default, aten.ones.default, samples=[sample([3, 4])])
@rule(aten.empty.memory_format, aten.rand.default, aten.randn.default, samples=[sample([3, 4])])
@rule(aten.full.default, samples=[sample([3, 4], 2.5)])
def factory(*, op: Op, named: Named) -> Rule:
    return Rule("-> ...", split="...", local=lambda shard: call_with(op, named, (), size=shard.shapes[0]))
