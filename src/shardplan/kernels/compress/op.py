"""An exact top-k on CPU, in one pass over memory. A sample only proposes the threshold for the candidates."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from shardplan.kernels.compress import reference
from shardplan.kernels.compress.reference import Operands, Update, magnitudes

_HITS = 16
"""How many of the k largest entries a sample should hold."""
_LEAST_SAMPLE = 1 << 11
_DEVIATIONS = 4
_FIRST_TIES = 1 << 14


def compress(operands: Operands, update: Update, k: int) -> tuple[Tensor, Tensor]:
    """Accumulate the gradient, then take the residual's k entries of largest magnitude, the first ones of a tie.

    Gives their positions and values. The velocity and the residual are 0 there afterwards.
    """
    from shardplan.kernels.compress.cpu import sweep  # LLVM takes time and memory to import.

    residual = operands.residual
    sample = _sample(operands, update, k)
    expected = len(sample) * k / len(residual)
    rank, pending = math.ceil(expected + _DEVIATIONS * math.sqrt(expected)), True
    while True:
        threshold = _largest(sample, rank) if rank <= len(sample) else -1
        found = sweep(operands, update if pending else None, threshold)
        if len(found) < k:  # Where most entries are 0, so is the threshold, and ties make up the rest.
            found = torch.cat([found, *_ties(residual, threshold, k - len(found))])
        if len(found) >= k:
            break
        rank, pending = rank * 8, False
    if len(found) > k:
        sizes = magnitudes(residual.index_select(0, found))
        kept = sizes > (least := _largest(sizes, k))
        kept[(sizes == least).nonzero()[: k - int(kept.count_nonzero()), 0]] = True
        found = found.index_select(0, kept.nonzero()[:, 0])
    return found, reference.take(operands, found)


def _sample(operands: Operands, update: Update, k: int) -> Tensor:
    """The magnitudes that some entries of the residual are about to have."""
    n = len(operands.residual)
    step = max(1, min(k // _HITS, n // _LEAST_SAMPLE))
    while math.gcd(step, n) > 1:  # Or it would meet only some columns of a matrix.
        step -= 1
    copies = Operands(*(x if x is None else x[::step].clone() for x in operands))  # type: ignore[arg-type]
    reference.accumulate(copies, update)
    return magnitudes(copies.residual)


def _largest(sizes: Tensor, rank: int) -> int:
    """The `rank`-th largest, counted from 1. `kthvalue` is several times slower, and quadratic in ties."""
    return int(np.partition(sizes.numpy(), -rank)[-rank])


def _ties(residual: Tensor, threshold: int, wanted: int) -> list[Tensor]:
    """The first positions with the magnitude `threshold`, as far as there are enough."""
    found, start, size = [], 0, max(_FIRST_TIES, 2 * wanted)
    while wanted and start < len(residual):
        found.append((magnitudes(residual[start : start + size]) == threshold).nonzero()[:wanted, 0] + start)
        wanted, start, size = wanted - len(found[-1]), start + size, 2 * size
    return found
