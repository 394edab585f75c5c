"""Grouped matmuls: each expert's weights meet its own run of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan.kernels.matmul.op import matmul, product, supports

_BLOCK_BYTES = 1 << 19
"""On CPU, experts are taken a few at a time, so that their activations stay in the cache from op to op."""
_FEW_ROWS, _PANEL = 512, 384
"""MKL multiplies few rows by a wide matrix up to a third faster in panels of so many columns a thread."""


class Block(NamedTuple):
    """Consecutive experts."""

    experts: slice
    rows: slice
    counts: Sequence[int]

    def times(self, rows: Tensor, weights: Tensor, out: Tensor | None = None) -> Tensor:
        """`rows @ weights[e]` for the rows of each expert e. `rows` and `out` are the block's; `weights` are all."""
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

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """`out[e] = leftᵀ @ right` over the rows of each expert e, which is 0 for an idle one."""
        for a, b, c in zip(left.T.split(self.counts, 1), right.split(self.counts), out[self.experts], strict=True):
            matmul(a, b, c)


def blocks(counts: Sequence[int], up: Tensor) -> Iterator[Block]:
    first = start = end = 0
    for expert, count in enumerate(counts, 1):
        end += count
        if expert == len(counts) or (up.is_cpu and (end - start) * up.shape[1] * up.itemsize >= _BLOCK_BYTES):
            yield Block(slice(first, expert), slice(start, end), counts[first:expert])
            first, start = expert, end
