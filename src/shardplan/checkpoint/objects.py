"""What kind of thing each object of a checkpoint is, and its state."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardplan._torch import modules


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _python_state() -> tuple[Any, ...]:
    version, words, spare = random.getstate()
    return version, np.array(words), spare


def _cuda_state() -> Tensor | None:
    return torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None


def _set_cuda_state(state: Tensor | None) -> None:
    if state is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state)


GENERATORS = {
    "torch's random state": Generator(torch.get_rng_state, torch.set_rng_state),
    "CUDA's random state": Generator(_cuda_state, _set_cuda_state),
    "Python's random state": Generator(_python_state, lambda x: random.setstate((x[0], tuple(x[1].tolist()), x[2]))),
    "NumPy's random state": Generator(lambda: np.random.get_state(legacy=False), np.random.set_state),
}
"""Objects that every checkpoint has."""


def unwrapped(item: Any) -> Any:
    """A model without DDP or `torch.compile` around it, whose prefixes are no part of its names."""
    if isinstance(item, DistributedDataParallel):
        return unwrapped(item.module)
    inner = modules.inside_compiled(item) if isinstance(item, nn.Module) else None
    return item if inner is None else unwrapped(inner)


def broadcast_buffers(item: Any) -> set[str]:
    """The names of the buffers that DDP, if it is around this model, sets to rank 0's before each forward."""
    if isinstance(item, DistributedDataParallel):
        return {name for name, _ in unwrapped(item).named_buffers()} if item.broadcast_buffers else set()
    inner = modules.inside_compiled(item) if isinstance(item, nn.Module) else None
    return set() if inner is None else broadcast_buffers(inner)


def kind_of(item: Any) -> str:
    classes: Any = {"module": nn.Module, "optimizer": torch.optim.Optimizer, "generator": (torch.Generator, Generator)}
    for kind, cls in classes.items():
        if isinstance(item, cls):
            return kind
    return "state" if hasattr(item, "state_dict") and hasattr(item, "load_state_dict") else "value"


def state_of(item: Any) -> Any:
    kind = kind_of(item)
    return item if kind == "value" else item.get_state() if kind == "generator" else item.state_dict()


@runtime_checkable
class _HasOwnState(Protocol):
    own_state: Collection[str]


def own_state_keys(optimizer: Any) -> Collection[str]:
    """The keys of an optimizer's state that differ between ranks, and of which the mean counts."""
    return optimizer.own_state if isinstance(optimizer, _HasOwnState) else ()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def described_parameters(optimizer: torch.optim.Optimizer, beside: Iterable[Any]) -> list[list[Any]]:
    """For each group, each parameter's shape, and its name if one of the objects `beside` is its model."""
    names = {id(p): name for each in beside if isinstance(each, nn.Module) for name, p in each.named_parameters()}
    return [[[list(p.shape), names.get(id(p))] for p in group["params"]] for group in optimizer.param_groups]
