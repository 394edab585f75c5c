"""Max and average pooling, adaptive too, and their gradients. 1-d pooling reaches these as 2-d.

The batch and the channels may be split. P passes through an average, and never through a maximum.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, Outputs, call_with, pattern, tensor_argument_names
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import integers, sample

_LEAST_LANES, _MOST_LANES = 8, 32
_CACHED_BYTES = 1 << 19


def pool(*, op: Op, named: Named, outputs: Outputs) -> Rule:
    name = schema.base_name(op)
    space = 2 if "2d" in name else 3
    backward = "grad_output" in named
    x, y = named["self"], named["grad_output"] if backward else outputs[0]
    kernel = named.get("kernel_size") or [
        -(-a // max(b, 1)) for a, b in zip(x.shape[-space:], y.shape[-space:], strict=True)
    ]
    window = math.prod(kernel) if len(kernel) == space else kernel[0] ** space
    entry = ["..."] + ["_"] * space
    return Rule(
        pattern([entry] * len(tensor_argument_names(op)), [entry] * len(outputs)),
        split="...",
        linear_in=[{0}] if "avg" in name else [],
        work=lambda local: window * (local.inputs if backward else local.outputs)[0],
        rate=None if backward else "pool",
        local=partial(_max_pool_in_lanes, named) if op is aten.max_pool2d_with_indices.default else None,
    )


def _max_pool_in_lanes(named: Named, shard: Shard, x: Tensor) -> Any:
    """On CPU, torch pools with vector instructions only where channels are innermost, and is 3 times slower elsewhere.

    So a few planes at a time, while they stay in the cache, are turned that way.
    """
    op, (height, width) = aten.max_pool2d_with_indices.default, x.shape[-2:]
    lanes = math.gcd(math.prod(x.shape[:-2]), _MOST_LANES)
    if not (x.is_cpu and x.is_contiguous() and lanes >= _LEAST_LANES):
        return call_with(op, named, [x])
    results = x.new_empty(shard.shapes[0]), x.new_empty(shard.shapes[0], dtype=torch.int64)
    step = max(1, _CACHED_BYTES * torch.get_num_threads() // (lanes * height * width * x.itemsize))
    for planes, *places in zip(*(t.view(-1, lanes, *t.shape[-2:]).split(step) for t in (x, *results)), strict=True):
        # A channel shuffle is the one transpose that torch does with vector instructions.
        turned = torch.channel_shuffle(planes.view(len(planes), 1, 1, -1).permute(0, 3, 1, 2), lanes)
        pooled = call_with(op, named, [turned.view(-1, height, width, lanes).permute(0, 3, 1, 2)])
        for place, part in zip(places, pooled, strict=True):
            place.copy_(part)
    return results


for _n in (2, 3):
    _x, _y, _two = (3, 2, *[4] * _n), (3, 2, *[2] * _n), [2] * _n
    _at = integers(_y, 4**_n)
    for _name, _forward, _backward in (
        ("max_pool{}d_with_indices", sample(_x, _two), sample(_y, _x, _two, _two, [0] * _n, [1] * _n, False, _at)),
        ("avg_pool{}d", sample(_x[1:], _two), sample(_y, _x, _two, _two, [0] * _n, False, True, None)),
        ("adaptive_max_pool{}d", sample(_x, _two), sample(_y, _x, _at)),
        ("_adaptive_avg_pool{}d", sample(_x, [3] * _n), sample(_y, _x)),
    ):
        rule(getattr(aten, _name.format(_n)).default, samples=[_forward])(pool)
        rule(getattr(aten, _name.format(_n) + "_backward").default, samples=[_backward])(pool)

# Enough planes for the vector form, and ties, which it must break alike.
rule(
    aten.max_pool2d_with_indices.default,
    samples=[sample((3, 2, 4, 4), [2, 2]), sample(lambda: torch.randint(2, (6, 8, 5, 6)).double(), [3], [2], [1])],
)(pool)
