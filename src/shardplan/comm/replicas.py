"""Giving ranks that have each computed the same shard the same bits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardplan.comm.group import Group


def take_from_first(groups: Sequence[Group], shard: Tensor) -> None:
    """In place."""
    if groups and shard.layout == torch.strided:
        dense = shard.contiguous()
        for group in groups:
            group.broadcast(dense, f"a result of shape {tuple(shard.shape)} that replicas must share")
        if dense is not shard:
            shard.copy_(dense)
