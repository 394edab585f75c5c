"""Adding each gradient to its parameter's `grad` as soon as it is done, so that no second set of them is ever held."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan._torch import autograd
from shardplan.eager.aliasing import written
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.layout.sbp import P


def total_of(leaf: Tensor, node: Any) -> GlobalTensor | None:
    """The `grad` to which this backward would add, if nothing would see the new term on the way.

    `node` is the leaf's in autograd's graph.
    """
    if type(leaf) is not GlobalTensor or leaf._layout_hook is None or type(grad := leaf.grad) is not GlobalTensor:
        return None
    is_plain = grad._meta is leaf._meta and grad._alias is None and not grad.requires_grad and P not in grad.sbp
    return grad if is_plain and not leaf._compressed_axes and autograd.accumulates_unseen(leaf, node) else None


def add_to(total: GlobalTensor, shard: Tensor) -> None:
    total._local.add_(shard)
    written(total)
    torch.autograd.graph.increment_version(total)
