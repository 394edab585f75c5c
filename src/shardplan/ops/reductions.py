"""Ops that work along some dims and treat the others as a batch: reductions, scans, sorts and flips."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, Outputs, call_with, dims, pattern, tensor_argument_names, words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import booleans, integers, sample

_X = (3, 4, 2)
_WHOLE, _ONE_DIM = [sample(_X)], [sample(_X, 1), sample(_X, -3, True)]
_SOME_DIMS = [sample(_X, [0, -1]), sample(_X, [1], True), sample((), [0])]


class Reduction:
    """The dims of a reduction. Without a `dim`, or with an empty list of them, all are reduced."""

    def __init__(self, x: TensorSpec, named: Named, outputs: Outputs) -> None:
        dim = named.get("dim")
        chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
        self.dims = sorted({each % x.ndim for each in chosen}) if x.ndim else []
        names, kept = dims(x.ndim), dims(x.ndim, self.dims)
        result = kept if outputs[0].ndim == x.ndim else [name for name in kept if name != "_"]
        self.pattern = pattern([names], [result] * len(outputs))
        self.kept, self.reduced = words(kept), words(names[at] for at in self.dims)


@rule(aten.sum.default, samples=[*_WHOLE, sample(booleans(3, 4))])
@rule(aten.sum.dim_IntList, samples=[*_SOME_DIMS, sample(_X, None), sample(_X, [])])
def sum_(x: TensorSpec, *, named: Named, outputs: Outputs) -> Rule:
    reduction = Reduction(x, named, outputs)
    return Rule(reduction.pattern, split=reduction.kept, summed=reduction.reduced, linear_in=[{"x"}])


@rule(aten.mean.default, samples=_WHOLE)
@rule(aten.mean.dim, samples=_SOME_DIMS)
def mean(x: TensorSpec, *, named: Named, outputs: Outputs) -> Rule | None:
    """A sum over the global count: the mean of the shards' means would weigh small shards too much."""
    reduction, dtype = Reduction(x, named, outputs), outputs[0].dtype
    count = math.prod(x.shape[dim] for dim in reduction.dims)

    def local(shard: Shard, x: Tensor) -> Tensor:
        total = x.sum(reduction.dims, dtype=torch.promote_types(dtype, torch.float32))
        return total.div_(count).to(dtype).reshape(shard.shapes[0])

    return (
        Rule(reduction.pattern, split=reduction.kept, summed=reduction.reduced, linear_in=[{"x"}], local=local)
        if count
        else None
    )


_JOINS: dict[Any, Any] = {
    aten.amax: torch.amax,
    aten.max: torch.amax,
    aten.amin: torch.amin,
    aten.min: torch.amin,
    aten.any: torch.any,
    aten.all: torch.all,
    aten.logsumexp: torch.logsumexp,
}


@rule(aten.max.default, aten.min.default, samples=_WHOLE)
@rule(aten.any.default, aten.all.default, samples=[sample(booleans(3, 2))])
@rule(aten.any.dim, aten.all.dim, samples=[sample(booleans(3, 2), 0)])
@rule(aten.amax.default, aten.amin.default, aten.logsumexp.default, samples=_SOME_DIMS)
@rule(
    aten.linalg_vector_norm.default, samples=[sample(_X, order, [0, 1]) for order in (2, 1, 0, -1, math.inf, -math.inf)]
)
def joined(x: TensorSpec, *, op: Op, named: Named, outputs: Outputs) -> Rule:
    """Reductions whose result is the same reduction of the shards' results."""
    reduction = Reduction(x, named, outputs)

    def local(shard: Shard, x: Tensor) -> Tensor:
        part = x.new_zeros(shard.shapes[0], dtype=outputs[0].dtype) if shard.empty else call_with(op, named, [x])
        if not shard.exchanges:
            return part
        parts = shard.gather(part)
        return join_norms(parts, named["ord"]) if "ord" in named else _JOINS[op.overloadpacket](parts, 0)

    return Rule(
        reduction.pattern,
        split=reduction.kept,
        exchanged=reduction.reduced,
        exchange=lambda local: local.outputs[0],
        local=local,
    )


def join_norms(parts: Tensor, order: float) -> Tensor:
    """The norm of a vector from the norms of its parts, which lie along the first dim."""
    return parts.sum(0) if order == 0 else torch.linalg.vector_norm(parts, order, 0)


@rule(aten.max.dim, aten.min.dim, aten.prod.dim_int, samples=_ONE_DIM)
@rule(aten.median.dim, aten.mode.default, samples=_ONE_DIM)
@rule(
    aten.var.correction,
    aten.std.correction,
    aten.var_mean.correction,
    aten.std_mean.correction,
    samples=[sample(_X, [1])],
)
@rule(aten.nansum.default, samples=_SOME_DIMS)
def by_rows(x: TensorSpec, *, named: Named, outputs: Outputs) -> Rule:
    """Reductions that need the reduced dims whole."""
    reduction = Reduction(x, named, outputs)
    return Rule(reduction.pattern, split=reduction.kept)


@rule(aten.histc.default, samples=[sample(_X, 3, -1, 2)])
def histc(x: TensorSpec, bins: int, low: float, high: float) -> Rule | None:
    """Equal bounds stand for the data's own."""
    return Rule("... -> _", summed="...") if low != high else None


@rule(aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default, aten.glu.default, samples=[sample(_X, 1)])
@rule(aten.cummax.default, aten.cummin.default, aten.sort.default, samples=[sample(_X, 1)])
@rule(aten.sort.stable, samples=[sample(integers(_X, 2), stable=True, dim=1)])
@rule(aten.topk.default, samples=[sample(_X, 2, 1)])
@rule(aten.glu_backward.default, samples=[sample((3, 2, 2), _X, 1)])
@rule(aten.flip.default, samples=[sample(_X, [0, -1])])
@rule(aten.roll.default, samples=[sample(_X, [1], [1]), sample(_X, [1])])
@rule(aten.tril.default, aten.triu.default, samples=_WHOLE)
def along(*, op: Op, named: Named, outputs: Outputs) -> Rule:
    """Ops that keep the number of dims, and need some of them whole."""
    ndim = named["self"].ndim
    whole = [named["dim"]] if "dim" in named else named.get("dims", [-2, -1]) or range(ndim)
    names = dims(ndim, whole)
    linear = op.overloadpacket in (aten.cumsum, aten.flip, aten.roll, aten.tril, aten.triu)
    return Rule(
        pattern([names] * len(tensor_argument_names(op)), [names] * len(outputs)),
        split=words(names),
        linear_in=[{0}] if linear else [],
    )
