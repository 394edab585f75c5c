"""Grouped matmuls: each expert's weights meet its own run of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplan.host.devices import uploaded
from shardplan.host.memory import new_buffer
from shardplan.kernels.matmul.op import matmul, product, supports

_BLOCK_BYTES = 1 << 19
"""On CPU, experts are taken a few at a time, so that their activations stay in the cache from op to op."""
_FEW_ROWS, _PANEL = 512, 384
"""MKL multiplies few rows by a wide matrix up to a third faster in panels of so many columns a thread."""
_ALIGNMENT, _MOST_GROUPS = 16, 1024
"""What `grouped_mm` demands: of the bytes in a row, and of the number of experts."""


class Block(NamedTuple):
    """Consecutive experts."""

    experts: slice
    rows: slice
    counts: Sequence[int]
    ends: Tensor | None = None
    """Set if the block has all experts, and one kernel takes them all: where the rows of each end."""

    def times(self, rows: Tensor, weights: Tensor, out: Tensor | None = None) -> Tensor:
        """`rows @ weights[e]` for the rows of each expert e. `rows` and `out` are the block's; `weights` are all."""
        if self.ends is not None:
            result = F.grouped_mm(rows.contiguous(), _dense(weights), offs=self.ends)
            return result if out is None else out.copy_(result)
        out = rows.new_empty(len(rows), weights.shape[2]) if out is None else out
        for a, b, c in zip(rows.split(self.counts), weights[self.experts], out.split(self.counts), strict=True):
            if supports(a, b, out=c):
                product(a, b, out=c)
            elif a.is_cpu and len(a) <= _FEW_ROWS and b.shape[1] > 2 * (width := _PANEL * torch.get_num_threads()):
                for panel, part in zip(b.split(width, 1), c.split(width, 1), strict=True):
                    torch.mm(a, panel, out=part)
            else:
                torch.mm(a, b, out=c)
        return out

    def plus(self, rows: Tensor, biases: Tensor | None) -> Tensor:
        """Add `biases[e]` to the rows of each expert e, in place."""
        if biases is None or not rows.numel():
            return rows
        counts = uploaded(self.counts, rows.device)
        return rows.add_(biases[self.experts].repeat_interleave(counts, 0, output_size=len(rows)))

    def sums(self, rows: Tensor) -> Tensor:
        """Of the rows of each of the block's experts."""
        starts = uploaded([0, *accumulate(self.counts[:-1])], rows.device)
        return F.embedding_bag(torch.arange(len(rows), device=rows.device), rows, starts, mode="sum")

    def outer(self, left: Tensor, right: Tensor, out: Tensor | None, experts: int) -> Tensor:
        """`out[e] = leftᵀ @ right` over the rows of each expert e, which is 0 for an idle one. `out` has all."""
        if self.ends is not None:
            out = F.grouped_mm(left.contiguous().T, right.contiguous(), offs=self.ends)
            idle = [expert for expert, count in enumerate(self.counts) if not count]
            return out.index_fill_(0, uploaded(idle, out.device), 0) if idle else out
        out = new_buffer(left, (experts, left.shape[1], right.shape[1])) if out is None else out
        for a, b, c in zip(left.T.split(self.counts, 1), right.split(self.counts), out[self.experts], strict=True):
            matmul(a, b, c)
        return out


def _dense(weights: Tensor) -> Tensor:
    return weights if weights.mT.is_contiguous() else weights.contiguous()


def has_grouped_kernel(weights: Tensor) -> bool:
    """Elsewhere, `grouped_mm` is a loop that first waits for the GPU."""
    is_recent = weights.is_cuda and torch.cuda.get_device_capability(weights.device)[0] in (9, 10)
    return is_recent and weights.dtype == torch.bfloat16


def blocks(counts: Sequence[int], up: Tensor, down: Tensor) -> Iterator[Block]:
    is_aligned = all(size and size * up.itemsize % _ALIGNMENT == 0 for size in down.shape[1:])
    if has_grouped_kernel(up) and is_aligned and any(counts) and len(counts) < _MOST_GROUPS:
        ends = uploaded(list(accumulate(counts)), up.device, torch.int32)
        yield Block(slice(None), slice(None), counts, ends)
        return
    first = start = end = 0
    for expert, count in enumerate(counts, 1):
        end += count
        if expert == len(counts) or (up.is_cpu and (end - start) * up.shape[1] * up.itemsize >= _BLOCK_BYTES):
            yield Block(slice(first, expert), slice(start, end), counts[first:expert])
            first, start = expert, end
