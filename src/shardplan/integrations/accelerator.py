"""Accelerate's `Accelerator`, as one process with the global batch."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from shardplan._torch import modules
from shardplan.api.cluster import launch_info
from shardplan.checkpoint.whole import full_state_dict
from shardplan.comm.agreement import all_gather_object
from shardplan.comm.default_job import default_job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.leaves import leaves, with_leaves
from shardplan.engine.wrappers import allow_accelerate
from shardplan.errors import needing_extra
from shardplan.host.devices import default_device
from shardplan.integrations import preparation
from shardplan.integrations.files import mapping_files, refuse, write_whole
from shardplan.integrations.preparation import SETTINGS, Preparation, plain

with needing_extra("accelerate"):
    import accelerate
    from accelerate import checkpointing
    from accelerate.state import PartialState
    from accelerate.utils import DistributedType, DynamoBackend, operations, parse_flag_from_env

_REPLACED = "deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config"
_REPLACED_BY_VARIABLE = "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM"
_BY_RANK = "on_main_process", "on_local_main_process", "on_process", "on_local_process"
_METHODS = *_BY_RANK, "wait_for_everyone", "destroy_process_group"


def detached_state(**changes: Any) -> Any:
    """A copy of the state that all of Accelerate shares, with the methods of its class."""
    state = object.__new__(PartialState)
    vars(state).update({name: x for name, x in vars(PartialState()).items() if name not in _METHODS}, **changes)
    return state


def _be_one_process(on_cpu: bool) -> None:
    """Nothing is split, gathered or scaled. The state keeps its rank, and the methods that act on one."""
    rank, size, local_rank = launch_info()
    device = torch.device("cpu") if on_cpu else default_device()
    preparation.draw_alike(device)
    shared = vars(PartialState(on_cpu))
    shared.update(distributed_type=DistributedType.NO, num_processes=1, backend=None, device=device)
    shared.update(process_index=rank, local_process_index=local_rank)
    real = detached_state(distributed_type=DistributedType.MULTI_CPU, num_processes=size)
    shared.update({name: getattr(real, name) for name in _BY_RANK})
    shared.update(wait_for_everyone=preparation.wait_for_all, destroy_process_group=lambda group=None: None)
    for name in ("broadcast", "broadcast_object_list"):
        function = getattr(operations, name)
        for module in list(sys.modules.values()) if function is not _broadcast else ():  # They import it by name.
            if getattr(module, "__dict__", {}).get(name) is function:
                setattr(module, name, _broadcast)


def _broadcast(item: Any = None, from_process: int = 0, **named: Any) -> Any:
    """Accelerate's two, which would send nothing now. Scripts use them for what only one rank has worked out."""
    item = plain(named.get("tensor", named.get("object_list", item)))
    sent = all_gather_object(default_job(), item if launch_info().rank == from_process else None)[from_process]
    tensors = dict(leaves(sent))
    if all(isinstance(x, torch.Tensor) for _, x in leaves(item)):
        return with_leaves(lambda path, x: x.copy_(tensors[path]), item)
    item[:] = sent
    return item


