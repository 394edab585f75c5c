"""Compiling a function of tensors with Inductor, without Dynamo."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

Geometry = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device]
_compiled: dict[tuple[str, tuple[Geometry, ...]], Callable[..., Any]] = {}
_OPTIONS = {"emulate_precision_casts": True, "deterministic": True}
"""Ranks that chose the order of a sum by timing it would round apart."""


class CantCompile(Exception):
    """Inductor, or the compiler behind it, has given up."""


def missing_compiler(device: torch.device) -> str | None:
    """What Inductor needs for `device` and can't find."""
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton"
    from torch._inductor import config

    names = config.cpp.cxx if isinstance(config.cpp.cxx, tuple | list) else [config.cpp.cxx]
    return None if any(name and shutil.which(name) for name in names) else "a C++ compiler (install g++, or set CXX)"


def compiled(function: Callable[..., Any], inputs: tuple[Geometry, ...]) -> Callable[..., Any]:
    """`function`, for tensors of these shapes and strides. Functions that run the same ops share their code."""

    def build() -> Callable[..., Any]:
        from torch._inductor import compile as inductor
        from torch._inductor.exc import InductorError
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        with torch.no_grad():
            with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
                fakes: list[Any] = [torch.empty_strided(*each[:2], dtype=each[2], device=each[3]) for each in inputs]
                graph = make_fx(function)(*fakes)
            if (key := (graph.code, inputs)) not in _compiled:
                try:
                    _compiled[key] = inductor(graph, fakes, _OPTIONS.copy())
                except InductorError as error:
                    raise CantCompile(str(error).strip().partition("\n")[0]) from error
        return _compiled[key]

    return _builder(os.getpid()).submit(build).result()


@cache
def _builder(process: int) -> ThreadPoolExecutor:
    """Its thread is outside autograd's engine, autocast and any mode. If it ends, torch 2.11's backwards crash."""
    return ThreadPoolExecutor(1, "shardplan compiler")
