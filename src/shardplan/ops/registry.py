"""The one table of op rules, which serves both the planner and eager ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.caches import size_cache
from shardplan.errors import ShardplanError
from shardplan.ir.graph import Call, specs_in
from shardplan.layout.pattern import fit
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.layout.signatures import BoundRule, Linear, unsplit
from shardplan.ops.samples import Sample

aten = torch.ops.aten
_SEQUENCES = (list, tuple)
RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Rule | None])


class RuleEntry(NamedTuple):
    function: Callable[..., Rule | None]
    parameters: tuple[str, ...]
    """The function's names for the op's positional arguments, as far as it gives them."""
    keywords: frozenset[str]
    samples: Sequence[Sample]


entries: dict[Op, RuleEntry] = {}
by_tag: dict[Any, RuleEntry] = {}
"""Rules for every pure op that carries a tag, unless the op has its own."""
kernel_overrides: dict[Op | Callable[..., Any], Callable[..., Any]] = {}
"""What a rank runs in place of some ops, with the same arguments and results."""
prepared_operands: dict[Op, tuple[int, Callable[..., Any]]] = {}
"""A position among an op's tensors, and a function from that tensor to a view. A step calls it once a value."""
version = 0
"""Changes with every new rule. It is part of the key of whatever is derived from rules and kept."""


def rule(*ops: Any, samples: Sequence[Sample] = ()) -> Callable[[RuleFunction], RuleFunction]:
    """Give `ops` their signatures and cost. A later rule for an op replaces an earlier one.

    The function gets the op's leading positional arguments, as many as it names, with a `TensorSpec` for each tensor.
    Its keyword-only parameters get the op's arguments of the same names, or `op`, `outputs` (the results' specs) and
    `named` (all arguments by name). It returns a `Rule`, or None for a call that must run replicated.
    `check_rule` tests it on `samples`.
    """

    def register(function: RuleFunction) -> RuleFunction:
        parameters = inspect.signature(function).parameters.values()
        entry = RuleEntry(
            function,
            tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
            frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
            samples,
        )
        for op in ops:
            if isinstance(op, torch.Tag):
                by_tag[op] = entry
            else:
                entries.update(dict.fromkeys(pure_overloads(op), entry))
        rules_changed()
        return function

    return register


def rules_changed() -> None:
    global version
    version += 1
    bind.cache_clear()


def pure_overloads(op: Any) -> list[Op]:
    """The ops that a user's `op` argument names."""
    found = schema.overloads(op)
    if not found or any(map(schema.is_mutable, found)):
        raise ShardplanError(
            f"A rule is for an op that changes none of its arguments, such as torch.ops.aten.mm.default or the result "
            f"of torch.library.custom_op, not {op!r}. In-place and out= ops take the rule of their pure form."
        )
    return found


def entry_for(op: Op) -> RuleEntry | None:
    if op in entries or schema.is_mutable(op):
        return entries.get(op)
    return next((entry for tag, entry in by_tag.items() if tag in op.tags), None)


def as_sequence(item: Any) -> Sequence[Any]:
    """An op's argument or result as a sequence: itself if it is one, and else a tuple that holds it."""
    return item if isinstance(item, _SEQUENCES) else (item,)


def tensor_arguments(op: Op, named: Mapping[str, Any]) -> list[tuple[int, Any]]:
    """What a pattern's entries stand for: each tensor argument's position, and its value: maybe None or a number."""
    return [
        (position, item)
        for position, argument in enumerate(schema.arguments(op))
        if argument.holds_tensors
        for item in as_sequence(named[argument.name])
    ]


def declared_rule(call: Call, named: Mapping[str, Any]) -> Rule | None:
    if (entry := entry_for(call.op)) is None:
        return None
    extras = {**named, "op": call.op, "outputs": call.outputs, "named": named}
    keywords = {name: extras[name] for name in entry.keywords if name in extras}
    return entry.function(*list(named.values())[: len(entry.parameters)], **keywords)


@size_cache(1 << 13)
def bind(call: Call) -> BoundRule:
    """The rule for `call`, fitted to its shapes. An op without one gets a rule that splits nothing."""
    named = schema.named_arguments(call.op, call.args, call.kwargs)
    entry, given, declared = entry_for(call.op), tensor_arguments(call.op, named), declared_rule(call, named)
    inputs, outputs = list(specs_in(named.values())), [spec for spec in call.outputs if spec is not None]
    if entry is None or declared is None or not outputs:
        return unsplit(inputs, outputs, view=schema.is_view(call.op))

    shapes = [item.shape if isinstance(item, TensorSpec) else None for _, item in given]
    try:
        fitted = fit(declared.pattern, shapes, [spec.shape if spec else None for spec in call.outputs], declared.sizes)
    except ShardplanError as error:
        raise ShardplanError(f"The rule for {call.op} is wrong. {error}") from None
    linear = [_operands(names, entry, given, call.op) for names in declared.linear_in]
    addends = _operands(declared.addends, entry, given, call.op) or ()
    sums = [
        Linear(each)
        for each in linear
        if each and (widens_exactly(call) or _keeps_sums(declared, [inputs[i] for i in each], outputs))
    ]
    return BoundRule(declared, fitted, inputs, outputs, sums, addends)


def _operands(
    names: Collection[str | int], entry: RuleEntry, given: list[tuple[int, Any]], op: Op
) -> tuple[int, ...] | None:
    """The operands that `names` stand for, or None if one of them is a number, which can't be P."""
    for name in names:
        if isinstance(name, str) and name not in entry.parameters:
            raise ShardplanError(
                f"The rule for {op} names {name!r}, but its function's arguments are {entry.parameters}."
            )
    positions = {entry.parameters.index(name) for name in names if isinstance(name, str)}
    operands, count = [], 0
    for slot, (position, item) in enumerate(given):
        if slot in names or position in positions:
            if isinstance(item, TensorSpec):
                operands.append(count)
            elif item is not None:
                return None
        count += isinstance(item, TensorSpec)
    return tuple(operands)


def widens_exactly(call: Call) -> bool:
    """Whether it is a cast from half precision that rounds nothing, so that the terms of a sum may pass it."""
    if call.op is not aten._to_copy.default or (result := call.outputs[0]) is None:
        return False
    return call.args[0].dtype in (torch.float16, torch.bfloat16) and result.dtype in (torch.float32, torch.float64)


def _keeps_sums(declared: Rule, operands: list[TensorSpec], outputs: list[TensorSpec]) -> bool:
    """Other casts do not commute with a sum, and neither does arithmetic on booleans, whose sum is their `or`."""
    dtypes = {spec.dtype for spec in (*operands, *outputs)}
    return len(dtypes) == 1 and (declared.kind == "view" or torch.bool not in dtypes)
