"""The ops whose results on a GPU can differ in their last bits from run to run, and so between replicas.

Most add with atomics. They are those that the documentation of `torch.use_deterministic_algorithms` lists, and fused
attention's backward. Convolutions are among them as cuDNN may choose their algorithm by timing. Replicas that round
apart would drift apart, so ranks that compute the same result all take the first one's.
"""

from __future__ import annotations

import re
from functools import cache

import torch

from shardplan._torch import schema
from shardplan.ir.graph import Call
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import B, Layout

DEVICE = "cuda"
_NAMES = re.compile(
    r".*convolution.*|.*(attention|ctc_loss|cudnn_rnn|embedding_bag|grid_sampler|unpool).*backward"
    r"|(_?upsample_(?!nearest)|re(flection|plication)_pad|_?adaptive_|fractional_|(avg|max)_pool3d).*backward"
    r"|index_(add|reduce)|scatter_(add|reduce)|put|(log)?cumsum(exp)?|cumprod|histc|bincount|nll_loss2d_forward"
)


@cache
def is_unsteady(op: schema.Op) -> bool:
    return op.namespace == "aten" and bool(_NAMES.fullmatch(schema.base_name(op)))


def rounds(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def may_vary(call: Call) -> bool:
    return is_unsteady(call.op) and any(spec and rounds(spec.dtype) for spec in call.outputs)


def replica_axes(layout: Layout, ranks: Mesh, first: int = 0) -> list[int]:
    """Those along which ranks hold the same shard."""
    return [axis for axis, size in enumerate(ranks.shape) if size > 1 and axis >= first and layout[axis] is B]
