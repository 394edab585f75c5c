"""The gradient of cross-entropy by its logits, as one op: each row's scale times its chances, less that at its label.

As two ops it fills a tensor with zeros only to sum it, and with split classes, exchanges those sums.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from shardplan._torch.bindings import is_unwatched
from shardplan.kernels.library import define, runs_triton
from shardplan.kernels.rows.group import LEAST_ENTRIES, by_rows, suits
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.indexing import own_indices
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import faster
from shardplan.ops.registry import kernel_overrides, rule
from shardplan.ops.samples import fractions, integers, sample
from shardplan.ops.softmax import less_both, top_and_log_sum

_CHUNK = 1 << 17
"""Entries that stay in a CPU's cache from pass to pass."""


def _run(
    shard: Shard | None, grad: Tensor, logs: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> Tensor:
    """`logs` are the log-chances, and `grad` is that of each row's loss, or one for all."""
    wide, counted = torch.promote_types(logs.dtype, torch.float32), target != ignored
    target = target * counted
    scales = grad.to(wide) * (1 if weight is None else weight[target])
    scales = scales.where(counted, 0)
    if shard and "c" in shard.factors:
        target, elsewhere = own_indices(shard, "c", target, shard.whole("c"))
        target = target.masked_fill(elsewhere, -1)
    if runs_triton(logs) and is_unwatched(logs) and logs.numel():
        from shardplan.kernels.cross_entropy.gpu import gradient

        return gradient(logs, scales, target)
    return (_on_cpu if logs.is_cpu else _at_once)(logs, scales[:, None], target[:, None])


def _at_once(logs: Tensor, scales: Tensor, labels: Tensor) -> Tensor:
    """Inductor makes one pass of this, with the cast that follows."""
    is_label = torch.arange(logs.shape[1], device=logs.device) == labels
    return logs.to(scales.dtype).exp().add_(is_label, alpha=-1).mul_(scales).to(logs.dtype)


def _on_cpu(logs: Tensor, scales: Tensor, labels: Tensor) -> Tensor:
    if suits(logs, scales, of_loss=True):
        (result,) = by_rows(lambda logs, scale: [logs.apply("exp") * scale], logs, scales)
    else:
        result = _in_chunks(logs, scales)
    at, wide = labels.clamp(min=0), scales.dtype
    at_label = (logs.gather(1, at).to(wide).exp() - (labels >= 0).to(wide)) * scales
    return result.scatter_(1, at, at_label.to(result.dtype))


def _in_chunks(logs: Tensor, scales: Tensor) -> Tensor:
    wide, result, height = scales.dtype, logs.new_empty(logs.shape), max(1, _CHUNK // logs.shape[1])
    for part, own, out in zip(logs.split(height), scales.split(height), result.split(height), strict=True):
        if part.dtype == torch.float32:  # torch's `exp` is MKL's, which is slow on other processors.
            torch.mul(part, 1 / math.log(2), out=out).exp2_().mul_(own)
        else:
            torch.mul(part.to(wide, copy=True).exp_(), own, out=out)
    return result


def compile_loss() -> None:
    """The CPU's kernels for this gradient and for a split log-softmax, which serve any sizes."""
    logs, column = (torch.zeros(2, width, dtype=torch.float32, device="cpu") for width in (LEAST_ENTRIES, 1))
    faster(less_both)(logs, *faster(top_and_log_sum)(logs, 1))
    _on_cpu(logs, column, column.long())


LOGITS_GRADIENT = define(
    "cross_entropy_backward(Tensor grad, Tensor logs, Tensor target, Tensor? weight, int ignored) -> Tensor",
    partial(_run, None),
    lambda grad, logs, *_: logs.new_empty(logs.shape),
)
kernel_overrides[LOGITS_GRADIENT] = partial(_run, None)


@rule(
    LOGITS_GRADIENT,
    samples=[
        sample((4,), (4, 5), integers((4,), 5), None, -100),
        sample((), (6, 3), integers((6,), 3), fractions(3), 1),
    ],
)
def _rule(grad: TensorSpec, *, ignored: int) -> Rule:
    pattern = f"{'n' * grad.ndim}, n c, n, _ -> n c"
    return Rule(pattern, split="n c", contiguous="c", local=partial(_run, ignored=ignored))
