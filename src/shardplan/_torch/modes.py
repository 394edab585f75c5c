"""What is watching this thread's torch calls: modes, function transforms and hooks on saved tensors."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.function import Function, FunctionMeta, _SingleLevelFunction
from torch.overrides import _get_current_function_mode_stack, handle_torch_function
from torch.utils._device import DeviceContext

has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
set_grad_enabled = torch._C._set_grad_enabled
_has_transform = torch._C._are_functorch_transforms_active
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def is_transforming() -> bool:
    """Whether one of `torch.func`'s transforms, or forward-mode differentiation, is under way."""
    return _has_transform() or forward_ad._current_level >= 0


def unwrapped(x: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of function transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def foreign_watcher() -> str | None:
    """What must see each torch call of a model as it is made, if anything."""
    if is_transforming():
        return "a function transform"
    if torch._C._is_tracing():
        return "torch.jit.trace"
    others = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
    return type(others[-1]).__name__ if others else None


def pack_hook() -> Callable[..., Any] | None:
    """The function that autograd gives each tensor that it saves."""
    hooks = _top_hooks(False)
    return hooks and hooks[0]


def is_checkpoints(pack: Callable[..., Any]) -> bool:
    """Whether a pack hook belongs to `torch.utils.checkpoint`, in its forward or its recomputation."""
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


@contextlib.contextmanager
def without_saved_tensor_hooks(only: Callable[[Callable[..., Any]], bool] = bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while (hooks := _top_hooks(False)) and only(hooks[0]):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    popped = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(popped):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """No function mode, transform or hook on saved tensors sees the block's calls."""
    with contextlib.ExitStack() as stack:
        if torch._C._len_torch_function_stack():
            stack.enter_context(without_function_modes())
        if _has_transform():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if _top_hooks(False):
            stack.enter_context(without_saved_tensor_hooks())
        yield


def without_compiler() -> Any:
    """A context in which functions under `torch.compile` run as they are written."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


never_compiled: Callable[[Any], Any] = torch._disable_dynamo


def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply`, for an `autograd.Function`. This is what a function mode sees of it."""
    if has_function_mode():
        return handle_torch_function(apply_function, (), cls, *args, **kwargs)
    return apply_unseen(cls, *args, **kwargs)


def apply_unseen(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


_lock = threading.Lock()
_threads: list[int] = []


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return (apply_function if threading.get_ident() in _threads else apply_unseen)(cls, *args, **kwargs)


def announce_function(cls: Any) -> None:
    """On torch 2.16, an `apply` that was bound earlier is native. A function mode sees this before it begins."""
    if has_function_mode():
        handle_torch_function(announce_function, (), cls)


def function_forward(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """And then this, in place of `cls.forward`."""
    if has_function_mode():
        return handle_torch_function(function_forward, (), cls, *args, **kwargs)
    return type.__getattribute__(cls, "forward")(*args, **kwargs)


def _attribute(cls: Any, name: str) -> Any:
    """The native `apply` asks for `setup_context` before it looks at its arguments."""
    found = type.__getattribute__(cls, name)
    if name in ("setup_context", "forward") and threading.get_ident() in _threads and has_function_mode():
        if name == "forward":
            return functools.wraps(found)(functools.partial(function_forward, cls))
        announce_function(cls)
    return found


_APPLY = vars(Function)["apply"]
_PATCHES: dict[tuple[type, str], Any] = (
    {(_SingleLevelFunction, "apply"): classmethod(_apply)}
    if isinstance(_APPLY, classmethod)
    else {(Function, "apply"): classmethod(_apply), (FunctionMeta, "__getattribute__"): _attribute}
)


@contextlib.contextmanager
def showing_functions() -> Iterator[None]:
    """In the block, this thread's function modes see each `autograd.Function` that is applied. torch hides them."""
    with _lock:
        _threads.append(threading.get_ident())
        for (owner, name), patch in _PATCHES.items():
            setattr(owner, name, patch)
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            for owner, name in () if _threads else _PATCHES:
                setattr(owner, name, _APPLY) if owner is Function else delattr(owner, name)


def attention_backends() -> tuple[bool, ...]:
    """What `torch.nn.attention.sdpa_kernel` sets."""
    return tuple(getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in _BACKENDS)


def set_attention_backends(flags: tuple[bool, ...]) -> None:
    for name, flag in zip(_BACKENDS, flags, strict=True):
        getattr(torch._C, f"_set_sdp_use_{name}")(flag)


_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
