"""The regions around a step's largest tensors, which can run a few tokens at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import TensorSpec, shard_bytes
from shardplan.layout.sbp import Layout, S
from shardplan.layout.shards import Shape
from shardplan.layout.signatures import Split
from shardplan.ops.registry import bind
from shardplan.program.instructions import Compute, Instruction, Register
from shardplan.program.regions import Body, Region, Spread, block_counts
from shardplan.program.time_axis import Cut, ports

_WIDER = 1.5
"""A tensor is wide if it has so many times the entries of the one that a product makes it from."""


def wide_regions(body: Body, most_bytes: int) -> list[Region]:
    """Around each tensor of a product that is larger than that: an output head, a wide MLP, attention with a mask."""
    regions, taken = list[Region](), set[Instruction]()
    seeds, blocks_for = cache(partial(_seed, mesh=body.mesh, most_bytes=most_bytes)), dict[object, S]()
    for each in body.instructions:
        if each in taken or not isinstance(each.action, Compute) or not (seed := seeds(each.action)):
            continue
        position, dim, size = seed
        narrow = body.shape(each.inputs[position])
        is_attention = len(each.outputs) > 1
        if body.is_light(each) or not (each.origin.forward or is_attention):
            continue
        best: tuple[tuple[int, int], S, Spread] | None = None
        known = blocks_for.get(each.action)
        for sbp in [known] if known else _token_splits(body, each, narrow, dim):
            spread = Spread(body, lambda other, _: other not in taken, partial(_is_wide, body, narrow, is_attention))
            spread.run([(each, position, sbp)])
            made = (x for member, _ in spread.members() for x in _sliced_results(member, spread.cuts[member]))
            count = -(-max([size, *(shard_bytes(*x, body.mesh) for x in made)]) // most_bytes)
            score = -spread.failures, min(count, spread.most_turns())
            if each in spread.cuts and (best is None or score > best[0]):
                best = score, sbp, spread
            if score == (0, count):
                break
        if best is not None and best[0][1] > 1:
            (_, count), blocks_for[each.action], spread = best
            taken.update(member for member, _ in spread.members())
            regions.append(Region(each.origin.module, count, spread.cuts))
    return regions


def _sliced_results(instruction: Instruction, cut: Cut) -> Iterator[tuple[TensorSpec, Layout]]:
    """Such as logits in float32, which are larger than those that the product gives."""
    results = () if instruction.is_view else ports(instruction.action)[1]
    return (each for each, sbp in zip(results, cut.gives, strict=False) if isinstance(sbp, S))


def _is_wide(body: Body, narrow: Shape, is_attention: bool, register: Register) -> bool:
    return not is_attention and math.prod(body.shape(register)) >= _WIDER * math.prod(narrow)


def _seed(action: Compute, mesh: Mesh, most_bytes: int) -> tuple[int, int, int] | None:
    """For a product with a large result, or attention with a large mask: an operand, its dim of rows, and the bytes."""
    bound, (operands, results) = bind(action.call), ports(action)
    if bound.rule.kind != "matmul":
        return None
    is_attention = Split("q") in bound.splits
    rows = "q" if is_attention else "m"
    having = [at for at, dims in enumerate(bound.dims[: len(operands)]) if any(rows in names for names in dims)]
    if not having:
        return None
    position = having[0] if is_attention else having[-1]  # A bias comes first, and a mask after the queries.
    spec, layout = max((operands[at] for at in having), key=lambda x: x[0].numel) if is_attention else results[0]
    size = shard_bytes(spec, layout, mesh)
    if size * max(1, 4 // spec.dtype.itemsize) <= most_bytes or not (
        is_attention or spec.numel >= _WIDER * operands[position][0].numel
    ):
        return None
    if is_attention and spec.numel <= operands[position][0].numel:
        return None
    return position, next(dim for dim, names in enumerate(bound.dims[position]) if rows in names), size


def _token_splits(body: Body, product: Instruction, narrow: Shape, dim: int) -> Iterator[S]:
    """A linear layer's rows are those of several dims. Only a slice of one of those passes the view that parts them."""
    sizes, result = narrow[dim : dim + 1], body.shape(product.outputs[0])
    for reader, _ in body.readers[product.outputs[0]]:
        if len(narrow) == 2 and reader.is_view and (parted := body.shape(reader.outputs[0]))[-1:] == result[-1:]:
            sizes = parted[:-1] if math.prod(parted) == math.prod(result) else sizes
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        for blocks in block_counts(sizes, at, body.mesh):
            yield S(dim, math.prod(sizes[:at]) * blocks, math.prod(sizes[at + 1 :]))
