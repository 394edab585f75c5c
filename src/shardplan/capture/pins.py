"""Layouts that a forward sets by hand. Each becomes an op of the graph, which the plan must run in that layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.capture.errors import CaptureError, NotAnOp
from shardplan.capture.stand_in import StandIn
from shardplan.eager import creation
from shardplan.eager.distribution import distribute, from_local
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.errors import ShardplanError
from shardplan.layout.mesh import Mesh, check_mesh
from shardplan.layout.sbp import layout_text, replicated, unplaced
from shardplan.layout.shards import check_layout
from shardplan.ops.pins import PIN

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
_BY_HAND = NotAnOp("sets a layout by hand")


def _pin(recording: Any, x: Tensor, mesh: Mesh, sbp: Any) -> Tensor:
    layout = check_layout(sbp, tuple(x.shape), mesh)
    if layout != unplaced(layout):
        raise ShardplanError(f'A forward can\'t set {layout_text(layout)}. For stages, pass strategy="pipeline".')
    result = recording.record(PIN, (x, "" if recording.ignore_pins else layout_text(layout), False), {})
    if type(result) is StandIn:
        vars(result)["_pinned"] = layout
    return result


def _distribute(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    whole = args[0] if args else kwargs.get("whole")
    if not isinstance(whole, Tensor) or "sbp" not in kwargs or not recording.adopts(check_mesh(kwargs.get("mesh"))):
        return recording.run_for_real(function, args, kwargs, _BY_HAND)
    if not recording.is_alike_on_all_ranks(whole):
        whole = recording.run_for_real(function, args, kwargs, _BY_HAND)
    return _pin(recording, whole, kwargs["mesh"], kwargs["sbp"])


def _to_global(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    x, sbp = args[0], args[1] if len(args) > 1 else kwargs.get("sbp")
    mesh = kwargs.get("mesh") or (recording.mesh if type(x) is StandIn else x.mesh)
    if not recording.adopts(mesh):
        return recording.run_for_real(GlobalTensor.to_global, args, kwargs, _BY_HAND)
    return _pin(recording, x, mesh, sbp)


def _gather(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    x = args[0] if args else kwargs.get("x")
    if type(x) is not StandIn and not (isinstance(x, GlobalTensor) and recording.adopts(x.mesh)):
        return recording.run_for_real(function, args, kwargs, _BY_HAND) if isinstance(x, GlobalTensor) else x
    return recording.record(PIN, (x, "", True), {})


def _factory(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    options = dict(kwargs)
    mesh, sbp = options.pop("mesh", None), options.pop("sbp", None)
    if options.pop("requires_grad", False) or not recording.adopts(check_mesh(mesh)):
        return recording.run_for_real(function, args, kwargs, _BY_HAND)
    name = function.__name__
    if name in ("rand", "randn"):  # Their values don't depend on the layout, which those of a planned draw do.
        if not recording.is_rehearsal:
            return _pin(recording, function(*args, **kwargs), mesh, sbp)
        name = "zeros"
    value = []
    if name == "full":
        args, fill_value = creation.given_value(args, options)
        value = [fill_value]
    shape = creation.given_shape(args, options.pop("shape", None), options.pop("size", None))
    return _pin(recording, recording.call(getattr(torch, name), shape, *value, **options), mesh, sbp)


def _empty_like(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    x = args[0]
    if type(x) is not StandIn:
        return function(*args, **kwargs)
    blank = recording.call(
        torch.empty, x.shape, dtype=kwargs.get("dtype") or x.dtype, device=kwargs.get("device") or x.device
    )
    sbp = kwargs.get("sbp") or vars(x).get("_pinned")
    if sbp is None:
        return recording.record(PIN, (blank, "", False), {})
    recording.adopts(recording.mesh)
    return _pin(recording, blank, recording.mesh, sbp)


def _placement(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    x, name = args
    if name == "mesh":
        recording.adopts(recording.mesh)
        return recording.mesh
    if "_pinned" in vars(x):
        return x._pinned
    recording.run_tape("asks for a tensor's layout")
    return x.sbp if isinstance(x, GlobalTensor) else replicated(recording.mesh.ndim)


def _local(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Shards differ between ranks, and a segment's plain tensors must not."""
    recording.stop(CaptureError("works on a rank's own shard"))
    return (GlobalTensor.to_local if function is StandIn.to_local else function)(*args, **kwargs)


BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    distribute: _distribute,
    gather: _gather,
    creation.empty_like: _empty_like,
    StandIn._ask: _placement,
    **dict.fromkeys([StandIn.to_global, GlobalTensor.to_global], _to_global),
    **dict.fromkeys([StandIn.to_local, GlobalTensor.to_local, from_local], _local),
    **{getattr(creation, name): _factory for name in ("empty", "zeros", "ones", "full", "rand", "randn")},
}
