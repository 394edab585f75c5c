"""What decides between torch's float32 products and ours."""

from __future__ import annotations

import os
from functools import cache

import torch


@cache
def replaces_products() -> bool:
    """On AMD's processors, which alone have SSE4a, unless the user says no."""
    declined = os.environ.get("SHARDPLAN_TORCH_MATMUL", "0") not in ("", "0")
    return bool(torch.cpu.get_capabilities().get("sse4a")) and torch.backends.mkl.is_available() and not declined
