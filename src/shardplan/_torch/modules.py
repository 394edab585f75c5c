"""The insides of `nn.Module`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The forward and backward hooks of one module."""
    return [hook for name in _HOOKS for hook in getattr(module, name).values()]


def global_hook_tables() -> list[dict[int, Callable[..., Any]]]:
    """The tables of hooks that run for every module."""
    return [getattr(_module, f"_global{name}") for name in _HOOKS]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's attributes."""
    own = object.__getattribute__(module, "__dict__")
    return [own, own["_parameters"], own["_buffers"], own["_modules"]]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def load_assigns(metadata: dict[str, Any]) -> bool:
    """In a pre-hook of `load_state_dict`: whether it was called with `assign=True`."""
    return metadata.get("assign_to_params_buffers", False)
