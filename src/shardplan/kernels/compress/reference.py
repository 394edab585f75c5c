"""The formulas, in torch ops. The kernels give the same bits: none fuses a product with a sum."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


class Update(NamedTuple):
    momentum: float = 0.0
    nesterov: bool = False
    scale: float = 1.0
    """Multiplies the gradient first, to clip it."""
    decay: float = 0.0
    l1: bool = False


class Operands(NamedTuple):
    """Contiguous vectors of one dtype, float32 or float64."""

    grad: Tensor
    weight: Tensor | None
    """Needed only for weight decay."""
    velocity: Tensor | None
    """None for error feedback alone."""
    residual: Tensor


def decayed(grad: Tensor, weight: Tensor | None, update: Update) -> Tensor:
    """The gradient after clipping and weight decay. It may be `grad` itself."""
    grad = grad if update.scale == 1 else grad * update.scale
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


def sweep(operands: Operands, update: Update | None, threshold: int) -> Tensor:
    """`accumulate`, if there is an update. Gives, ascending, where the residual's magnitude is over `threshold`."""
    if update:
        accumulate(operands, update)
    return (magnitudes(operands.residual) > threshold).nonzero()[:, 0]
