"""The formulas, in torch ops. The kernels give the same bits: none fuses a product with a sum."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


class Update(NamedTuple):
    momentum: float = 0.0
    nesterov: bool = False
    scale: float | Tensor = 1.0
    """Multiplies the gradient first, to clip it. For matrices it may be a column."""
    decay: float = 0.0
    l1: bool = False


class Operands(NamedTuple):
    """Contiguous vectors, or matrices, of one dtype, float32 or float64."""

    grad: Tensor
    weight: Tensor | None
    """Needed only for weight decay."""
    velocity: Tensor | None
    """None for error feedback alone."""
    residual: Tensor


def decayed(grad: Tensor, weight: Tensor | None, update: Update) -> Tensor:
    """The gradient after clipping and weight decay. It may be `grad` itself."""
    grad = grad * update.scale if isinstance(update.scale, Tensor) or update.scale != 1 else grad
    if not update.decay:
        return grad
    assert weight is not None
    return grad + (weight.sign() if update.l1 else weight) * update.decay


def accumulate(operands: Operands, update: Update) -> None:
    grad, u, v = decayed(operands.grad, operands.weight, update), operands.velocity, operands.residual
    if u is None:
        v.add_(grad)
    elif update.nesterov:
        v.add_(u.add_(grad).mul_(update.momentum) + grad)
    else:
        v.add_(u.mul_(update.momentum).add_(grad))


def magnitudes(x: Tensor) -> Tensor:
    """Integers in the order of |x|. They have no NaN to break a comparison."""
    return x.view(kind := _INTEGERS[x.dtype]) & torch.iinfo(kind).max


def take(operands: Operands, positions: Tensor) -> Tensor:
    """The residual's entries at these positions. It and the velocity are 0 there afterwards."""
    values = operands.residual.view(-1).index_select(0, positions)
    for each in (operands.residual, operands.velocity):
        if each is not None:
            each.view(-1).index_fill_(0, positions, 0)
    return values
