"""On CPU, stock Adam and AdamW take their fused form for a parallelized model, unless the script has chosen a form.

Left alone, they make seven passes over each parameter and allocate two temporaries. The fused form makes one pass.
"""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardplan.core.optimizers import FUSED_ITEMSIZES
from shardplan.tensor.global_tensor import GlobalTensor

_switched: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()


@cache
def prefer_fused_optimizers() -> None:
    register_optimizer_step_pre_hook(_switch)
    register_optimizer_step_post_hook(_switch_back)


def _may_fuse(group: dict[str, Any]) -> bool:
    return (
        group["foreach"] is group["fused"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(isinstance(x, torch.Tensor) for x in (group["lr"], *group["betas"]))
        and all(
            isinstance(p, GlobalTensor) and p.is_cpu and p.is_floating_point() and p.itemsize in FUSED_ITEMSIZES
            for p in group["params"]
        )
    )


def _switch(optimizer: Any, args: Any, kwargs: Any) -> None:
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in filter(_may_fuse, optimizer.param_groups):
            _switched.setdefault(optimizer, []).append(group)
            group["fused"] = True


def _switch_back(optimizer: Any, args: Any, kwargs: Any) -> None:
    """So that the script, and a state dict, see the settings that were given."""
    for group in _switched.pop(optimizer, ()) if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else ():
        group["fused"] = None
