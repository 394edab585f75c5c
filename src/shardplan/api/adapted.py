"""Giving one model the adapters' methods. Its classes stay as they are, and so does every other model."""

from __future__ import annotations

from typing import Any

from torch import nn

from shardplan.adapters import saving
from shardplan.adapters.experts import expert_modules, experts_forward
from shardplan.comm.default_job import default_job
from shardplan.engine.methods import WeakMethod


def adapt_experts(model: nn.Module) -> None:
    for module in expert_modules(model):
        method = WeakMethod(module, experts_forward)
        vars(module)["forward"] = method


def adapt_saving(model: nn.Module) -> None:
    """The models inside it too, such as the one that peft's `merge_and_unload` returns."""
    for module in filter(saving.has_save_pretrained, model.modules()):
        method = WeakMethod(module, _save_pretrained)
        vars(module)["save_pretrained"] = method


def _save_pretrained(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    saving.save_pretrained(default_job(), model, *args, **kwargs)
