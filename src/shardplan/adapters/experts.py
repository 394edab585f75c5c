"""Running the experts of transformers' models as our op, which has rules."""

from __future__ import annotations

import inspect
import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from shardplan._torch import modes
from shardplan.moe.experts import experts
from shardplan.moe.gates import Clamped

_MODULE = "transformers.integrations.moe"


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose forward only hands over to transformers' common implementations."""
    if _MODULE not in sys.modules:
        return []
    kinds = set(filter(_has_common_forward, {type(module) for module in model.modules()}))
    return [module for module in model.modules() if type(module) in kinds and "forward" not in vars(module)]


def _has_common_forward(kind: type[nn.Module]) -> bool:
    theirs, forward = sys.modules[_MODULE], inspect.getattr_static(kind, "forward")
    if not inspect.isfunction(forward) or forward.__globals__ is not vars(theirs):
        return False
    return inspect.getclosurevars(forward).nonlocals["experts_interface"] is theirs.ALL_EXPERTS_FUNCTIONS


def experts_forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The forward for one of `expert_modules`."""
    activation = _activation(module)
    if activation is None:
        return type(module).forward(module, *args, **kwargs)
    return _as_our_op(module, activation, *args, **kwargs)


def _as_our_op(
    module: Any, activation: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    biases = []
    if module.has_bias:
        biases = [module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias]
    return experts(hidden_states, top_k_index, top_k_weights, up, down, activation, *biases).to(hidden_states.dtype)


def _clamped(module: Any) -> str | None:
    """A gate of the module's own is ours if it gives the same values on a grid that reaches past its limits."""
    numbers = [vars(module).get(name) for name in ("alpha", "limit")]
    if not module.has_gate or not all(isinstance(each, int | float) and math.isfinite(each) for each in numbers):
        return None
    gate = Clamped(*map(float, numbers))  # type: ignore[arg-type]
    with modes.unwatched(), torch.no_grad():
        line = torch.linspace(-3, 3, 14, dtype=torch.float64, device="cpu") * gate.limit
        grid = torch.cartesian_prod(line, line).view(-1, 4)
        return gate.name if torch.allclose(module._apply_gate(grid.clone()), gate.forward(grid), 1e-12, 1e-12) else None


def _activation(module: Any) -> str | None:
    """None if the experts compute anything but what our op does."""
    from transformers import activations
    from transformers.integrations.moe import _default_apply_gate

    if module.has_post_expert_norm or module._is_expert_parallel:
        return None
    if inspect.getattr_static(module, "_apply_gate") is not _default_apply_gate or not module.is_concatenated:
        return _clamped(module)
    names: dict[type, str] = {
        nn.SiLU: "silu",
        activations.SiLUActivation: "silu",
        activations.GELUTanh: "gelu_tanh",
        activations.NewGELUActivation: "gelu_tanh",
        activations.GELUActivation: "gelu",
        nn.ReLU: "relu",
    }
    return names.get(type(module.act_fn))
