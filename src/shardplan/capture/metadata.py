"""The torch calls that a stand-in answers itself, or that are about no tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan._torch import modes


def getter(name: str) -> Any:
    """What a function mode is given when the attribute is read."""
    return getattr(Tensor, name).__get__


_ATTRIBUTES = """shape dtype device ndim layout itemsize nbytes is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mkldnn
    is_nested is_quantized is_sparse is_sparse_csr"""
_METHODS = """size dim ndimension numel nelement stride element_size is_contiguous is_floating_point is_complex
    is_signed is_conj is_neg is_same_size is_inference get_device dim_order __len__ __dir__"""
_FUNCTIONS = "numel is_floating_point is_complex is_same_size result_type device"

METADATA = frozenset(
    [
        *map(getter, _ATTRIBUTES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(getattr(torch, name) for name in _FUNCTIONS.split()),
        modes.set_grad_enabled,
    ]
)
