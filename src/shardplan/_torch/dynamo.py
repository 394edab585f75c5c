"""Keeping `torch.compile` out of Shardplan's own Python, which sends messages and holds shards."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_TRACEABLE = "kernels", "moe", "_torch"
_frames: Any = torch._C._dynamo.eval_frame


def never_traced(function: Function) -> Function:
    """It, and all that it calls, runs as it is written. That costs nothing a call, and imports no compiler."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def keep_out() -> None:
    """If the compiler has been imported, let it skip this package, but for the ops that a script may compile."""
    if "torch._dynamo" in sys.modules:
        _skip_package()


@functools.cache
def _skip_package() -> None:
    from torch._dynamo import trace_rules

    package = sys.modules[__name__.partition(".")[0]]
    for each in pkgutil.iter_modules(package.__path__):
        if each.ispkg and each.name not in _TRACEABLE:
            trace_rules.add(f"{package.__name__}.{each.name}")


def is_active() -> bool:
    """Whether this has been called from a function under `torch.compile`."""
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return bool(callback)
