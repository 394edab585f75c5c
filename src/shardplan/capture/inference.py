"""What an op returns for operands without data. Fake tensors always know, but take ten times as long as these ways."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.fake import results_of
from shardplan._torch.schema import Op
from shardplan._torch.tracing import shadow
from shardplan.core.strides import dense_strides, is_dense, memory_order
from shardplan.ops.calls import mapped, tensors_in
from shardplan.ops.registry import aten

_SAME_ON_ANY_DEVICE = (aten._unsafe_view.default, aten.mm.default, aten.addmm.default, aten.bmm.default)
_pointwise: LRUCache[Any, Any] = LRUCache(1 << 12)
"""The order of the dims, the dtype and the device of a result. They don't depend on the sizes, unless those are 1."""


def shadow_results(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    operands = list(tensors_in((*args, *kwargs.values())))
    if schema.is_view(op) or (op in _SAME_ON_ANY_DEVICE and len({(x.dtype, x.device) for x in operands}) == 1):
        return mapped(lambda x: _shadow_of(x, operands[0].device), results_of(op, args, kwargs, mapped, view=True))
    if torch.Tag.pointwise not in op.tags or not schema.returns_one_tensor(op) or not operands:
        return mapped(_shadow_of, results_of(op, args, kwargs, mapped, view=False))
    key = op, torch.get_default_dtype(), *map(_kind, args), *kwargs, *map(_kind, kwargs.values())
    shape = _broadcast([x.shape for x in operands])
    if shape is not None and (known := _pointwise.get(key)):
        return shadow(shape, dense_strides(shape, known[0]), 0, *known[1:])
    result = results_of(op, args, kwargs, mapped, view=False)
    if result.shape == shape and is_dense(shape, result.stride()):
        order = tuple(sorted(range(len(shape)), key=lambda dim: (-result.stride(dim), shape[dim] == 1)))
        if dense_strides(shape, order) == result.stride():
            _pointwise[key] = order, result.dtype, result.device
    return _shadow_of(result)


def _shadow_of(x: Any, device: torch.device | None = None) -> Any:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_quantized or x.is_conj() or x.is_neg():
        return x
    return shadow(x.shape, x.stride(), int(x.storage_offset()), x.dtype, device or x.device)


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor):
        shape, strides = item.shape, item.stride()
        dims = tuple((min(size, 2), bool(stride)) for size, stride in zip(shape, strides, strict=True))
        return dims, memory_order(shape, strides), item.dtype, item.device
    return type(item) if isinstance(item, int | float | complex) else repr(item)


def _broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                return None
    return tuple(result)
