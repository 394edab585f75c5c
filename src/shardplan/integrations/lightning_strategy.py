"""A strategy for Lightning's `Trainer` and for Fabric, as one process with the global batch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardplan.api.cluster import launch_info
from shardplan.api.deferred import deferred_of
from shardplan.api.example import Call, ExampleRejected
from shardplan.comm.agreement import all_gather_object, broadcast_object
from shardplan.comm.default_job import default_job
from shardplan.engine.methods import WeakMethod
from shardplan.errors import needing_extra
from shardplan.host.devices import default_device
from shardplan.integrations import preparation
from shardplan.integrations.files import write_whole
from shardplan.integrations.preparation import Preparation, plain

with needing_extra("lightning"):
    import torchmetrics
    from lightning import fabric, pytorch
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.utilities.device_dtype_mixin import _update_properties
    from lightning.fabric.utilities.rank_zero import rank_zero_only
    from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
    from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
    from lightning_utilities.core.rank_zero import rank_zero_only as shared_rank_zero_only


class _MappedFiles(fabric.plugins.TorchCheckpointIO):
    """A rank reads only its part of a local file."""

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        if not os.path.isfile(path):
            return super().load_checkpoint(path, map_location, weights_only)
        return torch.load(path, map_location, weights_only=weights_only, mmap=True)


class _AsOneProcess:
    """What the strategies of the Trainer and of Fabric have in common."""

    _preparation: Preparation
    _checkpoint_io: Any
    _launcher: Any
    _launcher_class: Any
    accelerator: Any
    cluster_environment: Any
    parallel_devices: Any
    num_nodes = 1
    world_size, is_distributed, distributed_sampler_kwargs = 1, False, None

    @property
    def global_rank(self) -> int:
        return self.cluster_environment.global_rank() if self._launcher else launch_info().rank

    @property
    def local_rank(self) -> int:
        return self.cluster_environment.local_rank() if self._launcher else launch_info().local_rank

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        if devices[0].type == "cuda" and self.local_rank >= len(devices):
            return default_device()
        return devices[self.local_rank % len(devices)]

    @property
    def checkpoint_io(self) -> Any:
        self._checkpoint_io = self._checkpoint_io or _MappedFiles()
        return super().checkpoint_io  # type: ignore[misc]

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    def _configure_launcher(self) -> None:
        """Without torchrun or the like, Lightning starts a process for each device."""
        environment, count = self.cluster_environment, len(self.parallel_devices)
        nodes = getattr(self, "_num_nodes", self.num_nodes)
        is_alone = isinstance(environment, LightningEnvironment) and not (dist.is_initialized() or "RANK" in os.environ)
        if is_alone and count * nodes > 1 and ("NODE_RANK" in os.environ or launch_info().world_size == 1):
            self._launcher = self._launcher_class(environment, count, nodes)
            environment.set_global_rank(environment.node_rank() * count + environment.local_rank())
            environment.set_world_size(count * nodes)
        rank_zero_only.rank = shared_rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def setup_environment(self) -> None:
        if self._launcher:
            os.environ["RANK"] = str(self.global_rank)
        self.accelerator.setup_device(self.root_device)
        preparation.draw_alike(self.root_device)
        torchmetrics.metric.jit_distributed_available = _never

    def _prepare(self, model: nn.Module) -> None:
        preparation.draw_alike(self.root_device)
        for metric in (each for each in model.modules() if isinstance(each, torchmetrics.Metric)):
            metric.to(self.root_device).distributed_available_fn = _never
        _update_properties(model, device=self.root_device)
        self._preparation.model(model, self.root_device)
        if deferred := deferred_of(model):
            deferred.shared = vars(model).get("_trainer"), vars(model).get("_fabric")

    def process_dataloader(self, dataloader: Any) -> Any:
        preparation.seed_workers_alike(dataloader)
        return dataloader

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return plain(tensor)

    all_reduce = all_gather = reduce

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(all_gather_object(default_job(), bool(decision)))

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if dist.is_initialized():
            preparation.wait_for_all()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not dist.is_initialized():
            return obj
        job = default_job()
        return all_gather_object(job, obj)[src] if src else broadcast_object(job, obj)

    def _write(self, state: Any, path: Any, options: Any) -> None:
        folder = "." if "://" in str(path) else Path(path).parent
        write_whole(state, folder, lambda whole: self.checkpoint_io.save_checkpoint(whole, path, options))


def _never() -> bool:
    """Each rank's metrics have seen the whole batch, so they are not to be summed."""
    return False


