"""A gradient that is computed only if something looks at it.

A kept activation, such as a model's logits, is a point of autograd's graph: what later layers send it must pass its
hooks. Mostly it has none, and the planned backward can run through it. So it is sent one of these, and if that arrives
untouched, nothing has looked.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.subclass import make_wrapper
from shardplan.eager.global_tensor import GlobalTensor, shard_of
from shardplan.eager.meta import GlobalMeta
from shardplan.interpreter.kernels import in_memory_order
from shardplan.layout.strides import memory_order
from shardplan.ops.calls import tensors_in
from shardplan.ops.registry import aten


class Debt:
    """The gradient that one output is owed by later calls of its segment."""

    def __init__(self, meta: GlobalMeta, compute: Callable[[], Tensor | None]) -> None:
        self.meta, self.compute = meta, compute
        self._tensors: list[weakref.ref[Tensor]] = []

    def tensor(self, extra: Tensor | None = None) -> Tensor:
        """That gradient, plus `extra`."""
        x = make_wrapper(Deferred, *self.meta.wrapper_arguments)
        vars(x).update(_meta=self.meta, debt=self, extra=extra)
        self._tensors.append(weakref.ref(x))
        return x

    def settle(self) -> None:
        """Give their values to those of its tensors that something still holds."""
        for each in self._tensors:
            if type(x := each()) is Deferred:
                x.force()


class Deferred(GlobalTensor):
    debt: Debt
    extra: Tensor | None

    def force(self) -> None:
        """Become an ordinary global tensor."""
        meta = self._meta
        with torch.no_grad():
            terms = [
                shard_of(x, meta.layout, meta.job_mesh) for x in (self.debt.compute(), self.extra) if x is not None
            ]
            if not terms:
                terms = [torch.zeros_like(self)._local]  # type: ignore[attr-defined]
            total = terms[0] + terms[1] if len(terms) == 2 else terms[0].clone()
        del self.debt, self.extra
        self.__class__ = GlobalTensor  # type: ignore[assignment]
        self._local = in_memory_order(total, memory_order(meta.shape, meta.strides))  # type: ignore[misc]

    @property
    def _local(self) -> Tensor:  # type: ignore[override]
        self.force()
        return self._local

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is aten.add.Tensor and not kwargs and (total := _sum(*args)) is not None:
            return total
        if op is not aten.zeros_like.default:
            with torch.overrides.enable_reentrant_dispatch():
                for x in tensors_in((*args, *kwargs.values())):
                    if type(x) is Deferred:
                        x.force()
        return GlobalTensor.__torch_dispatch__(op, types, args, kwargs)


def _sum(a: Any, b: Any) -> Tensor | None:
    """Autograd adds the gradients that reach a tensor from outside the segment. That is no reason to compute it."""
    deferred, other = (a, b) if type(a) is Deferred else (b, a)
    if type(other) not in (Tensor, GlobalTensor) or (other.shape, other.dtype) != (deferred.shape, deferred.dtype):
        return None
    return deferred.debt.tensor(other.clone() if deferred.extra is None else deferred.extra + other)
