"""The one call."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from shardplan._torch.fake import compiler_is_imported
from shardplan._torch.inductor import missing_compiler
from shardplan.api import planning
from shardplan.api.example import arguments_of, device_of, rehearse, whole_indices
from shardplan.api.materialize import match_weights, materialize
from shardplan.api.optimizers import prefer_fused_optimizers
from shardplan.api.sharding import shard_model, sharding_facts
from shardplan.api.shared_memory import with_shared_layouts
from shardplan.calibrate import measure
from shardplan.checkpoint.weights import Weights
from shardplan.checkpoint.whole import save_pretrained
from shardplan.comm import buffers, world
from shardplan.comm.agreement import failing_together, from_all, from_first, require_same
from shardplan.comm.progress import showing
from shardplan.core.config import Config, config_from
from shardplan.core.errors import ShardplanError, ShardplanWarning, ranks_text
from shardplan.core.files import PathLike
from shardplan.core.mesh import Mesh, check_mesh
from shardplan.core.plan import Plan
from shardplan.core.units import size_text
from shardplan.engine.batches import Padding
from shardplan.engine.calls import SAME_BATCH, call_facts, describe
from shardplan.engine.local_inputs import check_inputs, join_arguments
from shardplan.engine.methods import WeakMethod
from shardplan.engine.model import ParallelModel, Setup
from shardplan.kernels.matmul.op import compile_products
from shardplan.tensor.global_tensor import GlobalTensor

Model = TypeVar("Model", bound=nn.Module)

_COMPILER_BYTES = 80 << 20
"""What importing torch's compiler adds to resident memory."""
_ROOMY = 0.4
"""A plan that needs at most this share of the memory leaves room for the gaps between blocks that are kept."""
_STAGES = ("capturing the model", "measuring the machine", "searching for a plan", "sharding the parameters")


def parallelize(
    model: Model,
    example: Any,
    *,
    mesh: Mesh | None = None,
    plan: Plan | PathLike | None = None,
    inputs: Literal["global", "local"] = "global",
    padding: Padding | None = None,
    weights: PathLike | None = None,
    device: torch.device | str | None = None,
    **settings: Any,
) -> Model:
    """Plan `model` for the job's ranks, shard it in place, and return it. Every rank must call this.

    `example` is one batch: a tensor, a tuple of the model's arguments or a mapping of its keywords. From here on, every
    rank passes the model the same global batch, and gets what one process would.

    With `inputs="local"`, each rank passes its own rows instead, here too, and gets back its rows of the outputs.
    `padding` gives, by keyword or position, the values that pad arguments whose other dims differ between ranks.

    The values are rank 0's, or those in `weights`: a safetensors file or a Hugging Face folder, of which each rank
    reads its part. A model on the meta device that gets no weights runs its own initialisation, sharded. `device`
    defaults to the model's, or for a meta model to this rank's GPU, else the CPU.

    Without `mesh`, the planner chooses its shape. A `plan`, or the path of one or of a checkpoint, skips the
    search. The other keywords are the settings of `Config`. On bad input every rank raises the same error, and the
    model stays as it was.
    """
    imports = 0 if compiler_is_imported() else _COMPILER_BYTES
    with _progress() as begin:
        with failing_together("parallelize"):
            config, device, arguments = config_from(settings), _device(model, device), arguments_of(example)
            if "timeout" in settings:
                world.set_timeout(config.timeout)
            given = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
            _check(model, mesh, given, config)
            check_inputs(inputs, padding)
            stored = None if weights is None else Weights(weights)
            keys = match_weights(model, stored) if stored else {}
            facts = {"mesh": mesh, "inputs": inputs, "padding": padding, "the device": device.type, **vars(config)}
            facts |= {"the number of tensors that weights has for the model": len(keys), **_model_facts(model)}
            facts |= sharding_facts(model)
            if given is not None:
                facts |= {"the plan's mesh": given.mesh} | {f"the plan for {k}": v for k, v in given.layouts.items()}
        require_same(facts, "Every rank must build the same model, and pass parallelize the same settings.")
        world.start(device)
        if inputs == "local":
            arguments, _ = join_arguments(*arguments, padding := dict(padding or {}))
        require_same({f"the example's {name}": fact for name, fact in call_facts(*arguments).items()}, SAME_BATCH)
        wholes, mesh = whole_indices(arguments), given.mesh if given else mesh
        with failing_together("parallelize (capturing the model)"):
            captured = rehearse(model, arguments, wholes, device, mesh or Mesh(world.size()), config.ignore_pins)
            mesh = planning.mesh_for(captured, mesh)
            if mesh is not None:
                world.coordinate(mesh)
        compiled = config.compile and _can_compile(device)
        begin(1)
        machine = config.machine or (given.machine if given else measure(device))
        if config.memory_limit and device.type == "cpu" and not config.machine:
            machine = dataclasses.replace(machine, reserved_memory=machine.reserved_memory + imports)
        begin(2)
        with failing_together("parallelize (planning)", alone=True):
            if world.rank() == 0 and given:
                given = planning.renewed(given, captured, config)
            elif world.rank() == 0:
                meshes = [mesh] if mesh else planning.mesh_shapes(world.size(), machine, config)
                given = planning.search(model, captured, meshes, machine, config)
        chosen = from_first(given)
        assert chosen is not None
        chosen = with_shared_layouts(chosen, model, planning.pins_of(model, chosen.mesh, config))
        begin(3)
        if device.type == "cpu" and (config.memory_limit or chosen.memory_limit not in (None, machine.memory)):
            compile_products()
            buffers.return_freed_memory()
        materialize(model, chosen, device, stored, keys)
        shard_model(model, chosen, device)
        if device.type == "cpu" and 0 < chosen.peak_memory <= _ROOMY * (machine.memory or 0):
            buffers.keep_freed_memory()
        setup = Setup(chosen, device, padding, compiled, config.ignore_pins)
        ParallelModel(setup, captured.library, captured.checkpoint_writes).install(model)
        prefer_fused_optimizers()
        if hasattr(type(model), "save_pretrained"):
            vars(model)["save_pretrained"] = WeakMethod(model, save_pretrained)
    return model


