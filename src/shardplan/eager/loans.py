"""Shards that `to_local` has handed to the script. Writes to them pass no dispatch, so autograd's counter tells."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardplan._torch.autograd import version
from shardplan._torch.subclass import same_memory, without_torch_function
from shardplan.errors import ShardplanError
from shardplan.ops.calls import mapped, tensors_in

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
    counter = _counters.get(shard.untyped_storage()) if _counters else None
    return 0 if counter is None else version(counter)


class _ReadOnly(Tensor):
    """A shard of a converted copy, or a view of one. A write to it could not reach the ranks that hold the entries."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            given = [x for x in tensors_in((*args, *(kwargs or {}).values())) if type(x) is cls]
            versions = list(map(version, given))
            result = function(*args, **kwargs or {})
            if list(map(version, given)) != versions:
                raise ShardplanError(
                    "This shard is of a view whose entries lie on other ranks, so it can only be read. Write to the "
                    "view itself on every rank, as in x[0].zero_(), or to the to_local() of its base."
                )

            def guarded(x: Any) -> Any:
                is_view = type(x) is Tensor and any(same_memory(x, each) for each in given)
                return x.as_subclass(cls) if is_view else x

            return mapped(guarded, result) if isinstance(result, Tensor) or type(result) in (list, tuple) else result


def read_only(shard: Tensor) -> Tensor:
    """A copy of `shard`, a write to which raises. Differentiable."""
    trained = shard.requires_grad
    with torch.inference_mode(False), torch.set_grad_enabled(trained):
        return shard.clone().as_subclass(_ReadOnly)
