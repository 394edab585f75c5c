"""Checking a model and an example, and capturing the step that is to be planned."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplan._torch import modules
from shardplan.adapters.libraries import HOOK_PACKAGES
from shardplan.api.adapted import adapt_experts
from shardplan.capture.copies import copies, without_global_hooks
from shardplan.capture.indices import check_indices
from shardplan.capture.rehearsal import CantPlan, Rehearsal
from shardplan.capture.writer import Library
from shardplan.comm import rng
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.engine.leaves import Arguments, by_key, leaves
from shardplan.errors import ShardplanError
from shardplan.host.source import where_raised
from shardplan.ir.graph import Graph
from shardplan.layout.mesh import Mesh

_log = logging.getLogger(__name__)

_MOST_MODULES = 20_000


class Capture(NamedTuple):
    """A training step on the example."""

    graph: Graph | None
    obstacle: str | None
    """Why there is no graph. It completes "The model ..."."""
    mesh: Mesh | None
    """The one on which the forward sets layouts by hand."""
    library: Library
    checkpoint_writes: bool


class Call(NamedTuple):
    """An example with both kinds of argument, which need not be for the forward."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function_of: Callable[[nn.Module], Callable[..., Any]] = lambda model: model
    """What is called, given a copy of the model."""
    shared: tuple[object, ...] = ()
    """What the model refers to, and is not to be copied with it."""


class ExampleRejected(ShardplanError):
    """The model raises an error on it."""


def arguments_of(example: Any) -> Arguments:
    if isinstance(example, Call):
        return example.args, example.kwargs
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise ShardplanError(
        "example must be a tensor, a tuple of the model's arguments or a mapping of its keywords, not "
        f"{type(example).__name__}."
    )


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ShardplanError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if next(itertools.islice(model.modules(), _MOST_MODULES, None), None) is not None:
        raise ShardplanError(
            f"The model has more than {_MOST_MODULES:,} modules, which is the limit. Plan fewer layers."
        )
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise ShardplanError(
            f"The parameter {lazy[0]} has no shape yet. Run the model once first, so that its lazy modules are built."
        )


def device_of(model: nn.Module, replaced: Collection[str] = ()) -> torch.device:
    """Where the model's tensors are, which must be one place.

    `torch.Tensor(size)` ignores the meta device. That does no harm to the parameters that are to be `replaced`.
    """
    check_model(model)
    devices = {p.device for p in model.parameters()} or {b.device for b in model.buffers()}
    if torch.device("meta") in devices and all(p.is_meta or name in replaced for name, p in model.named_parameters()):
        return torch.device("meta")
    if len(devices) > 1:
        raise ShardplanError(
            f"The model's parameters are on {' and '.join(sorted(map(str, devices)))}. Move it to one with "
            "model.to(device)."
        )
    return devices.pop() if devices else torch.device("cpu")


def whole_indices(arguments: Arguments) -> dict[int, Tensor]:
    """By their ids, the values of the example's global ids, masks and labels, at which a forward may look."""
    found = (x for _, x in leaves(by_key(*arguments)) if isinstance(x, GlobalTensor))
    return {id(x): gather(x) for x in found if not (x.is_floating_point() or x.is_complex())}


def rehearse(
    model: nn.Module,
    call: Call,
    wholes: Mapping[int, Tensor],
    device: torch.device,
    mesh: Mesh,
    ignore_pins: bool,
) -> Capture:
    """Run the forward's Python on a copy of the model. Raises if the model rejects the example.

    The script's hooks are left out, unless the model needs them.
    """
    tables = (*modules.global_hook_tables(), *(x for each in model.modules() for x in modules.hook_tables(each)))
    if any(tables):
        with contextlib.suppress(ShardplanError), without_global_hooks():
            return _rehearse(Rehearsal(model, device, mesh, ignore_pins, wholes), model, call, with_hooks=False)
    return _rehearse(Rehearsal(model, device, mesh, ignore_pins, wholes), model, call, with_hooks=True)


def _rehearse(rehearsal: Rehearsal, model: nn.Module, call: Call, with_hooks: bool) -> Capture:
    graph = obstacle = None
    arguments, shared = arguments_of(call), {id(each): each for each in call.shared}
    rehearsal.add_sources([x for _, x in leaves(by_key(*arguments)) if isinstance(x, Tensor)])
    same_generators = rng.restoring(rng.generators_of(rehearsal.device), python=True)
    with same_generators, torch.inference_mode(False), torch.enable_grad(), contextlib.closing(rehearsal):
        try:
            graph = _graph(rehearsal, call, *copies(model, arguments, with_hooks, HOOK_PACKAGES, shared))
        except CantPlan as error:
            obstacle = f"{error}{where_raised(error.__cause__ or error)}"
        writes = rehearsal.writer.checkpoint_writes
    if graph is None:
        _log.info("captured no graph of %s: it %s", type(model).__name__, obstacle)
    else:
        _log.info("captured %s: %d ops", type(model).__name__, len(graph.live))
        _log.debug("%s", graph)
    return Capture(graph, obstacle, rehearsal.pinned_mesh, rehearsal.library, writes)


def _graph(rehearsal: Rehearsal, call: Call, model: nn.Module, arguments: Arguments) -> Graph:
    adapt_experts(model)
    try:
        with rehearsal.recording():
            returned = call.function_of(model)(*arguments[0], **arguments[1])
    except CantPlan:
        raise
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        if rehearsal.has_guessed:
            raise CantPlan(f"needs values that it lacks, and without them raises {type(error).__name__}") from error
        raise ExampleRejected(
            f"The model rejects the example: {failure}{where_raised(error)}\nPass an example on which the model runs "
            "in one process: a tensor, a tuple of arguments or a mapping of keywords."
        ) from error
    graph, known = rehearsal.graph()
    del returned  # What it holds are the graph's outputs.
    check_indices(graph, known)
    return graph
