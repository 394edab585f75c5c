"""A copy of a model to try a forward on. It shares the tensors, which a rehearsal never writes to."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardplan._torch import modules
from shardplan.capture.invocation import function_name
from shardplan.capture.modules import ModuleCall

_CANT_COPY = (TypeError, ValueError, RuntimeError, AttributeError, copy.Error, pickle.PicklingError)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = function_name(function) == "__deepcopy__" and isinstance(args[0], Tensor)
        return args[0] if is_copy else function(*args, **kwargs or {})


def copies(
    model: nn.Module, arguments: Any, with_hooks: bool, packages: Collection[str], given: Mapping[int, Any]
) -> tuple[nn.Module, Any]:
    """Of the model and its arguments. What can't be copied, such as an open file, is shared.

    The hooks of torch and of `packages` are part of how a model computes, so they stay in any case. `given` has, by
    their ids, what stands for some objects in the copy.
    """
    named = [(name, m) for name, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)]
    memo: dict[int, Any] = {id(x): x for x in (*model.parameters(), *model.modules())} | dict(given)
    memo |= {id(module): object.__new__(type(module)) for _, module in named}
    twins = {id(memo[id(module)]) for _, module in named}
    with _SharingTensors():
        for name, module in named:
            twin = memo[id(module)]
            attributes = modules.own_attributes(module)
            vars(twin).update({key: _copy(x, memo) for key, x in attributes.items() if not _is_ours(x)})
            ModuleCall(twin, name)
            for table in () if with_hooks else modules.hook_tables(twin):
                for key in [key for key, hook in table.items() if not _is_part_of_model(hook, twins, packages)]:
                    del table[key]
        args, kwargs = arguments
        return memo[id(model)], (tuple(_copy(x, memo) for x in args), {k: _copy(x, memo) for k, x in kwargs.items()})


def _copy(item: Any, memo: dict[int, Any]) -> Any:
    known = len(memo)
    try:
        return copy.deepcopy(item, memo)
    except _CANT_COPY:
        for key in list(memo)[known:]:  # They may be half made.
            del memo[key]
        return copy.copy(item) if isinstance(item, dict | list) else item


def _is_ours(attribute: Any) -> bool:
    """What `parallelize` adds to a model."""
    return type(attribute).__module__.startswith("shardplan.engine")


def _is_part_of_model(hook: Any, twins: set[int], packages: Collection[str]) -> bool:
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return package in ("torch", *packages) or id(getattr(hook, "__self__", None)) in twins


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for table in modules.global_hook_tables():
            stack.callback(table.update, dict(table))
            table.clear()
        yield
