"""Refusing DDP, FSDP and stock trainers around a parallelized model. Each would treat a rank's work as its own."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardplan._torch import wrappers
from shardplan.adapters import trainers
from shardplan.errors import ShardplanError

_TRAINERS = """leave out parallelize, and write one of:
    trainer = shardplan.trainer(Trainer)(model=model, ...)  # or SFTTrainer, or any other subclass
    accelerator = shardplan.Accelerator(...)
    trainer = lightning.Trainer(strategy=shardplan.LightningStrategy(), ...)  # or Fabric"""
_DDP = (
    "A parallelized model can't be inside DistributedDataParallel: its gradients are summed over the ranks already, "
    "and would come out wrong. Remove the wrapper, and call the model that shardplan.parallelize returned. If a "
    f"trainer adds the wrapper, {_TRAINERS}"
)
_FSDP = (
    "A parallelized model can't be given to FSDP: it is sharded already. Remove fully_shard or "
    'FullyShardedDataParallel, and write shardplan.parallelize(model, example, strategy="zero"). If a trainer adds '
    f"FSDP, {_TRAINERS}"
)
_STOCK = f"A stock trainer can't train a parallelized model: it would scale and save it wrongly. So {_TRAINERS}"


class _Refusal:
    """Raises when it is looked at."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __iter__(self) -> NoReturn:
        raise ShardplanError(self._message)

    __bool__ = __iter__


class _WithoutFsdp(dict[str, Any]):
    def __contains__(self, name: object) -> bool:
        if name in wrappers.APPLIED:
            raise ShardplanError(_FSDP)
        return super().__contains__(name)


def refuse_wrappers(model: nn.Module) -> None:
    """From now on they raise, before they have sent or changed anything."""
    wrappers.set_ignored_names(model, _Refusal(_DDP))
    vars(model).setdefault(trainers.PREPARED, _Refusal(_STOCK))
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            wrappers.set_applied(module, _WithoutFsdp)


def allow_accelerate(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get(trainers.PREPARED), _Refusal):
            del vars(module)[trainers.PREPARED]


def check_not_wrapped(model: nn.Module) -> None:
    """For each call of `model`, which may be a part of a wrapped module, or have been wrapped before parallelize."""
    wrapper = wrappers.running_wrapper()
    if wrapper is not None and any(module is model for module in wrapper.modules()):
        raise ShardplanError(_DDP)
    if trainers.is_in_stock_lightning(sys._getframe()):
        raise ShardplanError(_STOCK)


def check_holds_no_ddp(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ShardplanError(_DDP)
