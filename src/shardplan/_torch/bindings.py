"""The quickest way from Python into an op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardplan._torch import schema
from shardplan._torch.fake import DispatchMode


class _Reached(Exception):
    pass


class _Stop(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        raise _Reached(op, [id(x) if isinstance(x, torch.Tensor) else x for x in args], kwargs)


def _arrival(function: Callable[..., Any], args: Sequence[Any]) -> object:
    """The op and the arguments with which a call reaches the dispatcher. Nothing runs."""
    with contextlib.suppress(Exception):
        try:
            with _Stop():
                function(*args)
        except _Reached as reached:
            return reached.args
    return None


def fastest_binding(op: schema.Op, args: Sequence[Any]) -> Callable[..., Any]:
    """`torch.add` for `aten.add.Tensor`, if that is where it takes `args`: it parses them in half the time."""
    general, binding = schema.entry_point(op), getattr(torch._C._VariableFunctions, schema.base_name(op), None)
    arrival = binding and _arrival(binding, args)
    return binding if binding and arrival and arrival == _arrival(general, args) else general


def is_unwatched(x: object) -> bool:
    """Whether `x` is an ordinary tensor, and no mode, transform or tracer waits to see the ops on it."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(x) is torch.Tensor
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg() or x._is_zerotensor() or torch._is_functional_tensor(x))
        and not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
        and not (torch._C._are_functorch_transforms_active() or torch._C._is_tracing())
    )
