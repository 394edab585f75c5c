"""Convolutions of 1 to 3 dims, grouped and transposed too, and their gradients.

Factors: n is the batch, g the groups, and i and o the channels that go into and come out of one group.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.layout.rule import LocalSizes, Rule, TensorSpec
from shardplan.ops.kernel import Shard, zero_results
from shardplan.ops.notation import Named, Outputs, call_with
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import Sample, sample


def _entries(weight: TensorSpec, transposed: bool) -> tuple[str, str, str]:
    space = " _" * (weight.ndim - 2)
    return f"n (g i){space}", ("(g i) o" if transposed else "(g o) i") + space, f"n (g o){space}"


def _copies(local: LocalSizes) -> int:
    """A convolution copies its operands and results to and from the order that its kernel likes."""
    return sum(local.inputs) + sum(local.outputs)


def _work(local: LocalSizes, x: TensorSpec, weight: TensorSpec, y: TensorSpec, transposed: bool) -> int:
    """2·K·(C_in/groups)·|y|. A transposed convolution applies its kernel once for each position of x instead."""
    positions = math.prod((x if transposed else y).shape[2:])
    return 2 * math.prod(weight.shape[2:]) * local.i * local.n * local.g * local.o * positions


def _samples(backward: bool) -> list[Sample]:
    cases = [  # x, weight, y, stride, transposed, groups
        ((3, 4, 5), (2, 4, 3), (3, 2, 5), 1, False, 1),
        ((2, 4, 5, 4), (6, 2, 3, 3), (2, 6, 3, 2), 2, False, 2),
        ((2, 3, 4, 4), (3, 1, 3, 3), (2, 3, 4, 4), 1, False, 3),
        ((2, 4, 2, 2, 2), (4, 3, 3, 3, 3), (2, 6, 3, 3, 3), 2, True, 2),
    ]
    samples = []
    for x, weight, y, stride, transposed, groups in cases:
        ones = [1] * (len(x) - 2)
        rest = ([stride] * len(ones), ones, ones, transposed, [0] * len(ones), groups)
        if backward:
            samples += [sample(y, x, weight, [y[1]], *rest, mask) for mask in ([True] * 3, [False, True, False])]
        else:
            samples += [sample(x, weight, bias, *rest) for bias in ((y[1],), None)]
    return samples


@rule(aten.convolution.default, samples=_samples(backward=False))
def convolution(
    x: TensorSpec,
    weight: TensorSpec,
    bias: Any,
    *,
    op: Op,
    named: Named,
    outputs: Outputs,
    transposed: bool,
    groups: int,
) -> Rule:
    def local(shard: Shard, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if shard.empty:  # No channels go in here, but this rank's term of the bias still counts.
            return bias.view(-1, *[1] * (x.ndim - 2)).expand(shard.shapes[0]).contiguous()
        return call_with(op, named, (x, weight, bias), groups=shard.sizes.g)

    return Rule(
        "{}, {}, (g o) -> {}".format(*_entries(weight, transposed)),
        split="n g o",
        summed="i",
        addends={"bias"},
        sizes={"g": groups},
        work=lambda local: _work(local, x, weight, outputs[0], transposed),
        kind="conv",
        scratch=_copies,
        local=local,
    )


@rule(aten.convolution_backward.default, samples=_samples(backward=True))
def convolution_backward(
    grad: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
    *,
    op: Op,
    named: Named,
    outputs: Outputs,
    transposed: bool,
    groups: int,
) -> Rule:
    def local(shard: Shard, grad: Tensor, x: Tensor, weight: Tensor) -> Any:
        if shard.empty:  # No channels go in here, but the bias's gradient does not depend on them.
            return *zero_results(tuple(outputs), shard, grad.device)[:2], torch.sum(grad, [0, *range(2, grad.ndim)])
        return call_with(op, named, (grad, x, weight), groups=shard.sizes.g, bias_sizes=[grad.shape[1]])

    return Rule(
        "{2}, {0}, {1} -> {0}, {1}, (g o)".format(*_entries(weight, transposed)),
        split="g i",
        summed="n o",
        sizes={"g": groups},
        work=lambda local: sum(named["output_mask"][:2]) * _work(local, x, weight, grad, transposed),
        kind="conv",
        scratch=_copies,
        local=local,
    )
