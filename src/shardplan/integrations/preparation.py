"""What all trainers do with the models, optimizers and loaders that they are given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from shardplan._torch import modules
from shardplan.api.deferred import Deferred, deferred_of
from shardplan.api.materialize import load_weights
from shardplan.checks import check_names
from shardplan.comm import rng
from shardplan.comm.agreement import require_same
from shardplan.comm.default_job import default_job
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.engine.leaves import with_leaves
from shardplan.errors import ShardplanError
from shardplan.integrations.optimizer_states import shard_loaded_states, shard_states
from shardplan.ir.config import Config, config_from

_CONFIG = tuple(each.name for each in dataclasses.fields(Config))
SETTINGS = (*_CONFIG, "mesh", "plan", "weights")
_OF_ONE_MODEL = "plan", "weights", "pins"


class Preparation:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_names(settings, SETTINGS, "setting")
        config_from({name: x for name, x in settings.items() if name in _CONFIG})
        self.settings = {name: x for name, x in settings.items() if x is not None}
        self.has_main_model = False
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()

    def model(self, model: nn.Module, device: torch.device, is_trained: bool = True) -> None:
        """Let its first call parallelize it. The first one to be trained gets the settings that name parameters."""
        inner = modules.without_compile(model)
        if deferred_of(inner) or any(isinstance(p, GlobalTensor) for p in inner.parameters()):
            return
        if next(inner.parameters(), None) is None:  # A loss, say.
            inner.to(device)
            return
        settings, is_main = {**self.settings, "device": device}, is_trained and not self.has_main_model
        self.has_main_model |= is_trained
        if not is_main:
            is_reference = not is_trained and any(p.is_meta for p in inner.parameters())
            for name in _OF_ONE_MODEL:
                if not (is_reference and name == "weights"):
                    settings.pop(name, None)
        if not is_trained and settings.get("strategy", "auto") == "auto":  # The main model's plan counts on the room.
            settings["strategy"] = "zero"
        if modules.bypass_compile(model):
            settings.setdefault("compile", True)
        Deferred(inner, settings, is_trained).afterwards.append(self._shard_states)

    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            shard_loaded_states(optimizer)

    def _shard_states(self) -> None:
        for optimizer in self._optimizers:
            shard_states(optimizer)


def load_into(model: nn.Module, load: Callable[[], object]) -> None:
    """Call `load`, which gives the model stored values, as soon as it has memory for them."""
    if (deferred := deferred_of(model)) and deferred.lacks_values:
        deferred.afterwards.append(load)
    else:
        load()


def load_weights_into(model: nn.Module, path: Path) -> None:
    """From safetensors that hold all of the model, of which each rank reads its part."""
    if (deferred := deferred_of(model)) and deferred.lacks_values:
        deferred.settings["weights"] = path
    else:
        load_weights(default_job(), model, path)


def check_can_save(model: nn.Module) -> None:
    if (deferred := deferred_of(model)) and deferred.lacks_values:
        raise ShardplanError("The model gets its weights at its first call. Train or evaluate it before it is saved.")


def draw_alike(device: torch.device) -> None:
    """All ranks take rank 0's random state, so that they load the same batches."""
    job = default_job()
    job.network.start(device)
    rng.take_first_ranks_state(job, rng.generators_of(device))


def seed_workers_alike(loader: Any) -> None:
    """The trainers' own functions give each rank's workers other seeds."""
    function = getattr(loader, "worker_init_fn", None)
    if isinstance(function, partial) and "rank" in function.keywords:
        loader.worker_init_fn = partial(function, rank=0)


def wait_for_all() -> None:
    job = default_job()
    with job.network.while_first_rank_works():
        require_same(job, {"the call": "a barrier"}, "Every rank must call the model, and save it, outside any `if`.")


def plain(item: Any) -> Any:
    """With whole tensors in place of global ones, so that one rank alone may use them."""
    return with_leaves(lambda _, x: gather(x) if isinstance(x, GlobalTensor) else x, item)
