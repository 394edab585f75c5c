"""Running torch calls on tensors without data, with every in-place op and write through a view turned into pure ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardplan._torch import modes
from shardplan._torch.fake import DispatchMode
from shardplan._torch.subclass import make_wrapper, no_torch_function


class Shadow(Tensor):
    """A tensor as a traced op sees it. It has a geometry, and only a dispatch mode can answer ops on it."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise AssertionError(f"{op} was called on a traced tensor after its trace")


def shadow(shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: Any) -> Tensor:
    return make_wrapper(Shadow, shape, strides, offset, None, dtype, torch.strided, device)


def functional(tensor: Tensor) -> Tensor:
    """`tensor`, as the traced code sees it."""
    return torch._to_functional_tensor(tensor)


def current_value(traced: Tensor) -> Tensor:
    """The tensor, as ops see it, that holds what `traced` is now."""
    if not torch._is_functional_tensor(traced):
        return traced
    torch._sync(traced)
    return torch._from_functional_tensor(traced)


@contextlib.contextmanager
def tracing(recorder: DispatchMode) -> Iterator[None]:
    """Only `recorder` sees the block's ops, whatever else is watching the thread."""
    with contextlib.ExitStack() as stack:
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if torch.is_anomaly_enabled():
            stack.callback(torch.set_anomaly_enabled, True, torch.is_anomaly_check_nan_enabled())
            torch.set_anomaly_enabled(False)
        stack.enter_context(modes.unwatched())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        # cuDNN's batch norm can't share statistics between ranks. Convolutions still choose cuDNN when they run.
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        # oneDNN's LSTM keeps a workspace for its backward, whose size only the kernel knows.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(recorder)
        torch._enable_functionalization(reapply_views=True)
        stack.callback(torch._disable_functionalization)
        yield


def gradients(outputs: Sequence[Tensor], edges: Sequence[Any], tangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, outside autocast, for inputs that may be unused."""
    with torch._C._DisableAutocast():
        return torch.autograd.grad(outputs, edges, tangents, allow_unused=True)
