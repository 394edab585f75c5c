"""torch's ops as formulas of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch

from shardplan._torch import schema
from shardplan.caches import size_cache
from shardplan.ir.graph import Call, specs_in
from shardplan.kernels.rows.group import DTYPES, LEAST_WIDTH, Row, may_cut
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import S
from shardplan.layout.signatures import Signature
from shardplan.ops.registry import aten


def _sigmoid(x: Row) -> Row:
    return 1 / ((-x).apply("exp") + 1)


def _silu_backward(grad: Row, x: Row) -> Row:
    y = _sigmoid(x)
    return grad * y * (x * (1 - y) + 1)


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


_POWERS: dict[float, Callable[[Row], Row]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
POINTWISE: dict[Any, Callable[..., Row]] = {
    **dict.fromkeys([aten.add.Tensor, aten.add.Scalar], lambda x, y, alpha=1: x + _scaled(y, alpha)),
    **dict.fromkeys([aten.sub.Tensor, aten.sub.Scalar], lambda x, y, alpha=1: x - _scaled(y, alpha)),
    **dict.fromkeys([aten.mul.Tensor, aten.mul.Scalar], lambda x, y: x * y),
    **dict.fromkeys([aten.div.Tensor, aten.div.Scalar], lambda x, y: x / y),
    **dict.fromkeys([aten.clone.default, aten._to_copy.default], lambda x, **_: x),
    aten.rsub.Scalar: lambda x, y, alpha=1: y - _scaled(x, alpha),
    aten.neg.default: lambda x: -x,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.pow.Tensor_Scalar: lambda x, power: _POWERS[power](x),
    aten.sqrt.default: lambda x: x.apply("sqrt"),
    aten.rsqrt.default: lambda x: 1 / x.apply("sqrt"),
    aten.exp.default: lambda x: x.apply("exp"),
    aten.tanh.default: lambda x: x.apply("tanh"),
    aten.tanh_backward.default: lambda grad, y: grad * (1 - y * y),
    aten.sigmoid.default: _sigmoid,
    aten.sigmoid_backward.default: lambda grad, y: grad * (1 - y) * y,
    aten.silu.default: lambda x: x / ((-x).apply("exp") + 1),
    aten.silu_backward.default: _silu_backward,
}
"""Each takes the op's arguments, with rows for its tensors."""
SUMS = aten.sum.dim_IntList, aten.mean.dim


@size_cache(1 << 12)
def kind_of(call: Call, signature: Signature) -> str | None:
    """How an op that is no view treats its rows, or None if it can't be part of a row kernel."""
    op = call.op
    if not (op in POINTWISE or op in SUMS or op in (aten.cat.default, aten.slice_backward.default)):
        return None
    inputs, result = list(specs_in(call.args)), cast(TensorSpec, call.outputs[0])
    tensors, named = [*inputs, result], schema.named_arguments(op, call.args, call.kwargs)
    if not (result.ndim and all(spec.dtype in DTYPES and spec.numel for spec in tensors)):
        return None
    widths = [spec.shape[-1] for spec in tensors if spec.ndim]
    if 1 < max(widths) < LEAST_WIDTH:
        return None
    if op in POINTWISE:
        is_real = all(type(x) in (int, float) for x in call.args if isinstance(x, int | float | complex))
        stays = named.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        stays &= named.get("device") in (None, torch.device("cpu")) and not named.get("pin_memory")
        starts_with_tensor = bool(inputs) and call.args[0] == inputs[0]
        fits = is_real and stays and starts_with_tensor and named.get("exponent", 1) in _POWERS
        return "pointwise" if fits else None
    last = inputs[0].ndim - 1
    if op in SUMS:
        dims = sorted({dim % (last + 1) for dim in named["dim"] or ()}) if last >= 0 else None
        if result.dtype != inputs[0].dtype or not dims:
            return None
        if dims == [last] and named["keepdim"]:
            return "along rows"
        outer = [dim for dim in range(last) if dim in dims or inputs[0].shape[dim] == 1]
        return "over rows" if op is aten.sum.dim_IntList and len(outer) == last > dims[-1] else None
    is_split = any(isinstance(sbp, S) and sbp.dim == last for sbp in signature.outputs[0])
    if is_split or {spec.ndim for spec in tensors} != {last + 1} or named["dim"] % (last + 1) != last:
        return None
    if op is aten.slice_backward.default:
        start = range(widths[-1])[named["start"] : named["end"]].start
        return "pad" if named["step"] == 1 and may_cut(*widths, start or 8) else None
    return "join" if may_cut(*widths) else None
