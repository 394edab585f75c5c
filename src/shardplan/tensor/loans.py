"""Shards that `to_local` has handed to the script. Writes to them pass no dispatch, so autograd's counter tells."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardplan._torch.autograd import version

_counters: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
"""For each memory that was lent, an empty tensor with the version counter of all its loans."""


def lend(shard: Tensor) -> Tensor:
    """An alias of `shard`, of which `writes` counts the changes."""
    if shard.is_inference():
        return shard.detach()
    if (counter := _counters.get(memory := shard.untyped_storage())) is None:
        with torch.inference_mode(False):
            counter = _counters[memory] = shard.new_empty(0)
    loan = counter.detach()
    loan.data = shard
    return loan


def writes(shard: Tensor) -> int:
    """How often the memory of `shard` has been changed through a loan."""
    counter = _counters.get(shard.untyped_storage())
    return 0 if counter is None else version(counter)
