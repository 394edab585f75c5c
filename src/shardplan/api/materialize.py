"""Giving a model values that no rank ever holds whole: from files, or by its own initialisation, run on shards."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardplan._torch import autograd, modules
from shardplan.adapters.initialisation import initialiser_of
from shardplan.api.held import held_data
from shardplan.api.sharding import replace_parameter, restore_parameter
from shardplan.api.shared_memory import model_aliases
from shardplan.checkpoint.weights import Weights
from shardplan.comm import rng
from shardplan.comm.agreement import failing_together
from shardplan.comm.job import JobMesh
from shardplan.eager.creation import allocate
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.ir.names import modules_around
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import replicated
from shardplan.layout.strides import memory_order


def tensor_names(model: nn.Module) -> dict[str, list[str]]:
    """All the names of each tensor that the model's modules hold, under the first."""
    found: dict[int, list[str]] = {id(p): [name] for name, p in model.named_parameters()}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, x in (item for table in modules.tables(module) for item in table.items()):
            if isinstance(x, Tensor):
                found.setdefault(id(x), []).append(f"{prefix}.{name}".lstrip("."))
    return {names[0]: list(dict.fromkeys(names)) for names in found.values()}


def _tensor(model: nn.Module, name: str) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(owner), leaf)


def materialize(
    model: nn.Module,
    plan: PlanSpec,
    job_mesh: JobMesh,
    device: torch.device,
    weights: Weights | None,
    keys: Mapping[str, str],
) -> None:
    """Give this rank its shard of each tensor that is on the meta device or in `keys`; or else change nothing."""
    blank = [name for name in tensor_names(model) if name in keys or _tensor(model, name).is_meta]
    shared = model_aliases(model)
    held: dict[str, Any] = held_data(model)
    # A memory gets its values once, under the name of the first parameter that lies on it.
    source = {name: alias.source for name, alias in shared.items()}
    wanted, stored = ({source.get(name, name) for name in each} for each in (blank, keys))
    names = {name: each for name, each in tensor_names(model).items() if name in wanted}
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        for name, aliases in names.items():
            old = _tensor(model, name)
            if name in plan.layouts:
                order = memory_order(old.shape, old.stride())
                new = allocate(tuple(old.shape), plan.layouts[name], job_mesh, old.dtype, device, order)
                undo.callback(restore_parameter, old, replace_parameter(old, new))
                continue
            buffer = torch.empty_like(old, device=device)
            for owner, _, leaf in (alias.rpartition(".") for alias in aliases):
                undo.callback(setattr, model.get_submodule(owner), leaf, old)
                setattr(model.get_submodule(owner), leaf, buffer)
        for name, alias in shared.items():
            if alias.source in names:
                old, view = held[name], alias.view(held[alias.source])
                undo.callback(restore_parameter, old, replace_parameter(old, view))
        if unset := [name for name in names if name not in stored]:
            generators = rng.generators_of(device)
            with (
                rng.restoring(generators, python=True),
                rng.following_first_rank(job_mesh.job, generators, python=True),
            ):
                _initialise(model, unset)
        with failing_together(job_mesh.job, "parallelize (reading the weights)"):
            for name, key in keys.items():
                assert weights is not None
                x = _tensor(model, name)
                local, layout = (x._local, x.sbp) if isinstance(x, GlobalTensor) else (x, replicated(plan.mesh.ndim))
                weights.read(key, local, layout, job_mesh)
        undo.pop_all()


def _initialise(model: nn.Module, names: Collection[str]) -> None:
    """By the conventions that there are, in turn, until every tensor has been written: a NaN shows one that has not."""
    marked = {}
    for name in names:
        x = _tensor(model, name)
        x.fill_(torch.nan if x.is_floating_point() or x.is_complex() else 0)
        marked[name] = x, autograd.version(x)

    def is_unset(name: str) -> bool:
        x = _tensor(model, name)
        if x.is_floating_point() or x.is_complex():
            return x.is_meta or bool(x.isnan().any().item())
        return x is marked[name][0] and autograd.version(x) == marked[name][1]

    # Children come first, so that a parent has the last word.
    tree = sorted(model.named_modules(), key=lambda item: -item[0].count(".") - bool(item[0]))
    by_name = dict(tree)
    for convention in ("_init_weights", "reset_parameters", "_reset_parameters", "init_weights"):
        if convention != "_reset_parameters":  # Which, in torch's attention, overrides what its children have drawn.
            around = {each for name in names for each in (*modules_around(name), "")}
        for prefix, module in (item for item in tree if item[0] in around):
            if convention == "_init_weights":  # The nearest model around a module initialises it.
                owners = (by_name[each] for each in (prefix, *modules_around(prefix), ""))
                methods = (initialiser_of(each) or getattr(each, convention, None) for each in owners)
                if initialise := next(filter(None, methods), None):
                    initialise(module)
            elif hasattr(module, convention) and not hasattr(module, "_init_weights"):
                getattr(module, convention)()
        names = list(filter(is_unset, names))
    if names:
        raise ShardplanError(
            f"The model is on the meta device, and nothing gives {', '.join(list(names)[:4])} values. Set them in a "
            'reset_parameters method of their module, or make a buffer with device="cpu", or pass weights=.'
        )
