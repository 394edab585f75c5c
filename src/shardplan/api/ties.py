"""Tying and untying a model's parameters as its stored weights ask."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from shardplan.adapters.loading import declared_ties
from shardplan.api.held import tensor_at
from shardplan.checkpoint.sources import Source, are_equal
from shardplan.errors import ShardplanError


def names_by_tensor(model: nn.Module) -> list[list[str]]:
    """For each parameter and persistent buffer, its keys in the state dict."""
    held, found = {id(x) for x in (*model.parameters(), *model.buffers())}, defaultdict(list)
    for name, x in model.state_dict(keep_vars=True).items():
        if id(x) in held:
            found[id(x)].append(name)
    return list(found.values())


def follow_stored_ties(model: nn.Module, sources: Mapping[str, Source], where: str, undo: ExitStack) -> None:
    """As in `from_pretrained`, a tie that the config asks for holds unless both names are stored, and differ."""
    ties = declared_ties(model)
    undo.callback(ties.update, dict(ties))
    shapes = {name: x.shape for name, x in model.state_dict().items()}
    for name, origin in ties.items():
        can_be_tied = name in shapes and shapes[name] == shapes.get(origin)
        if can_be_tied and (name not in sources or origin not in sources):
            _assign(model, name, tensor_at(model, origin), undo)  # `to("meta")` has untied them.
    for names in names_by_tensor(model):
        stored = sorted((name for name in names if name in sources), key=lambda name: name in ties)
        for name in stored[1:]:
            shared = tensor_at(model, name)
            if are_equal(sources[stored[0]], sources[name], shared.dtype):
                continue
            if name not in ties or _owner(model, name) is _owner(model, stored[0]):
                raise ShardplanError(
                    f"{stored[0]} and {name} are one tensor in the model, but differ in {where}. Build the model "
                    "without tying them."
                )
            own = nn.Parameter(shared.detach().clone(), shared.requires_grad)
            _assign(model, name, own, undo)
            _train_too(shared, own, name, undo)
            del ties[name]


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _assign(model: nn.Module, name: str, x: Tensor, undo: ExitStack) -> None:
    owner, leaf = _owner(model, name), name.rpartition(".")[2]
    undo.callback(setattr, owner, leaf, getattr(owner, leaf))
    setattr(owner, leaf, x)


def _train_too(shared: Tensor, own: Tensor, name: str, undo: ExitStack) -> None:
    """An optimizer that was made before `parallelize` would otherwise never step the new parameter."""
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    for group in (group for each in optimizers for group in vars(each).get("param_groups", ())):
        if any(p is shared for p in group["params"]) and not any(p is own for p in group["params"]):
            group["params"].append(own)
            undo.callback(group["params"].pop)
            if "param_names" in group:
                group["param_names"].append(name)
                undo.callback(group["param_names"].pop)
