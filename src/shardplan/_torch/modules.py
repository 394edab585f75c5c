"""The insides of `nn.Module`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hook_tables(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The tables of one module's forward and backward hooks."""
    return [getattr(module, name) for name in _HOOKS]


def global_hook_tables() -> list[dict[int, Callable[..., Any]]]:
    """The tables of hooks that run for every module."""
    return [getattr(_module, f"_global{name}") for name in _HOOKS]


def take_over_calls(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Let `module(...)` be `call(...)`, as `Module.compile` does. A copy of the module does not inherit that."""
    vars(module)["_compiled_call_impl"] = call


def taken_over_by(module: nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a copy of the module inherits."""
    return nn.Module.__getstate__(module)


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """What `module(...)` is unless its calls are taken over."""
    return module._call_impl


def tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's attributes."""
    own = vars(module)
    return [own, own["_parameters"], own["_buffers"], own["_modules"]]


def each_once(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, breadth first, in a quarter of the time."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def load_assigns(metadata: dict[str, Any]) -> bool:
    """In a pre-hook of `load_state_dict`: whether it was called with `assign=True`."""
    return metadata.get("assign_to_params_buffers", False)


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` was given, if this is what it returned."""
    return module._modules.get("_orig_mod")


def without_compile(module: nn.Module) -> nn.Module:
    inner = inside_compiled(module)
    return module if inner is None else inner


def bypass_compile(module: nn.Module) -> bool:
    """If this is what `torch.compile` returned, let it call the module inside as it is. Returns whether it is."""
    if (inner := inside_compiled(module)) is not None:
        vars(module)["forward"] = inner.__call__
    return inner is not None
