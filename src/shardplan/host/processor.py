"""What decides between torch's CPU kernels and ours."""

from __future__ import annotations

import os
from functools import cache

import torch


@cache
def vector_lanes() -> int:
    """The floats in a vector. It is 0 where our kernels have not been measured, or if the user says no."""
    declined = os.environ.get("SHARDPLAN_TORCH_MATMUL", "0") not in ("", "0")
    return 0 if declined else {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)


@cache
def replaces_products() -> bool:
    """On AMD's processors, which alone have SSE4a."""
    return bool(vector_lanes() and torch.cpu.get_capabilities().get("sse4a")) and torch.backends.mkl.is_available()
