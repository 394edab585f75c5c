"""Layer, RMS, group and batch norm, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, Outputs, call_with, dims, faster, pattern, tensor_argument_names, words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import fractions, sample

_X, _C, _ROWS, _ALL = (3, 4, 5), (4,), (3, 4, 1), [True] * 3


@rule(aten.native_layer_norm.default, samples=[sample(_X, [5], (5,), (5,), 1e-5), sample(_X, [4, 5], None, None, 1e-5)])
@rule(aten.native_layer_norm_backward.default, samples=[sample(_X, _X, [5], _ROWS, _ROWS, (5,), (5,), _ALL)])
@rule(aten._fused_rms_norm.default, samples=[sample(_X, [5], (5,), 1e-5)])
@rule(aten._fused_rms_norm_backward.default, samples=[sample(_X, _X, [5], _ROWS, (5,), [True, True])])
def row_norm(*, op: Op, named: Named, outputs: Outputs, normalized_shape: Sequence[int]) -> Rule:
    row = ["_"] * len(normalized_shape)
    rows = [*dims(named["input"].ndim - len(row)), *row]
    inputs = [row if name in ("weight", "bias") else rows for name in tensor_argument_names(op)]
    if "grad_out" in named:
        return Rule(pattern(inputs, [rows] + [row] * (len(outputs) - 1)), summed=words(rows))
    return Rule(pattern(inputs, [rows] * len(outputs)), split=words(rows))


@rule(aten.native_group_norm.default, samples=[sample((3, 6, 5), (6,), (6,), 3, 6, 5, 3, 1e-5)])
@rule(aten.native_group_norm_backward.default, samples=[sample(_X, _X, (3, 2), (3, 2), _C, 3, 4, 5, 2, _ALL)])
def group_norm(*, op: Op, named: Named, group: int) -> Rule:
    def local(shard: Shard, *tensors: Tensor | None) -> Any:
        dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        return call_with(op, named, dense, N=shard.sizes.n, C=shard.sizes.g * shard.sizes.c, group=shard.sizes.g)

    x = "n (g c)" + " _" * (named["input"].ndim - 2)
    if "grad_out" in named:
        return Rule(
            f"{x}, {x}, n g, n g, (g c) -> {x}, (g c), (g c)", split="g", summed="n", sizes={"g": group}, local=local
        )
    return Rule(f"{x}, (g c), (g c) -> {x}, n g, n g", split="n g", sizes={"g": group}, local=local)


def _batch_entries(x: TensorSpec, specs: Sequence[TensorSpec | None]) -> list[list[str]]:
    """The entry of each tensor. In evaluation, some devices give empty tensors for the batch's statistics."""
    batch = ["n", "c", *["_"] * (x.ndim - 2)]
    return [
        batch if spec and spec.ndim > 1 else ["c"] if spec and spec.shape == x.shape[1:2] else ["_"] for spec in specs
    ]


_STATISTICS = (_X, _C, _C, _C, fractions(4))


@rule(aten._native_batch_norm_legit_functional.default, samples=[sample(*_STATISTICS, True, 0.1, 1e-5)])
@rule(aten._native_batch_norm_legit_no_training.default, samples=[sample(*_STATISTICS, 0.1, 1e-5)])
@rule(aten._native_batch_norm_legit.no_stats, samples=[sample((3, 4), None, None, True, 0.1, 1e-5)])
@rule(
    aten.native_batch_norm.default,
    samples=[sample(*_STATISTICS, False, 0.1, 1e-5), sample(_X, _C, _C, None, None, True, 0.1, 1e-5)],
)
def batch_norm(x: TensorSpec, *, op: Op, named: Named, outputs: Outputs, momentum: float, eps: float) -> Rule:
    """In training, a split batch is normalised by the statistics of the whole batch."""
    count = math.prod(x.shape) // max(x.shape[1], 1)

    def local(shard: Shard, *tensors: Any) -> Any:
        if not shard.exchanges:
            return call_with(op, named, tensors)
        x, weight, bias, *running = tensors
        mean, variance = _joint_statistics(shard, x, count)
        kept = outputs[1].dtype if weight is None else weight.dtype
        y = (
            x.clone()
            if shard.empty
            else aten.native_batch_norm(x, weight, bias, mean.to(kept), variance.to(kept), False, 0.0, eps)[0]
        )
        results = [y, mean, (variance + eps).rsqrt()]
        if len(outputs) > 3:
            news = (mean, variance * (count / (count - 1)))
            results += [old * (1 - momentum) + new * momentum for old, new in zip(running, news, strict=True)]
        return [result.to(spec.dtype) for result, spec in zip(results, outputs, strict=True)]

    training = named.get("training", False)
    return Rule(
        pattern(_batch_entries(x, [named[name] for name in tensor_argument_names(op)]), _batch_entries(x, outputs)),
        split="c" if training else "n c",
        exchanged="n" if training else "",
        exchange=lambda local: 3 * local.c,
        local=local if training else None,
    )


