"""Questions to the autograd engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` has been changed in place. Inference tensors don't count."""
    return 0 if tensor.is_inference() else tensor._version


def keeps_graph() -> bool:
    """Inside a backward: whether it was called with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchange the contents of two tensors. Unlike `torch.utils.swap_tensors`, it allows weak references and views."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    torch._C._swap_tensor_impl(a, b)


def plain_ops() -> contextlib.ExitStack:
    """A context in which ops skip autocast, autograd and its tracking of views."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch._C._DisableAutocast())
    stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
    return stack


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def will_run(node: Any) -> bool:
    """Inside a backward: whether it reaches `node`."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]


def hook_count(leaf: torch.Tensor) -> int:
    return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


def accumulates_unseen(leaf: torch.Tensor, node: Any) -> bool:
    """Inside a backward: whether `node` will add to the leaf's `grad`, with no hook on the way but one of ours."""
    if hook_count(leaf) != 1:
        return False
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:  # Only a handle leads to a node's table of hooks.
            if len(handle.hooks_dict_ref()) > 1:
                return False
    try:
        return will_run(node)
    except RuntimeError:  # Under `autograd.grad`, which takes the gradient instead.
        return False


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    """Whether anything but its Python object refers to the tensor."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def reattach_hooks(leaf: torch.Tensor, adapt_before: Callable[[Any], Any], adapt_after: Callable[[Any], Any]) -> None:
    """After `swap`, a leaf has its tables of hooks still, but autograd reads them only once they are assigned again.

    The tables stay the same objects, so handles go on working. Each hook that runs before or after the gradient is
    accumulated is replaced by its adapted form.
    """
    if (before := leaf._backward_hooks) is not None:
        before.update({key: adapt_before(hook) for key, hook in before.items()})
        leaf._backward_hooks = before
    if (after := leaf._post_accumulate_grad_hooks) is not None:
        after.update({key: adapt_after(hook) for key, hook in after.items()})
        leaf._post_accumulate_grad_hooks = after


def run_hook_last(tensor: torch.Tensor, key: int) -> None:
    """Autograd goes by the order of insertion, and ignores `move_to_end`."""
    if key in (hooks := tensor._backward_hooks or {}):
        hooks[key] = hooks.pop(key)
