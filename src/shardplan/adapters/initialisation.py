"""How transformers initialises a model."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from shardplan.adapters.libraries import is_transformers_model


def initialiser_of(owner: nn.Module) -> Callable[[nn.Module], None] | None:
    """The function that initialises each module inside `owner`, if that is a model of transformers."""
    return owner._init_weights if is_transformers_model(owner) else None
