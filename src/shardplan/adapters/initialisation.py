"""How transformers initialises a model."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from shardplan.adapters.libraries import is_transformers_model


def initialisers(model: nn.Module) -> dict[str, Callable[[nn.Module], None]]:
    """For each module inside a model of transformers, by name: the function of the nearest one that initialises it."""
    found: dict[str, Callable[[nn.Module], None]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        parent = name.rpartition(".")[0]
        if is_transformers_model(module):
            found[name] = module._init_weights
        elif name and parent in found:
            found[name] = found[parent]
    return found


def mark_as_loaded(x: Tensor) -> None:
    """transformers' initialisation then leaves it alone."""
    vars(x)["_is_hf_initialized"] = True
