"""A module with other children."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it has a child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def with_children(module: nn.Module, children: Mapping[str, nn.Module]) -> nn.Module:
    """A new module that shares all else with `module`: a parameter that is assigned to one is assigned to both."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules={**module._modules, **children})
    return twin
