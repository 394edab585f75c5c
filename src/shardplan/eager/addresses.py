"""Where plain tensors lie in memory, and whether two of them share any of it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shardplan.layout.shards import Shape
from shardplan.layout.strides import extent


def span(x: Tensor) -> tuple[int, int]:
    """The address of its first byte, and the one past its last. On the meta device, they count within its storage."""
    start = int(x.storage_offset()) * x.itemsize if x.is_meta else x.data_ptr()
    return start, start + extent(x.shape, x.stride()) * x.itemsize


def permutation(source: Tensor, x: Tensor) -> Shape | None:
    """The dims for which `x` is `source.permute(dims)`, if there are any."""
    kinds = [(span(each), each.dtype, each.is_conj(), each.is_neg()) for each in (source, x)]
    theirs, ours = (
        [(size, stride * (size > 1)) for size, stride in zip(each.shape, each.stride(), strict=True)]
        for each in (source, x)
    )
    if kinds[0] != kinds[1] or sorted(theirs) != sorted(ours):
        return None
    dims: list[int] = []
    for wanted in ours:
        dims.append(next(dim for dim, each in enumerate(theirs) if each == wanted and dim not in dims))
    return tuple(dims)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether any byte belongs to both. Blocks of columns of one matrix interleave, but share none."""
    starts, ends = zip(span(a), span(b), strict=True)
    if max(starts) >= min(ends):
        return False
    unit = math.gcd(a.itemsize, b.itemsize, starts[0] - starts[1])
    marks = torch.zeros((max(ends) - min(starts)) // unit, dtype=torch.bool, device="cpu")

    def marks_of(x: Tensor, start: int) -> Tensor:
        width = x.itemsize // unit
        strides = [stride * width for stride in x.stride()]
        return marks.as_strided((*x.shape, width), (*strides, 1), (start - min(starts)) // unit)

    marks_of(a, starts[0]).fill_(True)
    return bool(marks_of(b, starts[1]).any())
