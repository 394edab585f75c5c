"""What an op's schema says about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket

Op = OpOverload
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Argument(NamedTuple):
    name: str
    type: str
    keyword_only: bool
    default: Any
    written: bool
    is_out: bool

    @property
    def holds_tensors(self) -> bool:
        return "Tensor" in self.type


@cache
def arguments(op: Op) -> tuple[Argument, ...]:
    return tuple(
        Argument(
            a.name, str(a.type), a.kwarg_only, a.default_value, bool(a.alias_info and a.alias_info.is_write), a.is_out
        )
        for a in op._schema.arguments
    )


def named_arguments(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with defaults filled in."""
    return {a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default) for i, a in enumerate(arguments(op))}


def call_form(op: Op, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments of `op`, picked from `named`."""
    return (
        tuple(named[a.name] for a in arguments(op) if not a.keyword_only),
        {a.name: named[a.name] for a in arguments(op) if a.keyword_only},
    )


def base_name(op: Op) -> str:
    """`add` for `aten.add.Tensor`."""
    return op._opname


def overloads(op: object) -> list[Op]:
    """The ops that `op` names: an overload, all the pure overloads of a packet, or a `custom_op`."""
    if isinstance(op, OpOverloadPacket):
        return [each for name in op.overloads() if not is_mutable(each := getattr(op, name))]
    op = getattr(op, "_opoverload", op)
    return [op] if isinstance(op, OpOverload) else []


def is_mutable(op: Op) -> bool:
    return op._schema.is_mutable


@cache
def is_view(op: Op) -> bool:
    """Whether the result shares the memory of the first argument."""
    return not is_mutable(op) and any(a.alias_info is not None for a in op._schema.arguments)


@cache
def returns_one_tensor(op: Op) -> bool:
    return [str(result.type) for result in op._schema.returns] == ["Tensor"]


def returned_arguments(op: Op) -> list[str | None]:
    """For each result of a mutating op, the name of the argument that it is, if any."""
    written = {tuple(a.alias_info.before_set): a.name for a in op._schema.arguments if a.alias_info}
    return [written.get(tuple(r.alias_info.before_set)) if r.alias_info else None for r in op._schema.returns]


@cache
def pure_form(op: Op) -> Op | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`."""
    name = base_name(op)
    name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    wanted = [(a.name, a.type) for a in arguments(op) if not a.is_out]
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    return next((each for each in overloads(packet) if [(a.name, a.type) for a in arguments(each)] == wanted), None)


@cache
def overwriting_forms(op: Op) -> tuple[Op | None, Op | None]:
    """The in-place and the `out=` form of a pure op, where they are real kernels and not the op followed by a copy."""
    found: list[Op | None] = []
    for name in (base_name(op) + "_", base_name(op)):
        packet = getattr(getattr(torch.ops, op.namespace), name, None)
        forms = [getattr(packet, each) for each in packet.overloads()] if packet else []
        found.append(
            next((f for f in forms if is_mutable(f) and pure_form(f) is op and torch.Tag.generated not in f.tags), None)
        )
    return found[0], found[1]


def is_composite(op: Op) -> bool:
    """Whether torch defines `op` by other ops alone. Such ops reach a tensor subclass only when autograd is off."""
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    )


def decomposition(op: Op) -> Callable[..., Any]:
    """The definition of a composite op."""
    return partial(op._op_dk, _COMPOSITE)


def entry_point(op: Op) -> Callable[..., Any]:
    """`op` without its Python wrapper."""
    return op._op
