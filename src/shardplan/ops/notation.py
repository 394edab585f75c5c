"""Helpers that write patterns for any number of dims."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.layout.rule import TensorSpec
from shardplan.ops.registry import kernel_overrides


def dims(ndim: int, whole: Collection[int] = (), prefix: str = "d") -> list[str]:
    """`["d0", "_", "d2"]`: a factor for each dim, but for those in `whole`, which may be negative."""
    return ["_" if dim in whole or dim - ndim in whole else f"{prefix}{dim}" for dim in range(ndim)]


def replaced(names: Sequence[str], dim: int, *new: str) -> list[str]:
    """`names` with `new` in place of the one at `dim`."""
    dim %= len(names)
    return [*names[:dim], *new, *names[dim + 1 :]]


def words(names: Iterable[str]) -> str:
    return " ".join(names)


def pattern(inputs: Iterable[Iterable[str]], outputs: Iterable[Iterable[str]]) -> str:
    return ", ".join(map(words, inputs)) + " -> " + ", ".join(map(words, outputs))


def tensor_argument_names(op: Op) -> list[str]:
    """The names of the arguments that a pattern has entries for."""
    return [argument.name for argument in schema.arguments(op) if argument.holds_tensors]


def faster(part: Callable[..., Any]) -> Callable[..., Any]:
    """What stands in for a function that a local form calls."""
    return kernel_overrides.get(part, part)


def call_with(op: Op, named: Mapping[str, Any], tensors: Sequence[Any], **changes: Any) -> Any:
    """Run `op` on `tensors`, with the other arguments from `named`, but for `changes`."""
    args, kwargs = schema.call_form(
        op, {**named, **dict(zip(tensor_argument_names(op), tensors, strict=True)), **changes}
    )
    return kernel_overrides.get(op, op)(*args, **kwargs)


Outputs = Sequence[Any]
"""The spec of each result, or None for one that is absent."""

Named = Mapping[str, Any]
Specs = Sequence[TensorSpec]
