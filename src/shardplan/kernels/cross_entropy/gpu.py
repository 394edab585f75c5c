"""The gradient in one pass."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def differences(logs, scales, labels, out, width, row_stride, stride, BLOCK: tl.constexpr):
    tiles = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    at = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(scales + row)
    chances = tl.exp(tl.load(logs + row * row_stride + at * stride, at < width, other=0).to(scale.dtype))
    tl.store(out + row * width + at, tl.where(at == tl.load(labels + row), chances - 1, chances) * scale, at < width)


def gradient(logs: Tensor, scales: Tensor, labels: Tensor) -> Tensor:
    out, (rows, width) = logs.new_empty(logs.shape), logs.shape
    block = min(_BLOCK, triton.next_power_of_2(width))
    with torch.cuda.device_of(logs):
        differences[(rows * triton.cdiv(width, block),)](
            logs, scales.contiguous(), labels.contiguous(), out, width, *logs.stride(), block
        )
    return out
