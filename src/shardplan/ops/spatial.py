"""Resampling and padding of images, and their gradients: the dims before the spatial ones may be split."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, call_with, pattern, tensor_argument_names
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import sample


def spatial(*, op: Op, named: Named) -> Rule:
    entry = ["..."] + ["_"] * next((n for n in (1, 2) if f"{n}d" in schema.base_name(op)), 3)

    def local(shard: Shard, *tensors: Tensor) -> Any:
        return call_with(op, named, tensors, input_size=shard.shapes[0])

    return Rule(pattern([entry] * len(tensor_argument_names(op)), [entry]), split="...", linear_in=[{0}], local=local)


for _n, _smooth in ((1, ["linear"]), (2, ["bilinear", "bicubic"]), (3, ["trilinear"])):
    _x, _y, _size = (3, 2, *[3] * _n), (3, 2, *[5] * _n), [5] * _n
    for _name, _forward, _backward in (
        *((name, (_size,), (_size, list(_x))) for name in (f"upsample_nearest{_n}d", f"_upsample_nearest_exact{_n}d")),
        *((f"upsample_{mode}{_n}d", (_size, False), (_size, list(_x), False)) for mode in _smooth),
        *((f"{mode}_pad{_n}d", ([1, 1] * _n,), (_x, [1, 1] * _n)) for mode in ("reflection", "replication")),
    ):
        rule(getattr(aten, _name).default, samples=[sample(_x, *_forward)])(spatial)
        rule(getattr(aten, f"{_name}_backward").default, samples=[sample(_y, *_backward)])(spatial)

rule(aten.pixel_shuffle.default, samples=[sample((3, 8, 2, 2), 2)])(spatial)
rule(aten.pixel_unshuffle.default, samples=[sample((3, 2, 4, 4), 2)])(spatial)
