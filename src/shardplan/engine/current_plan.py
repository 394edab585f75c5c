"""A model's plan, brought up to date with its parameters."""

from __future__ import annotations

import dataclasses

from torch import nn

from shardplan.eager.global_tensor import GlobalTensor
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import replicated


def with_current_parameters(plan: PlanSpec, model: nn.Module) -> PlanSpec:
    """`plan`, with the parameters that `model` has now: a script may have tied, untied or replaced some."""
    parameters = dict(model.named_parameters())
    whole = replicated(plan.mesh.ndim)
    layouts = {name: p.sbp if isinstance(p, GlobalTensor) else whole for name, p in parameters.items()}
    shapes = {name: tuple(p.shape) for name, p in parameters.items()}
    if (layouts, shapes) == (plan.layouts, plan.shapes):
        return plan
    compressed = {name: axes for name, p in parameters.items() if (axes := getattr(p, "_compressed_axes", ()))}
    regathered = tuple(name for name in plan.regathered if name in parameters)
    return dataclasses.replace(plan, layouts=layouts, shapes=shapes, compressed=compressed, regathered=regathered)
