"""The `shardplan::` ops, and what decides whether a kernel runs."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.bindings import is_ordinary, nothing_watches
from shardplan.host import residence
from shardplan.host.processor import vector_lanes

_library = torch.library.Library("shardplan", "DEF")
TRITON_DEVICE = "cuda"
"""Or "cpu", to run the kernels in Triton's interpreter."""


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], differentiable: bool = False) -> Any:
    """An op for every device. This costs less than half as much a call as `torch.library.custom_op`."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardplan::{name}", fake, lib=_library)
    if not differentiable:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.shardplan, name).default


@cache
def cpu_kernels(folder: str) -> Any:
    """They import LLVM, so the first call that needs them does that."""
    return importlib.import_module(f"shardplan.kernels.{folder}.cpu")


def is_plain(x: Tensor) -> bool:
    """Whether a CPU kernel can read it, and no gradient is lost by that."""
    return x.is_cpu and is_ordinary(x) and not (x.requires_grad and torch.is_grad_enabled())


def is_plain_float32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and is_plain(x)


def runs_optional_kernels(is_compiled_ahead: bool = False) -> bool:
    """A memory limit has no room for compiling one in the middle of a step."""
    return bool(vector_lanes()) and (is_compiled_ahead or not residence.is_tight) and nothing_watches()


def runs_triton(x: Tensor) -> bool:
    """Without Triton, a GPU runs torch's own ops."""
    return x.device.type == TRITON_DEVICE and _has_triton()


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
