"""The `shardplan::` ops."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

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


def runs_triton(x: Tensor) -> bool:
    """Without Triton, a GPU runs torch's own ops."""
    return x.device.type == TRITON_DEVICE and _has_triton()


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
