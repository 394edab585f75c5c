"""Losses and their gradients. A mean is always taken over the global count, never over a shard's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.indexing import own_indices
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, call_with, pattern, tensor_argument_names
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import Maker, Sample, fractions, sample

NONE, MEAN, SUM = range(3)
_IGNORED = -(1 << 62)


def _own_targets(shard: Shard, target: Tensor, classes: int, ignored: int) -> tuple[Tensor, int]:
    """The targets and the value to ignore among them, such that other ranks' classes are ignored too."""
    if "c" not in shard.factors:
        return target, ignored
    target = target.long()
    shifted, elsewhere = own_indices(shard, "c", target, classes)
    return shifted.masked_fill(elsewhere | (target == ignored), _IGNORED), _IGNORED


def _nll_samples(space: tuple[int, ...], backward: bool) -> list[Sample]:
    def targets(ignored: int) -> Maker:
        return lambda: torch.cat([torch.full((1, *space), ignored), torch.randint(5, (3, *space))])

    samples = []
    for reduction, weight, ignored in ((NONE, None, -100), (MEAN, None, -100), (MEAN, fractions(5), 2), (SUM, None, 0)):
        args = ((4, 5, *space), targets(ignored), weight, reduction, ignored)
        samples.append(
            sample((4, *space) if reduction == NONE else (), *args, fractions()) if backward else sample(*args)
        )
    return samples


@rule(aten.nll_loss_forward.default, samples=_nll_samples((), backward=False))
@rule(aten.nll_loss2d_forward.default, samples=_nll_samples((2, 3), backward=False))
def nll_loss(x: TensorSpec, *, op: Op, reduction: int, ignore_index: int) -> Rule | None:
    classes = x.shape[1] if x.ndim > 1 else 0

    def local(shard: Shard, x: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        target, ignored = _own_targets(shard, target, classes, ignore_index)
        losses, unused = (
            (x.new_zeros(target.shape), x.new_zeros(()))
            if shard.empty
            else op(x.contiguous(), target, weight, NONE, ignored)
        )
        if reduction == NONE:
            return losses, unused
        # Summed in float32 at least: a half-precision count goes wrong past 256.
        wide, counted = torch.promote_types(x.dtype, torch.float32), target != ignored
        weights = counted if weight is None or shard.empty else weight[target * counted] * counted
        loss, total = shard.sum(torch.stack([losses.sum(dtype=wide), weights.sum(dtype=wide)]))
        return (loss / total if reduction == MEAN else loss).to(x.dtype, copy=True), total.to(x.dtype, copy=True)

    space = " _" * (x.ndim - 2)
    return (
        Rule(
            f"n c{space}, n{space}, c -> " + (f"n{space}," if reduction == NONE else ","),
            summed="n c" if reduction == NONE else "",
            exchanged="" if reduction == NONE else "n c",
            contiguous="c",
            work=lambda local: 2 * local.inputs[1],
            exchange=lambda local: 2,
            local=local,
        )
        if classes
        else None
    )


@rule(aten.nll_loss_backward.default, samples=_nll_samples((), backward=True))
@rule(aten.nll_loss2d_backward.default, samples=_nll_samples((2, 3), backward=True))
def nll_loss_backward(grad: TensorSpec, x: TensorSpec, *, op: Op, reduction: int, ignore_index: int) -> Rule | None:
    classes = x.shape[1] if x.ndim > 1 else 0

    def local(shard: Shard, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, total: Tensor) -> Tensor:
        target, ignored = _own_targets(shard, target, classes, ignore_index)
        return op(grad, x.contiguous(), target, weight, reduction, ignored, total)

    space = " _" * (x.ndim - 2)
    return (
        Rule(
            (f"n{space}" if reduction == NONE else "_ " * grad.ndim) + f", n c{space}, n{space}, c, -> n c{space}",
            split="n c",
            contiguous="c",
            work=lambda local: local.outputs[0],
            local=local,
        )
        if classes
        else None
    )


def entrywise_loss(*, op: Op, named: Named, reduction: int) -> Rule | None:
    names, backward = tensor_argument_names(op), "grad_output" in named
    shape = named["self"].shape
    if not math.prod(shape) or torch.broadcast_shapes(*(named[name].shape for name in names if named[name])) != shape:
        return None

    def local(shard: Shard, *tensors: Any) -> Tensor:
        share = tensors[names.index("self")].numel() / math.prod(shape)
        return call_with(op, named, tensors).mul_(share)

    keeps_dims = backward or reduction == NONE
    return Rule(
        pattern([["..."]] * len(names), [["..."] * keeps_dims]),
        split="..." if keeps_dims else "",
        summed="" if keeps_dims else "...",
        local=local if reduction == MEAN else None,
    )


_X = fractions(3, 4)
for _name, _before, _after in (
    ("mse_loss", (), ()),
    ("soft_margin_loss", (), ()),
    ("smooth_l1_loss", (), (0.3,)),
    ("huber_loss", (), (0.3,)),
    ("binary_cross_entropy", (_X,), ()),
    ("binary_cross_entropy_with_logits", (None, fractions(4)), ()),
):
    _cases = {(3, 4) if r == NONE else (): (_X, _X, *_before, r, *_after) for r in (NONE, MEAN)}
    rule(getattr(aten, _name).default, samples=[sample(*args) for args in _cases.values()])(entrywise_loss)
    if _backward := getattr(aten, f"{_name}_backward", None):
        rule(_backward.default, samples=[sample(grad, *args) for grad, args in _cases.items()])(entrywise_loss)
