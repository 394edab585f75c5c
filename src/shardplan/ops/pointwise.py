"""Ops that compute each entry from the same entry of their broadcast operands. Dropout is one of them."""

from __future__ import annotations

import cmath

import numpy as np
import torch

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.notation import Named, Outputs, pattern, tensor_argument_names
from shardplan.ops.registry import aten, entry_for, rule
from shardplan.ops.samples import booleans, fractions, sample

_LINEAR_IN: dict[str, list[set[str | int]]] = {
    **dict.fromkeys(["add", "sub", "rsub"], [{0, 1}]),  # noqa: RUF024
    **dict.fromkeys(["neg", "clone", "_to_copy", "div"], [{0}]),  # noqa: RUF024
    # One at a time: a product of two partial sums would lose its cross terms.
    "mul": [{0}, {1}],
    "where": [{1, 2}],
}


@rule(torch.Tag.pointwise)
def pointwise(*, op: Op, named: Named, outputs: Outputs) -> Rule | None:
    tensors = [named[name] for name in tensor_argument_names(op)]
    shapes = [tensor.shape for tensor in tensors if isinstance(tensor, TensorSpec)]
    if not all(spec and spec.shape == np.broadcast_shapes(*shapes) for spec in outputs):
        return None
    numbers = [item for item in named.values() if isinstance(item, int | float | complex)]
    name = schema.base_name(op)
    linear_in = [names for names in _LINEAR_IN.get(name, []) if max(map(int, names)) < len(tensors)]
    # Scaling by infinity turns the terms of a sum into opposite infinities or NaN.
    if not all(map(cmath.isfinite, numbers)) or named.get("rounding_mode") or (name == "div" and 0 in numbers):
        linear_in = []
    return Rule(pattern([["..."]] * len(tensors), [["..."]] * len(outputs)), split="...", linear_in=linear_in)


def is_pointwise(op: Op) -> bool:
    entry = entry_for(op)
    return entry is not None and entry.function is pointwise


_X = (3, 4)
_SAMPLES = {
    # Tagged by torch. They are here for their samples.
    aten.add.Tensor: [sample(_X, (4,)), sample((3, 1), _X, alpha=2), sample(_X, 1.5)],
    aten.add.Scalar: [sample(_X, 1.5)],
    aten.sub.Tensor: [sample(_X, _X)],
    aten.rsub.Tensor: [sample(_X, _X)],
    aten.neg.default: [sample(_X)],
    aten.clone.default: [sample(_X)],
    aten.mul.Tensor: [sample(_X, (3, 1)), sample(_X, 2.0), sample(_X, float("inf"))],
    aten.mul.Scalar: [sample(_X, 2.0)],
    aten.div.Tensor: [sample(_X, fractions(4)), sample(_X, 0.0)],
    aten.div.Tensor_mode: [sample(_X, fractions(4), rounding_mode="floor")],
    aten.where.self: [sample(booleans(3, 1), _X, ())],
    aten.maximum.default: [sample(_X, _X)],
    aten.frexp.Tensor: [sample(_X)],
    # Not tagged by every torch version.
    aten._to_copy.default: [sample(_X, dtype=torch.int64), sample(_X)],
    aten.copy.default: [sample(_X, (4,))],
    aten.fill.Scalar: [sample(_X, 2)],
    aten.fill.Tensor: [sample(_X, ())],
    aten.zero.default: [sample(_X)],
    aten.masked_fill.Scalar: [sample(_X, booleans(4), 1.0)],
    aten.masked_fill.Tensor: [sample(_X, booleans(4), ())],
    aten.floor_divide.default: [sample(_X, fractions(4))],
    aten.complex.default: [sample(_X, _X)],
    aten.polar.default: [sample(fractions(*_X), _X)],
    aten._prelu_kernel.default: [sample(_X, (1, 4))],
    aten._prelu_kernel_backward.default: [sample(_X, _X, (1, 4))],
    aten.elu_backward.default: [sample(_X, 1.0, 1.0, 1.0, False, _X)],
    aten.hardtanh_backward.default: [sample(_X, _X, -1.0, 1.0)],
    aten.leaky_relu_backward.default: [sample(_X, _X, 0.1, False)],
    aten.softplus_backward.default: [sample(_X, _X, 1.0, 20.0)],
    aten.softshrink_backward.default: [sample(_X, _X, 0.5)],
    aten.hardshrink_backward.default: [sample(_X, _X, 0.5)],
    **{
        op.default: [sample(_X)]
        for op in (aten.gelu, aten.hardswish, aten.hardsigmoid, aten.mish, aten.leaky_relu, aten.elu)
    },
    **{op.default: [sample(_X, _X)] for op in (aten.hardswish_backward, aten.hardsigmoid_backward, aten.mish_backward)},
    # Random. Each shard draws from a seed of its own; these samples leave nothing to chance.
    aten.bernoulli.p: [sample(_X, 1.0)],
    aten.bernoulli.default: [sample(lambda: torch.randint(2, _X).double())],
    aten.native_dropout.default: [sample(_X, 0.0, True)],
    aten.native_dropout_backward.default: [sample(_X, booleans(*_X), 2.0)],
    aten.randint_like.default: [sample(_X, 1)],
    aten.uniform.default: [sample(_X, 1.0, 1.0)],
    aten.normal_functional.default: [sample(_X, 1.0, 0.0)],
}
for _op, _samples in _SAMPLES.items():
    rule(_op, samples=_samples)(pointwise)
