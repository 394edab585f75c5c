"""What lies between an expert's two matmuls, with its derivative."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplan.ops.registry import aten

# Each with the function from the result's gradient and the input to the input's gradient.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (F.silu, aten.silu_backward.default),
    "gelu": (F.gelu, aten.gelu_backward.default),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), partial(aten.gelu_backward.default, approximate="tanh")),
    "relu": (F.relu, partial(aten.threshold_backward.default, threshold=0)),
}
_CLAMPED = "clamped"


class Plain(NamedTuple):
    """An activation of the first `width` columns, which multiplies the others if there are any."""

    activate: Callable[..., Tensor]
    derive: Callable[..., Tensor]
    width: int

    def forward(self, hidden: Tensor) -> Tensor:
        active = self.activate(hidden[:, : self.width])
        return active.mul_(hidden[:, self.width :]) if hidden.shape[1] > self.width else active

    def again(self, hidden: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The result, and the function from its gradient, which is overwritten, to that of `hidden`."""
        first, second = hidden[:, : self.width], hidden[:, self.width :]
        gate = self.activate(first)
        if not second.shape[1]:
            return gate, lambda grad: self.derive(grad, first)

        def backward(grad: Tensor) -> Tensor:
            result = torch.empty_like(hidden)
            torch.mul(grad, gate, out=result[:, self.width :])
            result[:, : self.width] = self.derive(grad.mul_(second), first)
            return result

        return gate * second, backward


class Clamped(NamedTuple):
    """g · sigmoid(alpha · g) · (u + 1), for columns that alternate between g ≤ limit and |u| ≤ limit."""

    alpha: float
    limit: float

    @property
    def name(self) -> str:
        return f"{_CLAMPED} {self.alpha!r} {self.limit!r}"

    def forward(self, hidden: Tensor) -> Tensor:
        return self.again(hidden)[0]

    def again(self, hidden: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        first, second = hidden[:, ::2], hidden[:, 1::2]
        g, u = first.clamp(max=self.limit), second.clamp(-self.limit, self.limit).add_(1)
        chance = torch.sigmoid(g * self.alpha)
        gate = g * chance

        def backward(grad: Tensor) -> Tensor:
            slope = chance + gate * (1 - chance) * self.alpha
            grads = grad * u * slope * (first <= self.limit), grad * gate * (second.abs() <= self.limit)
            return torch.stack(grads, 2).flatten(1)

        return gate * u, backward


Gate = Plain | Clamped


def is_interleaved(activation: str) -> bool:
    return activation.startswith(_CLAMPED)


def gate_of(activation: str, width: int) -> Gate:
    if is_interleaved(activation):
        return Clamped(*map(float, activation.split()[1:]))
    return Plain(*ACTIVATIONS[activation], width)