class Accelerator(accelerate.Accelerator):
    """Accelerate's, with its keywords, and those of `parallelize`: `mesh`, `plan`, `weights` and the settings.

    A prepared model is parallelized at its first call. A loader's batch is the global one, and all ranks load it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._preparation = Preparation({name: kwargs.pop(name) for name in SETTINGS if name in kwargs})
        refuse({name: kwargs.get(name) for name in _REPLACED})
        refuse({name: parse_flag_from_env(name) for name in _REPLACED_BY_VARIABLE})
        refuse({"save_on_each_node": getattr(kwargs.get("project_config"), "save_on_each_node", False)})
        _be_one_process(bool(kwargs.get("cpu")) or parse_flag_from_env("ACCELERATE_USE_CPU"))
        super().__init__(*args, **kwargs)
        if self.state.dynamo_plugin.backend != DynamoBackend.NO:
            self.state.dynamo_plugin.backend = DynamoBackend.NO
            self._preparation.settings.setdefault("compile", True)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        allow_accelerate(model)
        model = super().prepare_model(model, False, evaluation_mode)
        self._preparation.model(model, self.device, is_trained=not evaluation_mode)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, False)
        self._preparation.optimizer(prepared.optimizer)
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        preparation.seed_workers_alike(data_loader)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        preparation.draw_alike(self.device)
        return super().prepare(*args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        return plain(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return super().gather_for_metrics(plain(input_data), use_gather_object)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return super().reduce(plain(tensor), *args, **kwargs)

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return plain(super().clip_grad_norm_(*args, **kwargs))

    def print(self, *args: Any, **kwargs: Any) -> None:
        super().print(*plain(args), **kwargs)

    def log(self, values: Any, *args: Any, **kwargs: Any) -> None:
        super().log(plain(values), *args, **kwargs)

    def check_trigger(self) -> bool:
        """Whether any rank has set it."""
        return any(all_gather_object(default_job(), super().check_trigger()))

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        preparation.check_can_save(model)
        return full_state_dict(default_job(), model)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Only what holds global tensors needs every rank."""
        write = partial(super().save, f=f, safe_serialization=safe_serialization)
        if any(isinstance(x, GlobalTensor) for _, x in leaves(obj)):
            write_whole(obj, Path(f).parent if isinstance(f, str | os.PathLike) else ".", write)
        else:
            write(obj)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        def write(state: Any) -> None:
            with mock.patch.object(self, "get_state_dict", lambda _: state):
                accelerate.Accelerator.save_model(self, model, save_directory, *args, **kwargs)

        write_whole(_state_of(model), save_directory, write)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with (
            mock.patch.object(self, "get_state_dict", _state_of),
            mock.patch.object(accelerate.accelerator, "save_accelerator_state", _save_state),
            mock.patch.object(accelerate.accelerator, "save_custom_state", _save_custom_state),
        ):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with mock.patch.object(accelerate.accelerator, "load_accelerator_state", _load_state), mapping_files():
            super().load_state(*args, **kwargs)


def _state_of(model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
    preparation.check_can_save(model)
    return modules.without_compile(model).state_dict()


class _Saved(NamedTuple):
    """Stands for an object whose state has been gathered."""

    state: Any

    def state_dict(self) -> Any:
        return self.state


def _save_state(folder: str, weights: Any, optimizers: Sequence[Any], *args: Any, **kwargs: Any) -> Path:
    state = weights, [_Saved(each.state_dict()) for each in optimizers]
    write_whole(state, folder, lambda whole: checkpointing.save_accelerator_state(folder, *whole, *args, **kwargs))
    return Path(folder)


def _save_custom_state(item: Any, folder: str, *args: Any, **kwargs: Any) -> None:
    write_whole(
        _Saved(item.state_dict()), folder, lambda x: checkpointing.save_custom_state(x, folder, *args, **kwargs)
    )


def _load_state(
    folder: str,
    models: Sequence[nn.Module],
    optimizers: Any,
    schedulers: Any,
    loaders: Any,
    rank: int,
    scaler: Any,
    device: Any,
    load_kwargs: Any,
    **kwargs: Any,
) -> Any:
    """All ranks take rank 0's random state."""
    for number, model in enumerate(map(modules.without_compile, models)):
        ending = f"_{number}" if number else ""
        if (path := Path(folder, f"model{ending}.safetensors")).exists():
            preparation.load_weights_into(model, path)
        else:
            state = torch.load(Path(folder, f"pytorch_model{ending}.bin"), map_location="cpu", weights_only=True)
            preparation.load_into(model, partial(model.load_state_dict, state, **kwargs))
    return checkpointing.load_accelerator_state(
        folder, [], optimizers, schedulers, loaders, 0, scaler, "cpu", load_kwargs
    )
