"""Checking a model and an example, and capturing the step that is to be planned."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.capture.indices import check_indices
from shardplan.capture.structure import take_apart
from shardplan.capture.trace import Capture, Input, Request, capture
from shardplan.capture.watch import Watch
from shardplan.core.errors import ShardplanError
from shardplan.core.source import where_raised
from shardplan.engine.leaves import Arguments
from shardplan.moe.hugging_face import take_over_experts
from shardplan.tensor import stream

_MOST_MODULES = 20_000


def arguments_of(example: Any) -> Arguments:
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


def device_of(model: nn.Module) -> torch.device:
    """Where the model's tensors are, which must be one place."""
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
    devices = {p.device for p in model.parameters()} or {b.device for b in model.buffers()}
    if len(devices) > 1:
        raise ShardplanError(
            f"The model's parameters are on {' and '.join(sorted(map(str, devices)))}. Move it to one with "
            "model.to(device)."
        )
    return devices.pop() if devices else torch.device("cpu")


def capture_example(
    model: nn.Module, forward: Callable[..., Any], arguments: Arguments, device: torch.device
) -> tuple[Request | None, Capture | None]:
    """A training step on the example, or None if its arguments can't be taken apart. Raises if it is rejected."""
    take_over_experts()
    try:
        structure, tensors = take_apart(arguments)
    except Exception:
        _rehearse(model, forward, arguments, device)
        return None, None
    request = Request(structure, tuple(map(Input.of, tensors)))
    with torch.inference_mode(False), torch.enable_grad():
        captured = capture(model, forward, request, device)
    if captured.graph is not None:
        check_indices(captured.graph, dict(zip(captured.graph.arguments, tensors, strict=True)))
    elif any(x.is_meta or (x.ndim and x.device != device) for x in itertools.chain(model.parameters(), tensors)):
        if captured.failure is not None:
            raise _rejection(captured.failure)
    elif not captured.uses_up_state:
        _rehearse(model, forward, structure.fill([x.detach().clone() for x in tensors]), device)
    return request, captured


def _rehearse(model: nn.Module, forward: Callable[..., Any], arguments: Arguments, device: torch.device) -> None:
    """Only a real run can tell a model that can't be traced from an example that is wrong."""
    try:
        with unchanged(model, forward, device), torch.enable_grad():
            forward(*arguments[0], **arguments[1])
    except Exception as error:
        raise _rejection(f"{type(error).__name__}: {error}{where_raised(error)}") from error


def _rejection(failure: str) -> ShardplanError:
    return ShardplanError(
        f"The model rejects the example: {failure}\nPass an example on which the model runs in one process: a tensor, "
        "a tuple of arguments or a mapping of keywords."
    )


@contextlib.contextmanager
def unchanged(model: nn.Module, forward: Callable[..., Any], device: torch.device) -> Iterator[None]:
    """After the block, the model's buffers and attributes and the random generators are as they were before it."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    watch = Watch(model, strict=False)
    watch.note(forward, "forward")
    try:
        with stream.restoring(stream.generators_of(device), python=True), watch.watching():
            yield
    finally:
        watch.undo()
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)
