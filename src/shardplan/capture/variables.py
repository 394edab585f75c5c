"""Following the tensors of a forward through views and writes, so that a tape has each value once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.subclass import make_wrapper, memory_number
from shardplan.capture.invocation import View
from shardplan.capture.meta import TensorMeta
from shardplan.capture.stand_in import StandIn
from shardplan.eager.global_tensor import GlobalTensor


class Variable:
    """A tensor as the forward sees it: a stand-in, or a real tensor that it has used."""

    __slots__ = ("holder", "meta", "parent", "root", "trained", "value", "version", "view", "writer")

    holder: Callable[[], Tensor | None]
    """Gives the object that the forward holds, while it does."""
    parent: Variable
    view: View
    """For a view: how it was made from `parent`."""

    def __init__(self, writer: object, value: int, meta: TensorMeta) -> None:
        self.writer, self.meta = writer, meta
        self.value = value
        """The tape's value for what it holds now."""
        self.root: Variable | None = None
        """For a view, the variable that owns the memory."""
        self.version = 0
        """How often the memory had been written to when `value` was set."""
        self.trained = False
        """Whether autograd has seen one of those writes."""

    def stand_in(self) -> Tensor:
        x = make_wrapper(StandIn, *self.meta.wrapper)
        x._variable = self
        self.holder = weakref.ref(x)
        return x

    def chain(self) -> list[View]:
        """The views that lead from the root to this variable."""
        return [] if self.root is None else [*self.parent.chain(), self.view]


class RealVariable(Variable):
    __slots__ = ("position", "snapshot", "tensor")

    def __init__(self, writer: object, value: int, meta: TensorMeta, tensor: Tensor, position: int) -> None:
        super().__init__(writer, value, meta)
        self.tensor, self.position, self.holder = tensor, position, weakref.ref(tensor)
        self.snapshot = tensor.detach().clone() if _may_change_unseen(tensor) else None

    def has_changed(self) -> bool:
        return self.snapshot is not None and not _same_bits(self.snapshot, self.tensor)

    def original(self) -> Tensor:
        """The tensor as it was when it was first read."""
        return self.snapshot if self.snapshot is not None and self.has_changed() else self.tensor


def _may_change_unseen(x: Tensor) -> bool:
    """Memory that torch shares, with NumPy for example, is the memory that it can't resize."""
    return type(x) is Tensor and x.is_cpu and not x.requires_grad and not x.untyped_storage().resizable()


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.is_floating_point() and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))


def memory_key(x: Any) -> Hashable:
    """Equal for tensors that may share memory."""
    while isinstance(x, GlobalTensor) and x._alias is not None:
        x = x._alias.source
    return memory_number(x._local if isinstance(x, GlobalTensor) else x)
