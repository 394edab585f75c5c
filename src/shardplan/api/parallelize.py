"""The one call."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import nn

from shardplan._torch import modules
from shardplan._torch.fake import compiler_is_imported
from shardplan.api import planning
from shardplan.api.adapted import adapt_experts, adapt_saving
from shardplan.api.example import Call, Capture, arguments_of, check_model, device_of, rehearse, whole_indices
from shardplan.api.held import tensor_names
from shardplan.api.materialize import materialize
from shardplan.api.optimizers import prefer_fused_optimizers
from shardplan.api.plans import Plan
from shardplan.api.sharding import shard_model, sharding_facts
from shardplan.api.shared_memory import with_shared_layouts
from shardplan.api.weights import Weights, find_weights
from shardplan.calibrate import measure
from shardplan.comm.agreement import broadcast_object, failing_together, require_same
from shardplan.comm.default_job import default_job
from shardplan.comm.job import Job
from shardplan.comm.outbox import return_outbox_pages
from shardplan.comm.progress import showing
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.batches import Padding
from shardplan.engine.calls import SAME_BATCH, autocasting, call_facts, describe
from shardplan.engine.compiling import can_compile
from shardplan.engine.local_inputs import check_inputs, join_arguments
from shardplan.engine.model import ParallelModel, Setup
from shardplan.errors import ShardplanError
from shardplan.executor.step import Target
from shardplan.host import residence
from shardplan.host.devices import checked_device, default_device
from shardplan.host.memory import resident_bytes, return_freed_memory, return_library_pages
from shardplan.host.processor import vector_lanes
from shardplan.ir.config import Config, config_from
from shardplan.ir.files import PathLike
from shardplan.kernels.cross_entropy.op import compile_loss
from shardplan.kernels.matmul.op import compile_products
from shardplan.layout.machine import MachineSpec
from shardplan.layout.mesh import Mesh, check_mesh
from shardplan.planner.planning import mesh_shapes, replan_ops
from shardplan.program.instructions import Fusion
from shardplan.units import size_text

Model = TypeVar("Model", bound=nn.Module)

_COMPILER_BYTES = 80 << 20
"""What importing torch's compiler adds to resident memory."""
_SHARE_FOR_REUSE = 7 / 8
"""Of the limit, up to which freed memory is kept. The rest is for what no forecast sees, such as a script's imports."""
_SHARE_KEPT, _LEAST_KEPT = 1 / 32, 16 << 20
"""Of the limit, for the steps at other sizes."""
_ROOM_FOR_GRAPHS = 3
"""The CUDA graphs of a forward and a backward each keep their memory, and a step that can't use them needs its own."""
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

    The values are rank 0's, or those in `weights`: a safetensors file, a Hugging Face folder or a name on the hub, of
    which each rank reads its part. A model of transformers gets what `from_pretrained` would give it, also under
    peft's adapters. A model on the meta device that gets no weights runs its own initialisation, sharded. `device`
    defaults to the model's, or for a meta model to this rank's GPU, else the CPU.

    Without `mesh`, the planner chooses its shape. A `plan`, or the path of one or of a checkpoint, skips the
    search. The other keywords are the settings of `Config`. On bad input every rank raises the same error, and the
    model stays as it was.
    """
    given = model
    if isinstance(model, nn.Module) and (
        modules.inside_compiled(model) is not None or modules.is_compiled_in_place(model)
    ):
        model, settings = cast(Model, modules.without_compile(model)), {"compile": True, **settings}
    job, imports = default_job(), 0 if compiler_is_imported() else _COMPILER_BYTES
    with _progress(job) as begin, contextlib.ExitStack() as undo:
        request = _checked_request(job, model, example, mesh, plan, inputs, padding, weights, device, settings, undo)
        others = _resident_without(model) if request.device.type == "cpu" else 0
        job.network.start(request.device)
        captured, mesh = _capture(job, model, request)
        compiled = request.config.compile and can_compile(job, request.device)
        begin(1)
        machine = _machine(job, request, imports)
        begin(2)
        chosen = _agreed_plan(job, model, request, captured, mesh, machine)
        begin(3)
        target = _target(job, request, chosen, machine, others)
        _shard(model, request, chosen, target)
        undo.pop_all()
        request.weights.finish(model)
        adapt_experts(model)
        setup = Setup(chosen, target, request.padding, compiled, request.config.ignore_pins)
        ParallelModel(setup, captured.library, captured.checkpoint_writes).install(model)
        prefer_fused_optimizers()
        adapt_saving(model)
        modules.bypass_compile(given)
    return given


class _Request(NamedTuple):
    """The arguments of `parallelize`, checked, and known to be the same on all ranks."""

    config: Config
    device: torch.device
    example: Call
    mesh: Mesh | None
    plan: Plan | None
    padding: Padding | None
    """None unless inputs are local."""
    weights: Weights


def _checked_request(
    job: Job,
    model: nn.Module,
    example: Any,
    mesh: Mesh | None,
    plan: Plan | PathLike | None,
    inputs: str,
    padding: Padding | None,
    weights: PathLike | None,
    wanted_device: Any,
    settings: Mapping[str, Any],
    undo: contextlib.ExitStack,
) -> _Request:
    with failing_together(job, "parallelize"):
        config, call = config_from(settings), example if isinstance(example, Call) else Call(*arguments_of(example))
        check_model(model)
        if "timeout" in settings:
            job.network.timeout = config.timeout
        given = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
        mesh = planning.mesh_of(config, mesh)
        _check(job, model, mesh)
        check_inputs(inputs, padding)
        tied = tensor_names(model)
        stored = Weights({}, {}) if weights is None else find_weights(model, weights, job.rank == 0, undo)
        device = _device(device_of(model, stored.replaced), wanted_device)
        if given is not None:
            given = _with_untied(given, model, tied) if isinstance(given, Plan) else given
            _check_plan(job, model, mesh, given, config)
        facts = {"mesh": mesh, "inputs": inputs, "padding": padding, "the device": device.type, **vars(config)}
        facts |= {"the number of tensors that weights has for the model": len(stored.sources), **_model_facts(model)}
        facts |= sharding_facts(model)
        if given is not None:
            facts |= {"the plan's mesh": given.mesh} | {f"the plan for {k}": v for k, v in given.layouts.items()}
    require_same(job, facts, "Every rank must build the same model, and pass parallelize the same settings.")
    padding = dict(padding or {}) if inputs == "local" else None
    return _Request(config, device, call, given.mesh if given else mesh, given, padding, stored)


def _capture(job: Job, model: nn.Module, request: _Request) -> tuple[Capture, Mesh | None]:
    """With the mesh, if that is settled."""
    arguments, mesh = arguments_of(request.example), request.mesh
    if request.padding is not None:
        arguments, _ = join_arguments(job.all_ranks, *arguments, request.padding)
    require_same(job, {f"the example's {name}": fact for name, fact in call_facts(*arguments).items()}, SAME_BATCH)
    wholes, ignore_pins = whole_indices(arguments), request.config.ignore_pins
    with (
        failing_together(job, "parallelize (capturing the model)"),
        autocasting(request.config.autocast, request.device),
    ):
        call = request.example._replace(args=arguments[0], kwargs=arguments[1])
        captured = rehearse(model, call, wholes, request.device, mesh or job.all_ranks.mesh, ignore_pins)
        mesh = planning.mesh_for(captured, mesh)
        if mesh is not None:
            job.on(mesh)
    if captured.graph is not None and request.padding is not None:  # Each rank gets its rows of every output.
        captured = captured._replace(graph=dataclasses.replace(captured.graph, reads_outputs=True))
    return captured, mesh


def _machine(job: Job, request: _Request, imported_bytes: int) -> MachineSpec:
    if request.config.machine:
        return request.config.machine
    machine = request.plan.machine if request.plan else measure(job, request.device)
    if request.config.memory_limit and request.device.type == "cpu":
        return dataclasses.replace(machine, reserved_memory=machine.reserved_memory + imported_bytes)
    return machine


def _agreed_plan(
    job: Job, model: nn.Module, request: _Request, captured: Capture, mesh: Mesh | None, machine: MachineSpec
) -> Plan:
    """Rank 0 plans for all."""
    config, plan = request.config, request.plan
    with failing_together(job, "parallelize (planning)", alone=True):
        if job.rank == 0 and plan is None:
            meshes = [mesh] if mesh else mesh_shapes(job.size, machine, config)
            plan = planning.search(model, captured, meshes, machine, config)
        elif job.rank == 0 and plan is not None and captured.graph is not None:
            replanned = replan_ops(plan, captured.graph, config)
            plan = plan if replanned is plan else Plan._of(replanned)
    plan = broadcast_object(job, plan)
    assert plan is not None
    if plan.autocast != config.autocast:  # A plan decides no result, so only the setting counts.
        plan = dataclasses.replace(plan, autocast=config.autocast)
    return with_shared_layouts(plan, model, planning.pins_of(model, plan.mesh, config))


def _resident_without(model: nn.Module) -> int:
    """The bytes that a memory limit on CPU comes on top of."""
    return_freed_memory()
    return max(0, resident_bytes() - sum(x.nbytes for x in model.parameters() if x.is_cpu))


def _target(job: Job, request: _Request, plan: Plan, machine: MachineSpec, others: int) -> Target:
    limit, on_cpu = request.config.memory_limit or plan.memory_limit, request.device.type == "cpu"
    is_limited = bool(request.config.memory_limit) or plan.memory_limit not in (None, machine.memory)
    has_room = 0 < _ROOM_FOR_GRAPHS * plan.peak_memory <= (limit or machine.memory or 0)
    replayed, limit = has_room and not on_cpu, limit if is_limited else None
    cpu_limit = limit if on_cpu else None
    return Target(
        job.on(plan.mesh),
        request.device,
        plan.machine,
        bool(cpu_limit),
        Fusion.ROWS if on_cpu and not is_limited and vector_lanes() else None,  # A forecast counts ops one by one.
        replayed=replayed,
        limit=limit,
        most_resident=others + int(_SHARE_FOR_REUSE * cpu_limit) if cpu_limit else 0,
        most_kept=max(int(_SHARE_KEPT * cpu_limit), _LEAST_KEPT) if cpu_limit else 0,
        keeps_microbatches=bool(request.config.microbatches),
    )


def _shard(model: nn.Module, request: _Request, plan: Plan, target: Target) -> None:
    if target.returns_memory:
        residence.is_tight = True
        compile_products()
        compile_loss()
        return_library_pages("llvm")  # Measuring the machine has touched both.
        return_outbox_pages()
        return_freed_memory()
    materialize(model, plan, target.job_mesh, request.device, request.weights)
    shard_model(model, plan, target.job_mesh, request.device)
    if request.device.type == "cpu":
        return_freed_memory()


def _device(own: torch.device, wanted: Any) -> torch.device:
    return default_device() if wanted is None and own.type == "meta" else checked_device(wanted or own)


def _check(job: Job, model: nn.Module, mesh: Mesh | None) -> None:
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
        job.on(check_mesh(mesh))


def _with_untied(plan: Plan, model: nn.Module, tied: Mapping[str, list[str]]) -> Plan:
    """A plan from before the weights untied a parameter serves still: both parts lie as it did."""
    shapes = planning.shapes_of(model)
    parts = {name: first for first, names in tied.items() for name in names if name in shapes and first in plan.shapes}
    if parts.keys() <= plan.shapes.keys():
        return plan
    return dataclasses.replace(
        plan,
        layouts={name: plan.layouts[first] for name, first in parts.items()} | dict(plan.layouts),
        shapes={name: plan.shapes[first] for name, first in parts.items()} | dict(plan.shapes),
        choices={},
    )


def _check_plan(job: Job, model: nn.Module, mesh: Mesh | None, plan: Plan, config: Config) -> None:
    if not isinstance(plan, Plan):
        raise ShardplanError(f"plan must be a Plan or the path of one, not {type(plan).__name__}.")
    if mesh not in (None, plan.mesh) or plan.mesh.size != job.size:
        here = f"mesh={mesh} was given" if mesh else f"this job has {job.size} rank(s)"
        raise ShardplanError(f"The plan is for {plan.mesh}, but {here}. Leave out plan= to search again for this mesh.")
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
def _progress(job: Job) -> Iterator[Callable[[int], None]]:
    """Gives the function that begins a stage."""
    with showing(job, _STAGES[0], len(_STAGES)) as bar:

        def begin(stage: int) -> None:
            bar.n = stage
            bar.set_description_str(_STAGES[stage])

        yield begin
