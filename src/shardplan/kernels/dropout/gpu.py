"""The mask in one pass."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit(do_not_specialize=["total", "width", "below"])
def mix(rows, columns, table, total, width, below, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < total
    state = tl.load(rows + at // width, inside, other=0) + tl.load(columns + at % width, inside, other=0)
    state = (state ^ ((state >> 16) & 0xFFFF)) * 0x7FEB352D
    state = (state ^ ((state >> 15) & 0x1FFFF)) * -0x7B935975
    tl.store(table + at, state < below, inside)


def compare(rows: Tensor, columns: Tensor, below: int, table: Tensor) -> None:
    with torch.cuda.device_of(table):
        mix[(triton.cdiv(table.numel(), _BLOCK),)](rows, columns, table, table.numel(), len(columns), below, _BLOCK)
