"""Any argmax as one over the middle dim of a tensor of three."""

from __future__ import annotations

from typing import NamedTuple

import torch

from shardplan.layout.shards import Shape
from shardplan.layout.strides import dense_strides, merged_dims

INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0xFF << 23, torch.float64: 0x7FF << 52}


class Problem(NamedTuple):
    """Entry (o, i, j) lies at o·outer_stride + i·step + j. If `inner` is 1, so is `step`."""

    outer: int
    n: int
    inner: int
    outer_stride: int
    step: int


def problem_of(shape: Shape, strides: Shape, dim: int) -> tuple[Problem, Shape] | None:
    """With the strides that the results then have; or None if the tensor has to be copied first."""
    others = [d for d in range(len(shape)) if d != dim]
    order = sorted(range(len(others)), key=lambda at: -strides[others[at]])
    runs = merged_dims([shape[others[at]] for at in order], [strides[others[at]] for at in order])
    inner = runs.pop()[0] if strides[dim] != 1 and runs and runs[-1][1] == 1 else 1
    if len(runs) > 1 or (inner == 1 and strides[dim] != 1):
        return None
    outer, outer_stride = runs[0] if runs else (1, 0)
    result = dense_strides(tuple(shape[d] for d in others), tuple(order))
    return Problem(outer, shape[dim], inner, outer_stride, strides[dim]), result
