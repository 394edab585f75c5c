"""Giving a model values that no rank ever holds whole: from files, or by its own initialisation, run on shards."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from shardplan._torch import autograd
from shardplan.adapters import peft_models
from shardplan.adapters.initialisation import mark_as_loaded
from shardplan.api.held import held_data, tensor_at, tensor_names
from shardplan.api.initialisation import initialise
from shardplan.api.sharding import replace_parameter, restore_parameter
from shardplan.api.shared_memory import model_aliases
from shardplan.api.weights import Weights, find_weights
from shardplan.checkpoint.pieces import runs_of
from shardplan.comm import rng
from shardplan.comm.agreement import failing_together
from shardplan.comm.job import Job, JobMesh
from shardplan.eager.creation import allocate
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.ir.files import PathLike
from shardplan.ir.plan import WEIGHTS, PlanSpec
from shardplan.layout.sbp import B
from shardplan.layout.strides import memory_order


def materialize(
    model: nn.Module,
    plan: PlanSpec,
    job_mesh: JobMesh,
    device: torch.device,
    weights: Weights,
) -> None:
    """Give this rank its shard of each meta tensor and of each that `weights` replace; or else change nothing."""
    sources = weights.sources
    blank = [name for name in tensor_names(model) if name in weights.replaced or tensor_at(model, name).is_meta]
    shared = model_aliases(model)
    held: dict[str, Any] = held_data(model)
    # A memory gets its values once, under the name of the first parameter that lies on it.
    origin = {name: alias.source for name, alias in shared.items()}
    wanted, stored = ({origin.get(name, name) for name in each} for each in (blank, sources))
    names = {name: each for name, each in tensor_names(model).items() if name in wanted}
    writes = {name: autograd.version(tensor_at(model, name)) for name in names if name not in stored}
    added = peft_models.added_tensors(model)
    if any(name in added for name in writes):
        peft_models.check_adapters_can_start(model)
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        for name, aliases in names.items():
            old = tensor_at(model, name)
            if name in plan.layouts:
                order = memory_order(old.shape, old.stride())
                new = allocate(
                    tuple(old.shape), plan.layouts[name], job_mesh, old.dtype, device, order, WEIGHTS in plan.offloaded
                )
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
        for name in sources:
            mark_as_loaded(tensor_at(model, name))
        if writes:
            generators = rng.generators_of(device)
            with (
                rng.restoring(generators, python=True),
                rng.following_first_rank(job_mesh.job, generators, python=True),
            ):
                initialise(model, {name: count for name, count in writes.items() if name not in added})
                peft_models.start_adapters(model, writes)
        with failing_together(job_mesh.job, "parallelize (reading the weights)"):
            _read(job_mesh.job, model, weights)
        peft_models.derive_from_base(model, writes, sources)
        undo.pop_all()


def load_weights(job: Job, model: nn.Module, path: PathLike) -> None:
    """Give a model that has values, parallelized or not, those that it was saved with."""
    with torch.no_grad(), failing_together(job, f"Loading {path}"), contextlib.ExitStack() as undo:
        weights = find_weights(model, path, job.rank == 0, undo)
        _read(job, model, weights)
        undo.pop_all()
    Weights({}, weights.extra_state).finish(model)


def _read(job: Job, model: nn.Module, weights: Weights) -> None:
    for name, source in weights.sources.items():
        x = tensor_at(model, name)
        local, layout, on = (x._local, x.sbp, x._job_mesh) if isinstance(x, GlobalTensor) else (x, (B,), job.all_ranks)
        source.fill(local, runs_of(source.shape, layout, on.mesh, on.coordinate))
