"""Running the experts of transformers' models as our op, which has rules, wherever they are recorded or sharded."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from shardplan.capture.stand_in import thread
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.moe.experts import experts

_MODULE = "transformers.integrations.moe"
_ACTIVATIONS = {
    **dict.fromkeys(["SiLU", "SiLUActivation"], "silu"),
    **dict.fromkeys(["GELUTanh", "NewGELUActivation"], "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
}
_OTHER_FORMS = ("has_bias", "has_post_expert_norm", "_is_expert_parallel")


def take_over_experts() -> None:
    """All of transformers' experts look up their implementation in one table. Plain models still get their own."""
    table = getattr(sys.modules.get(_MODULE), "ALL_EXPERTS_FUNCTIONS", None)
    if table is not None and "get_interface" not in vars(table):
        look_up = table.get_interface
        table.get_interface = lambda name, default: partial(_forward, look_up(name, default))


def _forward(theirs: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    down = getattr(module, "down_proj", None)
    ours = isinstance(down, GlobalTensor) or (isinstance(down, Tensor) and thread.recording is not None)
    if not ours or not (activation := _activation(module)):
        return theirs(module, *args, **kwargs)

    def run(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up = module.gate_up_proj if getattr(module, "has_gate", True) else module.up_proj
        matrices = [each.mT if module.is_transposed else each for each in (up, module.down_proj)]
        return experts(hidden_states, top_k_index, top_k_weights, matrices[0], matrices[1], activation).to(
            hidden_states.dtype
        )

    return run(*args, **kwargs)


def _activation(module: Any) -> str | None:
    """None if the experts compute anything but what our op does."""
    gate = getattr(module._apply_gate, "__func__", None)
    usual = gate is getattr(sys.modules[_MODULE], "_default_apply_gate", False) and getattr(
        module, "is_concatenated", True
    )
    if not usual or any(getattr(module, name, False) for name in _OTHER_FORMS):
        return None
    kind = type(getattr(module, "act_fn", None))
    return _ACTIVATIONS.get(kind.__name__) if kind.__module__.startswith(("torch.", "transformers.")) else None
