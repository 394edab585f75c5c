"""Giving one model the adapters' methods. Its classes stay as they are, and so does every other model."""

from __future__ import annotations

from typing import Any

from torch import nn

from shardplan.adapters import saving
from shardplan.adapters.experts import expert_modules, experts_forward
from shardplan.comm.default_job import default_job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.methods import WeakMethod


def adapt_experts(model: nn.Module) -> None:
    for module in expert_modules(model):
        method = WeakMethod(module, experts_forward)
        vars(module)["forward"] = method


def adapt_saving(model: nn.Module) -> None:
    """The models inside it too, such as the one that peft's `merge_and_unload` returns."""
    for module in filter(saving.has_save_pretrained, model.modules()):
        method = WeakMethod(module, _save_pretrained if module is model else _save_part)
        vars(module)["save_pretrained"] = method


def _save_pretrained(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    saving.save_pretrained(default_job(), model, *args, **kwargs)


def _save_part(module: Any, /, *args: Any, **kwargs: Any) -> None:
    """The method of a model around it runs on rank 0 alone, and may hand it tensors that are whole already."""
    state = kwargs.get("state_dict")
    if state is None or any(isinstance(x, GlobalTensor) for x in state.values()):
        _save_pretrained(module, *args, **kwargs)
    else:
        type(module).save_pretrained(module, *args, **kwargs)
