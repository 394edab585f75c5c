"""Giving one model the adapters' methods. Its classes stay as they are, and so does every other model."""

from __future__ import annotations

import inspect
from typing import Any, cast

from torch import nn

from shardplan.adapters import saving, trl_head
from shardplan.adapters.experts import expert_modules, experts_forward
from shardplan.capture.idioms import PLAIN_FORMS
from shardplan.comm.default_job import default_job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.methods import WeakMethod

PLAIN_FORMS[trl_head.FUNCTION] = trl_head.log_probabilities


def adapt_experts(model: nn.Module) -> None:
    for module in expert_modules(model):
        method = WeakMethod(module, experts_forward)
        vars(module)["forward"] = method


def adapt_saving(model: nn.Module) -> None:
    """The models inside it too, such as the one that peft's `merge_and_unload` returns."""
    for module in filter(saving.has_save_pretrained, model.modules()):
        method = WeakMethod(module, _save_pretrained if module is model else _save_part)
        method.__signature__ = inspect.signature(cast(Any, module).save_pretrained)  # diffusers reads it.
        vars(module)["save_pretrained"] = method
    if saving.is_sentence_model(model):
        method = WeakMethod(model, _save)
        vars(model)["save"] = method


def _save(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    saving.save_as_plain_model(default_job(), model, "save", args, kwargs)


def _save_pretrained(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    saving.save_pretrained(default_job(), model, *args, **kwargs)


def _save_part(module: Any, /, *args: Any, **kwargs: Any) -> None:
    """The method of a model around it runs on rank 0 alone, and may hand it tensors that are whole already."""
    state = kwargs.get("state_dict")
    if state is None or any(isinstance(x, GlobalTensor) for x in state.values()):
        _save_pretrained(module, *args, **kwargs)
    else:
        type(module).save_pretrained(module, *args, **kwargs)