class LightningStrategy(_AsOneProcess, pytorch.strategies.ParallelStrategy):  # type: ignore[misc]
    """For `lightning.Trainer(strategy=)` and `Fabric(strategy=)`, with the keywords of `parallelize`.

    Those are `mesh`, `plan`, `weights` and the settings. The model is parallelized at its first batch. A loader's batch
    is the global one, and all ranks load it.
    """

    _launcher_class, _precision = _SubprocessScriptLauncher, None
    restore_checkpoint_after_setup = True
    lightning_module: Any

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._preparation = Preparation(settings)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """The first sign of who is using it. Fabric's strategies have methods of the same names that do otherwise."""
        if not isinstance(accelerator, pytorch.accelerators.Accelerator):
            self.__class__ = _FabricStrategy  # type: ignore[assignment]
            fabric.strategies.ParallelStrategy.__init__(self)  # type: ignore[arg-type]
            vars(self)["_backward_sync_control"] = _NothingToSkip()
        self._accelerator = accelerator

    def model_to_device(self) -> None:
        """Only its shards go there."""

    def _setup_model(self, model: nn.Module) -> nn.Module:
        self._prepare(model)
        method = WeakMethod(model, _log)
        vars(model)["log"] = method
        return model

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._preparation.optimizer(optimizer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        with self.precision_plugin.train_step_context():
            self._plan_for(batch)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            return _with_plain_loss(self.lightning_module.training_step(*args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """The check before training comes first."""
        if args and self.lightning_module.trainer.sanity_checking:
            with self.precision_plugin.train_step_context():
                self._plan_for(args[0])
        return super().validation_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return plain(super().predict_step(*args, **kwargs))

    def _plan_for(self, batch: Any) -> None:
        """For the whole `training_step`. One that steps its optimizers can't be tried, so its first call decides."""
        module = self.lightning_module
        if (deferred := deferred_of(module)) and module.automatic_optimization:
            args = (batch, 0) if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else (batch,)
            with contextlib.suppress(ExampleRejected):
                deferred.plan_for([Call(args, {}, _silent_training_step)])

    def lightning_module_state_dict(self) -> dict[str, Any]:
        preparation.check_can_save(self.lightning_module)
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        self._write(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        preparation.load_into(self.lightning_module, partial(super().load_model_state_dict, checkpoint, strict))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """The shards stay on their device."""
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()


fabric.strategies.Strategy.register(LightningStrategy)


def _log(module: Any, /, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """Without `sync_dist`, which does nothing here, Lightning advises it."""
    kwargs = kwargs if len(args) > 6 else {**kwargs, "sync_dist": True}
    type(module).log(module, name, plain(value), *args, **kwargs)


def _silent_training_step(module: Any) -> Any:
    vars(module).update(dict.fromkeys(["log", "print"], lambda *args, **kwargs: None))
    return module.training_step


def _with_plain_loss(returned: Any) -> Any:
    """Loggers read it on one rank."""
    return (
        {**returned, "loss": plain(returned["loss"])}
        if isinstance(returned, Mapping) and "loss" in returned
        else plain(returned)
    )


class _NothingToSkip(fabric.strategies.strategy._BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return contextlib.nullcontext()


class _FabricStrategy(_AsOneProcess, fabric.strategies.ParallelStrategy):  # type: ignore[misc]
    _launcher_class = fabric.strategies.launchers._SubprocessScriptLauncher

    def module_to_device(self, module: nn.Module) -> None:
        """Only its shards go there."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._prepare(module)
        return module

    def setup_optimizer(self, optimizer: Any) -> Any:
        self._preparation.optimizer(optimizer)
        return optimizer

    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> Any:
        return plain(super().clip_gradients_norm(*args, **kwargs))

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        preparation.check_can_save(module)
        return super().get_module_state_dict(module)

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        self._write(self._convert_stateful_objects_in_state(state, filter or {}), path, storage_options)

    def load_module_state_dict(self, module: nn.Module, state_dict: Any, strict: bool = True) -> None:
        preparation.load_into(module, partial(super().load_module_state_dict, module, state_dict, strict))
