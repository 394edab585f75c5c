"""Planning a model for a mesh."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from shardplan.api.example import Capture, arguments_of, device_of, rehearse
from shardplan.api.materialize import tensor_names
from shardplan.calibrate import measure_alone
from shardplan.comm import buffers
from shardplan.core.compression import Compression
from shardplan.core.config import Config, config_from
from shardplan.core.errors import NoPlanFits, ShardplanError
from shardplan.core.graph import Graph
from shardplan.core.machine import Machine
from shardplan.core.mesh import Mesh, check_mesh
from shardplan.core.plan import Comparison, Plan
from shardplan.core.sbp import Layout
from shardplan.core.units import size_at_least, size_text
from shardplan.engine.model import parallel_model_of
from shardplan.ops.registry import as_sequence
from shardplan.planner.fitting import fastest_plan
from shardplan.planner.pins import pinned_layouts
from shardplan.planner.pricing import Pricing
from shardplan.planner.sites import Role, sites_of
from shardplan.planner.summary import plan_blind
from shardplan.tensor.current_plan import as_parameters_lie

# A second axis must promise this much, or it is only the model's error that speaks for it.
_GAIN_FOR_AN_AXIS = 0.98
_KNOWN_SHARE = 0.9


def plan(model: nn.Module, example: Any, *, mesh: Mesh, **settings: Any) -> Plan:
    """The plan for training `model` on `mesh`, with the settings of `Config`.

    It changes nothing, ignores any process group and needs no real weights: the model may be on the meta device.
    """
    config, device = config_from(settings), device_of(model)
    pins_of(model, check_mesh(mesh), config)
    device = torch.device("cpu") if device.type == "meta" else device
    captured = rehearse(model, arguments_of(example), {}, device, mesh, config.ignore_pins)
    mesh_for(captured, mesh)
    return search(model, captured, [mesh], config.machine or measure_alone(device, mesh.size), config)


def plan_of(model: nn.Module) -> Plan:
    """The plan that `parallelize` gave `model`."""
    return as_parameters_lie(parallel_model_of(model).plan, model)


def mesh_for(captured: Capture, given: Mesh | None) -> Mesh | None:
    """A forward that sets layouts by hand settles the mesh."""
    if given and captured.mesh not in (None, given):
        raise ShardplanError(
            f"The forward sets a layout on {captured.mesh}, but the plan is for {given}. Use one mesh for both."
        )
    return given or captured.mesh


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(p.shape) for name, p in model.named_parameters()}


def pins_of(model: nn.Module, mesh: Mesh, config: Config) -> dict[str, Layout]:
    return pinned_layouts(config, shapes_of(model), tensor_names(model), mesh) if config.pins else {}


def mesh_shapes(ranks: int, machine: Machine, config: Config) -> list[Mesh]:
    """The meshes worth trying: one axis, and two with the last inside a machine. Pins settle how many axes."""
    together = min(machine.ranks_per_machine or ranks, ranks)
    inner = [n for n in range(together, 1, -1) if together % n == 0 and ranks % n == 0 and n < ranks]
    grids = [Mesh((ranks // n, n)) for n in inner[:3]]
    if config.pins and not config.ignore_pins:
        return (grids if len(as_sequence(next(iter(config.pins.values())))) == 2 else []) or [Mesh(ranks)]
    return [Mesh(ranks), *(grids if config.strategy == "auto" else ())]


def search(model: nn.Module, captured: Capture, meshes: Sequence[Mesh], machine: Machine, config: Config) -> Plan:
    """The fastest plan that fits, on any of `meshes`."""
    obstacle = captured.obstacle
    if obstacle and config.memory_limit:
        raise ShardplanError(
            f"memory_limit can't be kept: the model {obstacle}, so its memory is unknown. Change that, or remove the "
            'limit and pass strategy="zero".'
        )
    if captured.graph is None:
        best = plan_blind(shapes_of(model), pins_of(model, meshes[0], config), meshes[0], machine, config)
        return dataclasses.replace(best, obstacle=obstacle)
    graph, limit = captured.graph, config.memory_limit or machine.memory
    plans = [_fastest(graph, mesh, machine, config, pins_of(model, mesh, config)) for mesh in meshes]
    best = min(
        plans, key=lambda x: (max(x.peak_memory, limit) if limit else 0, x.step_time / _GAIN_FOR_AN_AXIS**x.mesh.ndim)
    )
    if limit and best.peak_memory > limit:
        raise _nothing_fits(graph, best, config, limit)
    return dataclasses.replace(best, _comparison=partial(_compare, graph, best.mesh, machine, config))


def renewed(saved: Plan, captured: Capture, config: Config) -> Plan:
    """A plan that was passed in. If it was made for other ops, they are chosen again, around its layouts."""
    if captured.graph is None:
        return saved
    places = [site.place for site in sites_of(captured.graph) if site.role is Role.OP]
    if sum(place in saved.choices for place in places) >= _KNOWN_SHARE * len(places):
        return saved
    limit = config.memory_limit or saved.memory_limit
    config = dataclasses.replace(
        config,
        memory_limit=limit,
        optimizer=saved.optimizer,
        compression=config.compression or (Compression() if saved.compressed else None),
    )
    found = _fastest(captured.graph, saved.mesh, config.machine or saved.machine, config, saved.layouts)
    if limit and found.peak_memory > limit:
        raise _nothing_fits(captured.graph, found, dataclasses.replace(config, pins={}), limit)
    return dataclasses.replace(found, strategy=saved.strategy)


def _fastest(graph: Graph, mesh: Mesh, machine: Machine, config: Config, pinned: Mapping[str, Layout]) -> Plan:
    layouts = {value: x if len(x) == mesh.ndim else x[:1] * mesh.ndim for value, x in graph.layouts.items()}
    graph = dataclasses.replace(graph, layouts=layouts)
    fresh = buffers.FRESH_UNDER_A_LIMIT if config.memory_limit else None
    return fastest_plan(graph, Pricing(mesh, machine, config, fresh), pinned, config.memory_limit or machine.memory)


def _compare(graph: Graph, mesh: Mesh, machine: Machine, config: Config) -> Comparison:
    unlimited, found = dataclasses.replace(machine, memory=None), {}
    for strategy in ("data", "zero", "tensor", "replicate"):
        fixed = _fastest(graph, mesh, unlimited, dataclasses.replace(config, strategy=strategy, memory_limit=None), {})  # type: ignore[arg-type]
        found[strategy] = fixed.step_time, fixed.peak_memory
    return found


def _nothing_fits(graph: Graph, smallest: Plan, config: Config, limit: int) -> NoPlanFits:
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in smallest.peak_parts.items())
    other = "use more ranks or a smaller batch"
    fixed = [f"the pins ({', '.join(config.pins)})"] * bool(config.pins and not config.ignore_pins)
    if fixed := fixed + [f"strategy={config.strategy!r}"] * (config.strategy != "auto"):
        free = _fastest(graph, smallest.mesh, smallest.machine, dataclasses.replace(config, strategy="auto"), {})
        if free.peak_memory < smallest.peak_memory:
            then = "a plan then fits" if free.peak_memory <= limit else f"it then needs {size_text(free.peak_memory)}"
            other = f"remove {' and '.join(fixed)} ({then})"
    whose = "" if config.memory_limit else ", which is the machine's memory,"
    return NoPlanFits(
        f"No plan fits in {size_text(limit)} a rank{whose} on {smallest.mesh}.\n"
        f"The smallest needs {size_text(smallest.peak_memory)}, at {smallest.peak_at}:\n    {parts}\n"
        f'Pass memory_limit="{size_at_least(smallest.peak_memory)}", or {other}.'
    )