def _joint_statistics(shard: Shard, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each channel, joined from those of the shards without cancellation."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, variance = x.new_zeros(2, x.shape[1]) if shard.empty else torch.batch_norm_update_stats(x, None, None, 0.0)
    share = torch.full_like(mean, x.numel() / x.shape[1] / count)
    means, variances, shares = shard.gather(torch.stack([mean, variance, share])).unbind(1)
    mean = (means * shares).sum(0)
    return mean, ((variances + (means - mean).square()) * shares).sum(0)


def channel_sums(grad: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Sequence[Tensor]:
    """Of grad·x̂, and of grad."""
    arguments = torch.ones_like(mean), None, None, mean, inverse_deviation, True, 0.0, [False, True, True]
    return aten.native_batch_norm_backward(grad, x, *arguments)[1:]


def input_gradient(grad: Tensor, x: Tensor, *factors: Tensor) -> Tensor:
    """(x − mean)·slope + offset + grad·scale, with those four for each channel."""
    mean, slope, offset, scale = (each.view(-1, *[1] * (x.ndim - 2)) for each in factors)
    result = x - mean
    return torch.addcmul(offset, result, slope, out=result).addcmul_(grad, scale)


@rule(
    aten.native_batch_norm_backward.default,
    samples=[
        sample(_X, _X, _C, None, None, _C, fractions(4), True, 1e-5, _ALL),
        sample((3, 4), (3, 4), None, None, None, _C, fractions(4), True, 1e-5, [True, False, False]),
        sample(_X, _X, _C, _C, fractions(4), (0,), (0,), False, 1e-5, _ALL),
    ],
)
def batch_norm_backward(
    grad: TensorSpec, x: TensorSpec, *, op: Op, named: Named, outputs: Outputs, train: bool, eps: float
) -> Rule:
    count = math.prod(x.shape) // max(x.shape[1], 1)

    def local(shard: Shard, *tensors: Any) -> Any:
        if not shard.exchanges:
            return call_with(op, named, tensors)
        grad, x, weight, _, _, mean, inverse_deviation = tensors
        wide = torch.promote_types(x.dtype, torch.float32)
        grad, x, mean, inverse_deviation = (each.to(wide) for each in (grad, x, mean, inverse_deviation))
        sums = [mean, mean] if shard.empty else faster(channel_sums)(grad, x, mean, inverse_deviation)
        grad_weight, grad_bias = shard.sum(torch.stack(sums))
        grad_x = None
        if outputs[0]:  # (grad − mean(grad) − x̂·mean(grad·x̂))·weight/σ
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            factors = (mean, -scale * inverse_deviation * grad_weight / count, -scale * grad_bias / count, scale)
            grad_x = faster(input_gradient)(grad, x, *factors)
        results: list[Any] = [grad_x, grad_weight.clone(), grad_bias.clone()]
        return [spec and result.to(spec.dtype) for result, spec in zip(results, outputs, strict=True)]

    return Rule(
        pattern(_batch_entries(x, [named[name] for name in tensor_argument_names(op)]), _batch_entries(x, outputs)),
        split="c",
        summed="" if train else "n",
        exchanged="n" if train else "",
        exchange=lambda local: 2 * local.c,
        local=local if train else None,
    )
