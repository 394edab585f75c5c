"""Ops that are recorded as something simpler than what the model called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.capture.errors import CaptureError
from shardplan.kernels.argmax.op import DTYPES, TUNED
from shardplan.kernels.cross_entropy.op import LOGITS_GRADIENT
from shardplan.layout.strides import extent, is_dense, memory_order
from shardplan.ops.losses import MEAN, NONE
from shardplan.ops.registry import aten


class Recorder(Protocol):
    shaped_like: dict[int, Tensor]
    loss_gradients: dict[int, Sequence[Any]]

    def value(self, tensor: Tensor) -> int: ...

    def emit(self, op: Op, *args: Any, **kwargs: Any) -> Any: ...


_FACTORIES = {
    **dict.fromkeys([aten.zeros_like.default, aten.new_zeros.default], aten.zeros.default),
    **dict.fromkeys([aten.ones_like.default, aten.new_ones.default], aten.ones.default),
    **dict.fromkeys([aten.full_like.default, aten.new_full.default], aten.full.default),
    **dict.fromkeys([aten.new_empty.default, aten.new_empty_strided.default], aten.empty.memory_format),
    aten.rand_like.default: aten.rand.default,
    aten.randn_like.default: aten.randn.default,
}


def rewrite(recorder: Recorder, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int | None:
    """The value of `result`, if the call is to be recorded as other ops or as none."""
    if op in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
        return recorder.value(args[0])
    if op in TUNED and args[0].dtype in DTYPES:
        return recorder.value(recorder.emit(TUNED[op], *args, **kwargs))
    if op in _FACTORIES:  # These read only a shape. They must not keep their operand alive, or have it converted.
        named = schema.named_arguments(op, args, kwargs)
        fill = [named["fill_value"]] if "fill_value" in named else []
        return recorder.value(
            recorder.emit(_FACTORIES[op], list(result.shape), *fill, dtype=result.dtype, device=result.device)
        )
    if op is aten.nll_loss_backward.default and args[1].ndim == 2 and args[1].numel() and args[2].dtype == torch.int64:
        recorder.loss_gradients[id(result)] = args
    if op is aten._log_softmax_backward_data.default and (loss := recorder.loss_gradients.get(id(args[0]))):
        grad, logs, target, weight, reduction, ignored, count = loss
        if recorder.value(logs) == recorder.value(args[1]) and args[2] % 2 == 1 and result.dtype == logs.dtype:
            grad = recorder.emit(aten.div.Tensor, grad, count) if reduction == MEAN else grad
            return recorder.value(recorder.emit(LOGITS_GRADIENT, grad, logs, target, weight, ignored))
    if op is aten.empty_like.default:
        recorder.shaped_like[id(result)] = args[0]
        return recorder.value(
            recorder.emit(aten.empty.memory_format, list(result.shape), dtype=result.dtype, device=result.device)
        )
    if (
        op is aten.bernoulli.p
        and (like := recorder.shaped_like.get(id(args[0]))) is not None
        and like.dtype == result.dtype
    ):
        # Dropout's mask. Made from the tensor that it masks, it is split as that tensor is.
        return recorder.value(recorder.emit(op, like, *args[1:], **kwargs))
    if op in (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default):
        return recorder.value(_by_memory(recorder, op, schema.named_arguments(op, args, kwargs)))
    return None


def loss_in_parts(recorder: Recorder, op: Op, args: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """A reduced `nll_loss`, as a sum over the rows, and a count that follows from the labels alone.

    A slice's backward needs the count, and can then run before the other slices' forwards.
    """
    if op not in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        return None
    x, target, weight, reduction, ignored = args
    if reduction == NONE or x.ndim < 2 or target.dtype != torch.int64 or not x.numel():
        return None
    emit, wide = recorder.emit, torch.promote_types(x.dtype, torch.float32)
    total = emit(aten.sum.default, emit(op, x, target, weight, NONE, ignored)[0], dtype=wide)
    weights = counted = emit(aten.ne.Scalar, target, ignored)
    if weight is not None:
        weights = emit(aten.index.Tensor, weight, [emit(aten.mul.Tensor, target, counted)])
        weights = emit(aten.mul.Tensor, weights, counted)
    count = emit(aten.sum.default, weights, dtype=wide)
    loss = emit(aten.div.Tensor, total, count) if reduction == MEAN else total
    if wide == x.dtype:
        return loss, count
    return emit(aten._to_copy.default, loss, dtype=x.dtype), emit(aten._to_copy.default, count, dtype=x.dtype)


def _by_memory(recorder: Recorder, op: Op, named: dict[str, Any]) -> Tensor:
    """An op that addresses memory, on a copy whose memory is laid out as in one process on every rank."""
    x = named["self"]
    start = 0 if named["storage_offset"] is None else named["storage_offset"] - x.storage_offset()
    if not is_dense(x.shape, x.stride()) or start < 0 or start + extent(named["size"], named["stride"]) > x.numel():
        raise CaptureError("calls as_strided on memory outside a tensor's own entries")
    order = memory_order(x.shape, x.stride())
    dense = recorder.emit(
        aten.clone.default, recorder.emit(aten.permute.default, x, list(order)), memory_format=torch.contiguous_format
    )
    args, _ = schema.call_form(op, {**named, "self": dense, "storage_offset": start})
    result = recorder.emit(op, *args)
    if op is aten.as_strided_scatter.default:
        return recorder.emit(aten.permute.default, result, [order.index(dim) for dim in range(x.ndim)])
    return result
