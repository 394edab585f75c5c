"""An optimizer's state as trainers store it, in whole tensors, for parameters that are global or will be."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan.checkpoint.objects import parameters_of
from shardplan.eager.global_tensor import GlobalTensor, shard_of


def shard_loaded_states(optimizer: torch.optim.Optimizer) -> None:
    """From now on, a rank keeps only its part of the states that the optimizer loads."""
    waiting: dict[Tensor, Any] = {}

    def before(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        states = dict(saved["state"])
        for number, p in zip(numbers, parameters_of(optimizer), strict=False):  # torch reports a mismatch.
            if number in states and p.is_meta:  # torch would move it there.
                waiting[p] = states.pop(number)
            elif number in states and isinstance(p, GlobalTensor):
                states[number] = {key: _like(p, key, x) for key, x in states[number].items()}
        return {**saved, "state": states}

    def after(optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.update(waiting)
        waiting.clear()

    optimizer.register_load_state_dict_pre_hook(before)
    optimizer.register_load_state_dict_post_hook(after)


def shard_states(optimizer: torch.optim.Optimizer) -> None:
    """After some of its parameters have become global."""
    if optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())


def _like(p: GlobalTensor, key: Any, x: Any) -> Any:
    """Other tensors are copied too, as they may lie in a mapped file."""
    if type(x) is not Tensor:
        return x
    if x.shape != p.shape or key == "step":
        return x.clone()
    state: Any = torch.empty_like(p, dtype=x.dtype, requires_grad=False)
    state._local.copy_(shard_of(x, state.sbp, state._job_mesh))
    return state
