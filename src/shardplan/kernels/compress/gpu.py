"""`reference.sweep` in Triton, reading and writing each tensor once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardplan.kernels.compress.reference import Operands, Update

_BLOCK = 2048


@triton.jit(do_not_specialize=["threshold"])
def collect(
    grad, weight, velocity, residual, found, count, numbers, n, threshold,
    MOMENTUM: tl.constexpr, DECAY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """MOMENTUM is 0 for no update, 1 for none, 2 for plain and 3 for Nesterov's. DECAY is 0, or 1 or 2 for its norm."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    v = tl.load(residual + at, inside)
    if MOMENTUM > 0:
        g = tl.load(grad + at, inside) * tl.load(numbers + 1)
        if DECAY > 0:
            w = tl.load(weight + at, inside)
            if DECAY == 1:
                w = (w > 0).to(w.dtype) - (w < 0).to(w.dtype)
            g += w * tl.load(numbers + 2)
        if MOMENTUM > 1:
            u = tl.load(velocity + at, inside)
            u = u * tl.load(numbers) + g if MOMENTUM == 2 else (u + g) * tl.load(numbers)
            tl.store(velocity + at, u, inside)
            g = u if MOMENTUM == 2 else u + g
        v += g
        tl.store(residual + at, v, inside)
    if v.dtype.primitive_bitwidth == 32:
        size = v.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    else:
        size = v.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    chosen = inside & (size > threshold)
    first = tl.atomic_add(count, tl.sum(chosen.to(tl.int32)), sem="relaxed")
    tl.store(found + first + tl.cumsum(chosen.to(tl.int32), 0) - 1, at.to(tl.int32), chosen)


def sweep(operands: Operands, update: Update | None, threshold: int) -> Tensor:
    residual, n = operands.residual, len(operands.residual)
    found, count = residual.new_empty(n, dtype=torch.int32), residual.new_zeros(1, dtype=torch.int32)
    m, nesterov, scale, rate, l1 = update or Update()
    kind = 0 if update is None else 1 if operands.velocity is None else 2 + nesterov, 0 if not rate else 2 - l1
    arrays = [residual if x is None else x for x in operands]
    numbers = residual.new_tensor([m, scale, rate])  # Triton would take Python's floats as float32.
    with torch.cuda.device_of(residual):
        collect[(triton.cdiv(n, _BLOCK),)](
            *arrays, found, count, numbers, n, threshold, *kind, _BLOCK, enable_fp_fusion=False
        )
    return found[: int(count)].sort().values.long()  # Blocks finish in any order.
