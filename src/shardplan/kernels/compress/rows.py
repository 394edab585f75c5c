"""The compress step for the rows of matrices at once, in torch ops, none of which waits for a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from shardplan.kernels.compress.reference import Operands, Update, accumulate, magnitudes, take


def compress_rows(operands: Operands, update: Update, k: int) -> tuple[Tensor, Tensor]:
    """`compress` for each row. The positions count from the start of the matrix."""
    accumulate(operands, update)
    sizes = magnitudes(operands.residual)
    largest = sizes.topk(k, sorted=False).values
    least = largest.amin(1, keepdim=True)
    ties = sizes == least
    ties &= ties.cumsum(1, dtype=torch.int32) <= (largest == least).sum(1, keepdim=True)
    found = torch.nonzero_static(ties.logical_or_(sizes > least).view(-1), size=len(sizes) * k)[:, 0]
    return found, take(operands, found)
