"""Refusing DistributedDataParallel around a parallelized model: it would reduce gradients that are whole already."""

from __future__ import annotations

from typing import NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardplan._torch import ddp
from shardplan.errors import ShardplanError

_MESSAGE = (
    "A parallelized model can't be inside DistributedDataParallel: its gradients are summed over the ranks already, "
    "and would come out wrong. Remove the wrapper, and call the model that shardplan.parallelize returned. If a "
    "trainer adds the wrapper, train in a loop of your own."
)


class _Refusal:
    def __iter__(self) -> NoReturn:
        raise ShardplanError(_MESSAGE)


def refuse_ddp_around(model: nn.Module) -> None:
    """From now on, `DistributedDataParallel(model)` raises, before it has sent or changed anything."""
    ddp.set_ignored_names(model, _Refusal())


def check_outside_ddp(model: nn.Module) -> None:
    """For each call of `model`, which may be a part of a wrapped module, or have been wrapped before parallelize."""
    wrapper = ddp.running_wrapper()
    if wrapper is not None and any(module is model for module in wrapper.modules()):
        raise ShardplanError(_MESSAGE)


def check_holds_no_ddp(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ShardplanError(_MESSAGE)