def _device(model: nn.Module, wanted: Any) -> torch.device:
    own = device_of(model)
    return world.default_device() if wanted is None and own.type == "meta" else world.checked_device(wanted or own)


def _can_compile(device: torch.device) -> bool:
    """On all ranks or on none, as replicas must get the same bits."""
    missing = from_all(missing_compiler(device))
    if (lacking := [rank for rank, each in enumerate(missing) if each]) and world.rank() == 0:
        text = f"compile=True needs {missing[lacking[0]]}, which {ranks_text(lacking)} can't find."
        warnings.warn(f"{text} The model runs uncompiled.", ShardplanWarning, stacklevel=3)
    return not lacking


def _check(model: nn.Module, mesh: Mesh | None, plan: Plan | None, config: Config) -> None:
    for name, p in model.named_parameters():
        if isinstance(p, GlobalTensor):
            raise ShardplanError(
                f"The parameter {name} is a GlobalTensor already. Call parallelize once, on the whole model."
            )
        if p.layout != torch.strided or type(p.data) is not torch.Tensor:
            raise ShardplanError(
                f"The parameter {name} is not a plain dense tensor. Pass the model before any other library wraps it."
            )
    if mesh is not None:
        world.coordinate(check_mesh(mesh))
    if plan is None:
        return
    if not isinstance(plan, Plan):
        raise ShardplanError(f"plan must be a Plan or the path of one, not {type(plan).__name__}.")
    if mesh not in (None, plan.mesh) or plan.mesh.size != world.size():
        here = f"mesh={mesh} was given" if mesh else f"this job has {world.size()} rank(s)"
        raise ShardplanError(f"The plan is for {plan.mesh}, but {here}. Plan again for this mesh.")
    shapes = planning.shapes_of(model)
    for name in {**shapes, **plan.shapes}:
        if shapes.get(name) != plan.shapes.get(name):
            ours, theirs = (each.get(name, "absent") for each in (shapes, plan.shapes))
            raise ShardplanError(
                f"The plan is for another model: {name} is {theirs} there and {ours} here. Plan this model again."
            )
    for name, layout in planning.pins_of(model, plan.mesh, config).items():
        if plan.layouts[name] != layout:
            raise ShardplanError(f"The plan has {name} as {plan.layouts[name]}, against its pin. Plan again with pins.")
    if config.memory_limit and plan.peak_memory > config.memory_limit:
        raise ShardplanError(f"The plan needs {size_text(plan.peak_memory)}, over memory_limit. Plan again with it.")


def _model_facts(model: nn.Module) -> dict[str, object]:
    tensors = [
        *(("parameter", *each) for each in model.named_parameters()),
        *(("buffer", *each) for each in model.named_buffers()),
    ]
    return {f"the {kind} {name}": f"{describe(x)}, on the {x.device.type}" for kind, name, x in tensors}


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int], None]]:
    """Gives the function that begins a stage."""
    with showing(_STAGES[0], len(_STAGES)) as bar:

        def begin(stage: int) -> None:
            bar.n = stage
            bar.set_description_str(_STAGES[stage])

        yield begin
