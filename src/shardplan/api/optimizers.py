"""Hooks on the steps of optimizers that hold global tensors.

Ranks compare such an optimizer's numbers, as shards that are updated at different rates have no replica to differ from.

On CPU, or with their state on the host, stock Adam and AdamW take their fused form for a parallelized model, unless
the script has chosen a form. Left alone, they make seven passes over each parameter and allocate two temporaries.
The fused form makes one pass.
"""

from __future__ import annotations

from functools import cache
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardplan.eager.global_tensor import GlobalTensor
from shardplan.eager.offload import has_likes_on_host
from shardplan.ir.optimizer_costs import FUSED_ITEMSIZES

_switched: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()


@cache
def prefer_fused_optimizers() -> None:
    register_optimizer_step_pre_hook(_assume_same_settings)
    register_optimizer_step_pre_hook(_switch)
    register_optimizer_step_post_hook(_switch_back)


def _assume_same_settings(optimizer: Any, args: Any, kwargs: Any) -> None:
    for number, group in enumerate(optimizer.param_groups):
        job = next((p._job_mesh.job for p in group["params"] if isinstance(p, GlobalTensor)), None)
        if job is not None and job.size > 1:
            settings = ", ".join(f"{name}={group[name]}" for name in optimizer.defaults if _is_numeric(group.get(name)))
            remedy = "Every rank must give the optimizer the same settings, and a scheduler the same numbers."
            job.assumptions.assume(f"the settings of {type(optimizer).__name__}'s group {number}", settings, remedy)


def _is_numeric(setting: object) -> bool:
    """A setting that is a tensor is compared when it meets a parameter."""
    return all(map(_is_numeric, setting)) if isinstance(setting, tuple | list) else isinstance(setting, Real)


def _may_fuse(group: dict[str, Any]) -> bool:
    return (
        group["foreach"] is group["fused"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(isinstance(x, torch.Tensor) for x in (group["lr"], *group["betas"]))
        and all(map(_gains_by_fusing, group["params"]))
    )


def _gains_by_fusing(p: torch.Tensor) -> bool:
    if not (isinstance(p, GlobalTensor) and p.is_floating_point() and p.itemsize in FUSED_ITEMSIZES):
        return False
    return p.is_cpu or has_likes_on_host(p._local)


def _switch(optimizer: Any, args: Any, kwargs: Any) -> None:
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in filter(_may_fuse, optimizer.param_groups):
            _switched.setdefault(optimizer, []).append(group)
            group["fused"] = True
            for p in (p for p in group["params"] if not p.is_cpu and "step" in optimizer.state.get(p, ())):
                optimizer.state[p]["step"] = optimizer.state[p]["step"].to(p.device)  # A load leaves it on the CPU.


def _switch_back(optimizer: Any, args: Any, kwargs: Any) -> None:
    """So that the script, and a state dict, see the settings that were given."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in _switched.pop(optimizer, ()):
            group["fused"] = None
