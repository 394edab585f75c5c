"""What a forward holds in place of a tensor that has yet to be computed. When it has been, the object becomes it."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import autograd, modes
from shardplan._torch.subclass import no_torch_function
from shardplan.eager import global_tensor
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.eager.overrides import overridable
from shardplan.errors import ShardplanError
from shardplan.ops.calls import mapped


class _Thread(threading.local):
    recording: Any = None
    """The recording that this thread's torch calls go to."""


thread = _Thread()


class StandIn(Tensor):
    """It has the tensor's geometry and no data. Autograd knows nothing of it."""

    _variable: Any

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by code that no function mode sees, such as TorchScript."""
        if thread.recording is None:
            raise lost_tensor()
        with torch.overrides.enable_reentrant_dispatch(), modes.without_function_modes():
            return thread.recording.record(op, args, kwargs or {})

    # A forward asks these all the time, and the way through the mode takes five times as long.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._variable.meta.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._variable.meta.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._variable.meta.device

    # What a global tensor has. The recording answers.

    @overridable
    def to_global(self, sbp: Any, *, mesh: Any = None) -> Any:
        raise lost_tensor()

    @overridable
    def to_local(self) -> Any:
        raise lost_tensor()

    @overridable
    def _ask(self, name: str) -> Any:
        raise lost_tensor()

    @property
    def mesh(self) -> Any:
        return self._ask("mesh")

    @property
    def sbp(self) -> Any:
        return self._ask("sbp")


def exchange(a: Any, b: Any) -> Tensor:
    """Let each of two stand-ins stand for what the other did. Gives the first."""
    autograd.swap(a, b)
    a._variable.holder, b._variable.holder = b._variable.holder, a._variable.holder
    return a


def lost_tensor() -> ShardplanError:
    return ShardplanError(
        "This tensor has no values: the forward that makes it has failed, or is still running in another thread. "
        "Use the tensor after the model has returned, or pass the other thread a copy made with tolist() or numpy()."
    )


class Forwarder(Tensor):
    """What torch still holds of a stand-in, inside a `vmap` say, after Python's object has become a plain tensor."""

    _target: Tensor

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = mapped(lambda x: x._target if type(x) is Forwarder else x, (args, kwargs or {}))
        return op(*args, **kwargs)


class _Connect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, real: Tensor, forwarder: list[Tensor]) -> Tensor:
        return forwarder[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def become(stand_in: Tensor, real: Tensor) -> Tensor:
    """Turn the object `stand_in` into the tensor `real`, whose own object must not be used again."""
    attributes = {name: value for name, value in vars(stand_in).items() if name not in ("_variable", "_pinned")}
    autograd.swap(stand_in, real)
    vars(stand_in).update(attributes)
    if autograd.is_held_by_torch(real):
        real.__dict__ = {"_target": stand_in}
        real.__class__ = GlobalTensor if isinstance(stand_in, GlobalTensor) else Forwarder
        if isinstance(real, GlobalTensor) and isinstance(stand_in, GlobalTensor):
            global_tensor.become(real, stand_in)
        if stand_in.requires_grad:
            modes.apply_unseen(_Connect, stand_in, [real])
    return stand_in
