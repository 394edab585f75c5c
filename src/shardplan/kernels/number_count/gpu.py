"""A block counts in registers and adds to the result once. With many bins, it adds each id straight to the result."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_MOST_BLOCKS = 1024
_MOST_BINS = 1024


@triton.jit
def count(
    x, counts, total, n, row_stride, stride, upper_range, ONE_ROW: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr
):
    own = tl.zeros([max(BINS, 1)], tl.int32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < total:
        at = start + tl.arange(0, BLOCK)
        ids = tl.load(x + (at * stride if ONE_ROW else at // n * row_stride + at % n * stride), at < total, other=-1)
        inside = (ids >= 0) & (ids < upper_range)
        if BINS > 0:
            own += tl.histogram(tl.where(inside, ids, 0).to(tl.int32), BINS, inside)
        else:
            tl.atomic_add(counts + ids, 1, inside, sem="relaxed")
        start += tl.num_programs(0) * BLOCK
    if BINS > 0:
        tl.atomic_add(counts + tl.arange(0, BINS), own.to(counts.dtype.element_ty), own > 0, sem="relaxed")


def add_counts(x: Tensor, counts: Tensor) -> None:
    bins = max(64, triton.next_power_of_2(len(counts))) * (len(counts) <= _MOST_BINS)
    grid = (min(triton.cdiv(x.numel(), _BLOCK), _MOST_BLOCKS),)
    with torch.cuda.device_of(x):
        count[grid](x, counts, x.numel(), x.shape[1], *x.stride(), len(counts), len(x) == 1, bins, _BLOCK)
