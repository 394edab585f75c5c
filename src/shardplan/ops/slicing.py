"""Ops that cut a tensor along a dim, or join tensors along it.

The dim that is cut can still be split, block by block: if all cuts fall on multiples of g, it is seen as (blocks g),
and each rank holds its part of every block. That is how a fused QKV projection is split by heads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, Outputs, Specs, call_with, dims, pattern, replaced, words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import sample


def _in_blocks(ndim: int, dim: int, size: int, block: int) -> list[str]:
    return replaced(dims(ndim), dim, f"({size // block} g)" if block > 1 and size else "_")


@rule(aten.split.Tensor, aten.unsafe_split.Tensor, samples=[sample((2, 12), 4, 1), sample((5, 3), 2)])
@rule(
    aten.split_with_sizes.default,
    aten.unsafe_split_with_sizes.default,
    samples=[sample((2, 12), [6, 3, 3], -1), sample((4, 2), [4, 0])],
)
def split(x: TensorSpec, *, dim: int, outputs: Outputs) -> Rule:
    sizes = [spec.shape[dim] for spec in outputs]
    block = math.gcd(*sizes) if all(sizes) else 1
    return Rule(
        pattern(
            [_in_blocks(x.ndim, dim, x.shape[dim], block)], [_in_blocks(x.ndim, dim, size, block) for size in sizes]
        ),
        split=words([*dims(x.ndim), "g"]),
        linear_in=[{"x"}],
        kind="view",
        local=lambda shard, x: x.split_with_sizes([shape[dim] for shape in shard.shapes], dim),
    )


@rule(aten.cat.default, samples=[sample([(2, 4), (2, 8)], 1), sample([(0,), (2, 3), (5, 3)]), sample([(0, 3), (2, 3)])])
def cat(parts: Specs, dim: int, *, outputs: Outputs) -> Rule:
    result = outputs[0]
    sizes = [part.shape[dim] for part in parts if part.ndim == result.ndim]
    block = math.gcd(*sizes) if all(sizes) else 1
    # torch skips a tensor of shape (0,), whatever the others' shapes.
    entries = [
        _in_blocks(p.ndim, dim, p.shape[dim], block) if p.ndim == result.ndim else ["_"] for p in (*parts, result)
    ]
    return Rule(pattern(entries[:-1], entries[-1:]), split=words([*dims(result.ndim), "g"]), linear_in=[{"parts"}])


@rule(aten.stack.default, samples=[sample([(2, 3), (2, 3)], 1), sample([(), ()], -1)])
def stack(parts: Specs, dim: int) -> Rule:
    names = dims(parts[0].ndim + 1, [dim])
    return Rule(pattern([replaced(names, dim)] * len(parts), [names]), split=words(names), linear_in=[{"parts"}])


@rule(aten.unbind.int, samples=[sample((2, 3, 4), 1)])
@rule(aten.select.int, samples=[sample((2, 3, 4), -2, 1)])
def select(x: TensorSpec, dim: int, *, outputs: Outputs) -> Rule:
    names = dims(x.ndim, [dim])
    return Rule(
        pattern([names], [replaced(names, dim)] * len(outputs)), split=words(names), linear_in=[{"x"}], kind="view"
    )


@rule(aten.select_backward.default, samples=[sample((2, 4), [2, 3, 4], 1, 2)])
def select_backward(grad: TensorSpec, shape: list[int], dim: int, index: int) -> Rule:
    names = dims(len(shape), [dim])
    return Rule(
        pattern([replaced(names, dim)], [names]),
        split=words(names),
        linear_in=[{"grad"}],
        local=lambda shard, grad: aten.select_backward(grad, shard.shapes[0], dim, index),
    )


@rule(aten.select_scatter.default, samples=[sample((2, 3, 4), (2, 4), 1, 2)])
def select_scatter(x: TensorSpec, part: TensorSpec, dim: int) -> Rule:
    names = dims(x.ndim, [dim])
    return Rule(pattern([names, replaced(names, dim)], [names]), split=words(names), linear_in=[{"x", "part"}])


@rule(
    aten.slice.Tensor,
    samples=[sample((3, 12), 1, 4, 8), sample((4, 3), 0, 0, 2**63 - 1), sample((3, 6), -1, -5, None, 2)],
)
@rule(aten.slice_backward.default, samples=[sample((3, 4), [3, 12], 1, 8, 99, 1), sample((3, 3), [3, 6], 1, 0, 6, 2)])
@rule(aten.slice_scatter.default, samples=[sample((3, 12), (3, 8), 1, 4), sample((5, 2), (0, 2), 0, 3, 1)])
def slice_(*, op: Op, named: Named, outputs: Outputs, dim: int, start: int | None, end: int | None, step: int) -> Rule:
    whole: TensorSpec = named.get("self") or outputs[0]
    cut = range(whole.shape[dim])[start:end:step]
    block = math.gcd(whole.shape[dim], cut.start, cut.stop) if step == 1 and cut else 1
    full, part = (_in_blocks(whole.ndim, dim, size, block) for size in (whole.shape[dim], len(cut)))
    inputs = {aten.slice.Tensor: [full], aten.slice_backward.default: [part], aten.slice_scatter.default: [full, part]}[
        op
    ]

    def local(shard: Shard, *tensors: torch.Tensor) -> Any:
        ends = (
            {"start": cut.start // block * shard.sizes.g, "end": cut.stop // block * shard.sizes.g} if block > 1 else {}
        )
        if op is aten.slice.Tensor:
            return op(*tensors, dim, ends.get("start", named["start"]), ends.get("end", named["end"]), step)
        return call_with(op, named, tensors, input_sizes=shard.shapes[0], **ends)

    return Rule(
        pattern(inputs, [part if op is aten.slice.Tensor else full]),
        split=words([*dims(whole.ndim), "g"]),
        linear_in=[range(len(inputs))],
        kind="view" if op is aten.slice.Tensor else "memory",
        local=local,
    )


@rule(aten.constant_pad_nd.default, samples=[sample((2, 3, 4), [1, -1, 0, 0]), sample((3, 4), [0, 1], -100)])
def constant_pad(x: TensorSpec, pad: Sequence[int], value: float) -> Rule:
    names = dims(x.ndim, [-1 - at // 2 for at, amount in enumerate(pad) if amount])
    return Rule(pattern([names], [names]), split=words(names), linear_in=[{"x"}] if value == 0 else [])


@rule(aten.repeat.default, samples=[sample((3, 4), [2, 1, 3])])
def repeat(x: TensorSpec, counts: Sequence[int]) -> Rule:
    names, added = dims(x.ndim), len(counts) - x.ndim
    tiled = [f"({count} {name})" for count, name in zip(counts[added:], names, strict=True)]
    return Rule(pattern([names], [["_"] * added + tiled]), split=words(names), linear_in=[{"x"}])
