"""`reference.accumulate`, and the positions over a threshold, reading and writing each tensor once."""

from __future__ import annotations

import operator
from functools import reduce

import torch
from torch import Tensor

from shardplan.kernels import jit
from shardplan.kernels.code import I64, VECTOR_BYTES, Code, Value, Variable, minimum, type_of, where
from shardplan.kernels.compress.reference import Operands, Update
from shardplan.kernels.jit import Kernel

_BLOCK = 32
"""Entries that share one test for candidates."""
_AHEAD = 256


@Kernel
def collect(code: Code, dtype: torch.dtype, momentum: str, decay: str) -> None:
    """A task lists its candidates in `found`, from where its own entries start. Only pages that it writes exist."""
    real = type_of(dtype)
    grad, weight, velocity, residual, found, counts = code.arrays(real, real, real, real, I64, I64)
    n, share, threshold = code.integers(3)
    m, scale, rate = code.numbers(3, real)
    used = [residual, *[grad] * bool(momentum), *[velocity] * (momentum in ("plain", "nesterov"))]

    def is_candidate(at: Value, lanes: int) -> Value:
        v = residual[at, lanes]
        if momentum:
            g = grad[at, lanes] * scale
            if decay:
                w = weight[at, lanes]
                g += (where(w > 0, w.like(1), where(w < 0, w.like(-1), 0)) if decay == "l1" else w) * rate
            if momentum == "plain":
                velocity[at] = g = velocity[at, lanes] * m + g
            elif momentum == "nesterov":
                velocity[at] = u = (velocity[at, lanes] + g) * m
                g = u + g
            residual[at] = v = v + g
        bits = v.bits()
        return bits & (1 << bits.scalar.width - 1) - 1 > threshold.to(bits.scalar)

    for task in code.tasks():
        first, end = task * share, minimum(task * share + share, n)
        whole, place = end - (end - first) % _BLOCK, Variable(first)
        for start, stop, block, lanes in ((first, whole, _BLOCK, VECTOR_BYTES // dtype.itemsize), (whole, end, 1, 1)):
            for at in code.range(start, stop, block):
                for each in [*used, *[weight] * bool(decay)]:
                    for line in range(0, block, 64 // dtype.itemsize):
                        each.prefetch(at + _AHEAD + line)
                masks = (is_candidate(at + offset, lanes).mask() << offset for offset in range(0, block, lanes))
                mask = Variable(reduce(operator.or_, masks))
                with code.forever():
                    code.go_on_while(mask > 0)
                    found[place] = at + mask.lowest_bit()
                    place.set(place + 1)
                    mask.set(mask & (mask - 1))
        counts[task] = place - first


def sweep(operands: Operands, update: Update | None, threshold: int) -> Tensor:
    residual, n = operands.residual, len(operands.residual)
    threads = jit.threads_for(3 * residual.nbytes)
    share = -(-n // (threads * _BLOCK)) * _BLOCK
    found, counts = residual.new_empty(n, dtype=torch.int64), residual.new_empty(-(-n // share), dtype=torch.int64)
    m, nesterov, scale, rate, l1 = update or Update()
    momentum = "" if update is None else "none" if operands.velocity is None else "nesterov" if nesterov else "plain"
    arrays = [residual if x is None else x for x in operands]
    constants = residual.dtype, momentum, "" if not rate else "l1" if l1 else "l2"
    numbers = n, share, threshold, float(m), float(scale), float(rate)
    collect.prepare(constants, threads, len(counts), *numbers)(*arrays, found, counts)
    return torch.cat([found[task * share :][:count] for task, count in enumerate(counts.tolist())])
