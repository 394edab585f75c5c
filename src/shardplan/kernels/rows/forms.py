"""Parts of the local forms of log-softmax and batch norm, each in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardplan.kernels.rows.group import Row, by_rows, suits
from shardplan.ops import norms, softmax
from shardplan.ops.registry import kernel_overrides


def _top_and_log_sum(x: Tensor, dim: int) -> list[Tensor]:
    if dim % x.ndim != x.ndim - 1 or not suits(x, of_loss=True):
        return softmax.top_and_log_sum(x, dim)

    def formula(x: Row) -> tuple[Row, Row]:
        top = x.reduce("amax")
        return top, (x - top.apply("finite")).apply("exp").reduce("sum")

    top, total = by_rows(formula, x)
    return [top, total.log().masked_fill_(total == 0, 0)]


def _less_both(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    if not suits(x, first, second, of_loss=True):
        return softmax.less_both(x, first, second)
    return by_rows(lambda x, first, second: [x - first - second], x, first, second)[0]


def _channel_sums(grad: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Sequence[Tensor]:
    if not suits(*(turned := (grad.movedim(1, -1), x.movedim(1, -1), mean))):
        return norms.channel_sums(grad, x, mean, inverse_deviation)
    weighted, plain = by_rows(lambda grad, x, mean: [grad * (x - mean), grad], *turned, sums=2)
    return weighted * inverse_deviation, plain


def _input_gradient(grad: Tensor, x: Tensor, *factors: Tensor) -> Tensor:
    if not suits(*(turned := (grad.movedim(1, -1), x.movedim(1, -1), *factors))):
        return norms.input_gradient(grad, x, *factors)

    def formula(grad: Row, x: Row, mean: Row, slope: Row, offset: Row, scale: Row) -> list[Row]:
        return [(x - mean) * slope + offset + grad * scale]

    return torch.movedim(by_rows(formula, *turned)[0], -1, 1)


kernel_overrides.update(
    {
        softmax.top_and_log_sum: _top_and_log_sum,
        softmax.less_both: _less_both,
        norms.channel_sums: _channel_sums,
        norms.input_gradient: _input_gradient,
    }
)
