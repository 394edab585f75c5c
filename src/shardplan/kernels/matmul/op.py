"""Which products go to the kernel, and the ops that it stands in for."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.bindings import nothing_watches
from shardplan.host.processor import replaces_products, vector_lanes
from shardplan.kernels.library import cpu_kernels, is_plain_float32
from shardplan.layout.shards import Shape
from shardplan.ops.registry import aten, kernel_overrides

LEAST = 32 if vector_lanes() == 8 else 4, 4, 48, 1 << 21
"""Of m, k and n, and of the multiplications in all. Under these, torch is as fast."""


def are_dot_products(lanes: int, m: int, k: int, left: Shape, right: Shape) -> bool:
    """Whether matrices with these strides have so few rows that packing would take longer than the product."""
    return m * lanes <= 256 and k >= 8 * lanes and left[1] == right[0] == 1


def compile_products() -> None:
    """Ahead of the steps, so that none has LLVM's code in resident memory beside its tensors."""
    if replaces_products():
        for turned in itertools.product((False, True), repeat=2):
            cpu_kernels("matmul").multiply.compile((vector_lanes(), *turned))


def supports(a: Tensor, b: Tensor, ndim: int = 2, out: Tensor | None = None) -> bool:
    """Whether `product` is right and faster for these. No timing decides, so replicas and reruns get equal bits."""
    if not (replaces_products() and nothing_watches() and is_plain_float32(a) and is_plain_float32(b)) or (
        out is not None and out.stride(-1) != 1
    ):
        return False
    left, right = a.shape, b.shape
    if not (len(left) == ndim == len(right) and left[-1] == right[-2] and (ndim == 2 or left[0] == right[0])):
        return False
    (m, k), n, strides, lanes = left[-2:], right[-1], (a.stride(), b.stride()), vector_lanes() or 16
    if ndim == 2 and m and are_dot_products(lanes, m, k, *strides):
        return k * n >= LEAST[3] // 32
    large = m >= LEAST[0] and k >= LEAST[1] and n >= LEAST[2] and a.numel() * n >= LEAST[3]
    return large and 1 in strides[0][-2:] and 1 in strides[1][-2:]


def product(a: Tensor, b: Tensor, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`addend + a @ b`. `addend` and `out` have the result's shape and contiguous rows, and may be one tensor."""
    out = a.new_empty((*a.shape[:-1], b.shape[-1])) if out is None else out
    cpu_kernels("matmul").run(vector_lanes() or 16, a, b, addend, out)
    return out


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b`, by the faster kernel."""
    return product(a, b, out=out) if supports(a, b, 3 if a.ndim == 3 else 2, out) else torch.matmul(a, b, out=out)


def _plain(op: Any, ndim: int, a: Tensor, b: Tensor) -> Tensor:
    return product(a, b) if supports(a, b, ndim) else op(a, b)


def _biased(op: Any, ndim: int, bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    if supports(a, b, ndim) and is_plain_float32(bias) and all(scale == 1 for scale in scales.values()):
        if (addend := bias.expand(*a.shape[:-1], b.shape[-1])).stride(-1) == 1:
            return product(a, b, addend)
    return op(bias, a, b, **scales)


FORMS: dict[Any, Any] = {
    op.default: partial(form, schema.entry_point(op.default), ndim)
    for op, form, ndim in (
        (aten.mm, _plain, 2),
        (aten.bmm, _plain, 3),
        (aten.addmm, _biased, 2),
        (aten.baddbmm, _biased, 3),
    )
}
if replaces_products():
    kernel_overrides.update(FORMS)
