"""Facts about one call of an op that both executors need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, cast

import optree
import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.ir.graph import Call
from shardplan.layout.rule import TensorSpec
from shardplan.ops.registry import as_sequence, aten

BY_POSITION = frozenset([aten.bernoulli.p, aten.native_dropout.default, aten.rand.default, aten.randn.default])
"""The random ops whose every entry follows from a key and its global position, and so not from how they are split."""


def tensors_in(items: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among an op's arguments or results, in order."""
    return (item for item in optree.tree_leaves(cast(Any, tuple(items))) if isinstance(item, Tensor))


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """An op's argument or result, with `function` applied to all that its lists, tuples and dicts hold.

    A dict is visited in the order of its sorted keys.
    """
    return optree.tree_map(function, item, none_is_leaf=True)


def call_of(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Call:
    """The description of a call that gave `result`."""

    def describe(item: Any) -> Any:
        return TensorSpec(tuple(item.shape), item.dtype) if isinstance(item, Tensor) else item

    # A gradient that was not asked for is absent, whatever a device's kernel returns in its place.
    wanted = schema.named_arguments(op, args, kwargs).get("output_mask") if "backward" in schema.base_name(op) else None
    results = as_sequence(result)
    outputs = tuple(
        describe(each)
        if isinstance(each, Tensor) and (not wanted or len(wanted) != len(results) or wanted[index])
        else None
        for index, each in enumerate(results)
    )
    return Call(op, mapped(describe, tuple(args)), mapped(describe, dict(kwargs)) if kwargs else {}, outputs)


@cache
def may_draw(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or any(a.name == "dropout_p" for a in schema.arguments(op))


def draws(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call draws random numbers."""
    if not may_draw(op):
        return False
    named = schema.named_arguments(op, args, kwargs)
    return "backward" not in schema.base_name(op) and named.get("dropout_p") != 0 and named.get("train") is not False


def replayed_draw(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a backward that makes its forward's dropout mask again, the forward's result that holds the seed."""
    named = schema.named_arguments(op, args, kwargs)
    return named.get("philox_seed") if named.get("dropout_p") else None


def declared_form(op: Op, args: Sequence[Any]) -> Op | None:
    """For a batch norm that updates running statistics though its schema says otherwise, the op that returns them."""
    if op is aten.native_batch_norm.default and args[5] and args[3] is not None and args[4] is not None:
        return aten._native_batch_norm_legit_functional.default
    return None
