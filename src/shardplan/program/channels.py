"""Which tensors of a step lie with their channels innermost on CPU, whatever their order in one process.

oneDNN copies the operands and results of a convolution to and from an order of its own, unless they lie that way. The
order carries over from op to op, so only the ends of a run of convolutions, norms and activations are transposed.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from shardplan.ir.graph import Call, Graph, Node
from shardplan.layout.shards import Shape
from shardplan.layout.strides import memory_order
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import aten

CHANNELS_LAST = 0, 2, 3, 1
_CONVOLUTIONS = {aten.convolution.default: 1, aten.convolution_backward.default: 2}
"""With the position of the weight."""
_KEEPING = {
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
}
LEAST_ENTRIES = 1 << 16


def _gains(call: Call) -> bool:
    """torch then transposes the weight too, which must be the smaller part."""
    x, weight = call.args[_CONVOLUTIONS[call.op] - 1 : _CONVOLUTIONS[call.op] + 1]
    y: Any = call.args[0] if call.op is aten.convolution_backward.default else call.outputs[0]
    is_plain = x.ndim == 4 and x.dtype in (torch.float32, torch.bfloat16) and y.shape[1] >= 16
    return is_plain and x.numel + y.numel >= max(LEAST_ENTRIES, weight.numel)


def orders_for(graph: Graph, node: Node, turned: Container[int]) -> tuple[tuple[Shape, ...] | None, list[int]]:
    """How the op's operands must lie, if that must be seen to; and which results then have their channels last."""
    op, has_turned = node.call.op, any(value in turned for value in node.inputs)
    if not (has_turned or op in _CONVOLUTIONS):
        return None, []
    usual = [memory_order(graph.values[value].shape, graph.strides[value]) for value in node.inputs]
    images = [value for value in node.outputs if graph.values[value].ndim == 4]
    if op in _CONVOLUTIONS and _gains(node.call):
        count = _CONVOLUTIONS[op]
        return (*[CHANNELS_LAST] * count, *usual[count:]), images
    if is_pointwise(op) and op is not aten.clone.default and len(images) == len(node.outputs):
        return None, images
    if op in _KEEPING:
        return tuple(CHANNELS_LAST if len(order) == 4 else order for order in usual), images
    return tuple(usual) if has_turned else None, []
