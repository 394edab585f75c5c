"""Softmax and log-softmax, and their gradients. The forward's work is 10 operations an entry.

Log-softmax may also be split along the dim that it normalises, as a split vocabulary needs: ranks then exchange two
numbers a row.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardplan.layout.rule import LocalSizes, Rule, TensorSpec
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Outputs, dims, faster, pattern, replaced, words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import sample


def _work(local: LocalSizes) -> int:
    return 10 * local.inputs[0]


def _masked() -> Tensor:
    """Rows in which whole shards are masked, and one that is masked all over by a finite number."""
    x = torch.randn(3, 6, dtype=torch.float64)
    x[0, :4], x[1] = -torch.inf, torch.finfo(x.dtype).min
    return x


@rule(aten._softmax.default, samples=[sample((3, 4, 2), 1, False)])
@rule(aten._safe_softmax.default, samples=[sample(_masked, -1)])
def softmax(x: TensorSpec, dim: int) -> Rule:
    names = dims(x.ndim, [dim])
    return Rule(pattern([names], [names]), split=words(names), work=_work)


@rule(aten._softmax_backward_data.default, samples=[sample((3, 4, 2), (3, 4, 2), 1, torch.float64)])
def softmax_backward(grad: TensorSpec, y: TensorSpec, dim: int) -> Rule:
    names = dims(y.ndim, [dim])
    return Rule(pattern([names, names], [names]), split=words(names))


def _row_shape(x: Tensor, dim: int) -> list[int]:
    return [1 if at == dim % x.ndim else size for at, size in enumerate(x.shape)]


def top_and_log_sum(x: Tensor, dim: int) -> list[Tensor]:
    """Each row's largest entry, and log Σ exp(x − top). They are kept apart, or a large top would swallow the other."""
    top = x.amax(dim, keepdim=True)
    return [top, x.log_softmax(dim).amax(dim, keepdim=True).neg().masked_fill(top == -torch.inf, 0)]


def less_both(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (x - first).sub_(second)


@rule(aten._log_softmax.default, samples=[sample((3, 4, 2), 1, False), sample(_masked, -1, False)])
def log_softmax(x: TensorSpec, dim: int, half_to_float: bool, *, outputs: Outputs) -> Rule | None:
    def local(shard: Shard, x: Tensor) -> Tensor:
        if not shard.exchanges:
            return aten._log_softmax(x, dim, half_to_float)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        own = [x.new_zeros(_row_shape(x, dim))] * 2 if shard.empty else faster(top_and_log_sum)(x, dim)
        tops, log_sums = shard.gather(torch.stack(own)).unbind(1)
        top = tops.amax(0)
        return faster(less_both)(x, top, (tops - top + log_sums).logsumexp(0)).to(outputs[0].dtype)

    if not x.ndim:
        return None
    names = replaced(dims(x.ndim), dim, "v")
    return Rule(
        pattern([names], [names]),
        split=words(dims(x.ndim)),
        exchanged="v",
        exchange=lambda local: 2 * local.inputs[0] / local.v,
        work=_work,
        local=local,
    )


@rule(aten._log_softmax_backward_data.default, samples=[sample((3, 4, 2), (3, 4, 2), 1, torch.float64)])
def log_softmax_backward(grad: TensorSpec, y: TensorSpec, dim: int, dtype: torch.dtype) -> Rule | None:
    def local(shard: Shard, grad: Tensor, y: Tensor) -> Tensor:
        if not shard.exchanges:
            return aten._log_softmax_backward_data(grad, y, dim, dtype)
        wide = torch.promote_types(y.dtype, torch.float32)
        total, chances = shard.sum(grad.sum(dim, keepdim=True, dtype=wide)), y.to(wide).exp()
        return torch.addcmul(grad, chances, total, value=-1, out=chances).to(dtype)

    if not y.ndim:
        return None
    names = replaced(dims(y.ndim), dim, "v")
    return Rule(
        pattern([names, names], [names]),
        split=words(dims(y.ndim)),
        exchanged="v",
        exchange=lambda local: local.inputs[0] / local.v,
        local=local,
    )
