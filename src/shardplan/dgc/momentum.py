"""Momentum SGD with Deep Gradient Compression. docs/compression.md has the formulas."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from shardplan.checks import check_amount, check_count, check_names
from shardplan.dgc.batches import Batch, stacked
from shardplan.dgc.exchange import Exchange, Pairs, Total, as_dense, summed
from shardplan.dgc.optimizer import CompressingOptimizer, send_compressed, send_whole
from shardplan.errors import ShardplanError
from shardplan.ir.compression import MIN_NUMEL, SPARSITY
from shardplan.kernels.compress.reference import Operands, Update, decayed


@torch.no_grad()
def dgc_momentum(
    param: Tensor,
    grad: Tensor,
    velocity: Tensor,
    *,
    lr: float | Tensor,
    momentum: float | Tensor,
    step: int | Tensor,
    rampup_begin_step: int | Tensor,
    ranks: int | Tensor,
    nesterov: bool = False,
) -> None:
    """Update `param` and `velocity` in place, from `grad`, the sum of the gradients of `ranks` ranks.

    Before `rampup_begin_step` this is momentum SGD on their mean. From then on it is plain SGD, as compression has
    applied the momentum already. Each number may be a tensor of one entry.
    """
    lr, momentum = _number("lr", lr), _number("momentum", momentum)
    is_early = _number("step", step) < _number("rampup_begin_step", rampup_begin_step)
    count = _number("ranks", ranks)
    check_count("ranks", int(count) if count.is_integer() else count, 1)
    for name, x in (("param", param), ("grad", grad), ("velocity", velocity)):
        if not isinstance(x, Tensor) or x.layout != torch.strided or not x.is_floating_point():
            raise ShardplanError(f"{name} must be a dense tensor of floats. Make a sparse one dense with to_dense().")
        if (x.shape, x.device) != (param.shape, param.device):
            raise ShardplanError(
                f"{name} is {tuple(x.shape)} on {x.device}, but param is {tuple(param.shape)} on {param.device}. "
                "Match them."
            )
    if is_early:
        velocity.mul_(momentum).add_(grad, alpha=1 / count)
        param.add_(velocity, alpha=-lr * (momentum if nesterov else 1))
    if not is_early or nesterov:
        param.add_(grad, alpha=-lr / count)


def _number(name: str, given: Any) -> float:
    number = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
    if not isinstance(number, Real):
        raise ShardplanError(f"{name} must be a real number, or a tensor that holds one, not {given!r}.")
    return float(number)


class DGCMomentum(CompressingOptimizer):
    """Momentum SGD that exchanges only the largest entries of each gradient, and keeps the rest for later.

    On a plain model, each rank computes the gradient of its own rows, and `step` averages them. It also serves DDP,
    after `attach`, and a model from `parallelize(..., compression=...)`.

    Compression starts at step `rampup_begin_step`, and goes through the list `sparsity` in `rampup_step` steps.
    Tensors under `min_numel` entries, and sparse gradients, take ordinary momentum. `clip_norm` bounds the norm of each
    tensor's gradient. `decay` is "l2" or "l1". If any rank has a gradient that is not finite, all skip the step.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.9,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        decay: str = "l2",
        rampup_begin_step: int = 0,
        rampup_step: int = 1,
        sparsity: float | Sequence[float] = (SPARSITY,),
        clip_norm: float | None = None,
        min_numel: int = MIN_NUMEL,
    ) -> None:
        sgd = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay, "decay": decay}
        schedule = {"rampup_begin_step": rampup_begin_step, "rampup_step": rampup_step, "sparsity": sparsity}
        super().__init__(params, {**sgd, **schedule, "clip_norm": clip_norm, "min_numel": min_numel})

    def _check(self, group: dict[str, Any]) -> None:
        super()._check(group)
        check_names([str(group["decay"])], ("l2", "l1"), "decay")
        for name in ("lr", "momentum", "weight_decay"):
            check_amount(name, group[name])

    def _update(self, alike: list[Batch], exchange: Exchange) -> None:
        for batch in alike:
            settings, unit = batch.first.settings, batch.first.unit
            decay, lr = float(settings["weight_decay"]) * unit, float(settings["lr"]) / unit
            update = Update(
                float(settings["momentum"]), bool(settings["nesterov"]), 1.0, decay, settings["decay"] == "l1"
            )
            batch.follow_weights()
            if not batch.first.is_compressed:
                send_whole(batch, exchange, partial(_momentum_step, batch, lr, update))
                continue
            weights = stacked([share.master().reshape(-1) for share in batch.shares]).contiguous() if decay else None
            with batch.stored("momentum_buffer") as velocity, batch.stored("residual") as residual:
                operands = Operands(batch.grad(), weights, velocity, residual)
                send_compressed(batch, operands, update, exchange, partial(_plain_step, batch, lr))
        exchange.run()


def _plain_step(batch: Batch, lr: float, total: Total) -> None:
    with batch.masters() as weights:
        if isinstance(total, Pairs):
            total.add_to(weights, -lr / batch.first.ranks)
        else:
            weights.add_(total.view(batch.shape), alpha=-lr / batch.first.ranks)
    batch.changed(weights, total.positions.flatten() if isinstance(total, Pairs) else None)


def _momentum_step(batch: Batch, lr: float, update: Update, total: Total) -> None:
    share = batch.first
    mean = as_dense(total, batch).div_(share.ranks).view(batch.shape)
    update = update._replace(scale=batch.clipping(mean, share.settings["clip_norm"]))
    numbers: Any = {"lr": lr, "momentum": update.momentum, "nesterov": update.nesterov}
    with batch.masters() as weights, batch.stored("momentum_buffer") as velocity:
        grad = decayed(mean, weights, update)
        if "residual" in share.state:  # It was compressed before, as under another plan. What was held back is due now.
            summed(velocity.view(-1), share.groups).div_(share.ranks)
            with batch.stored("residual") as residual:
                weights.add_(summed(residual.view(-1), share.groups).view(batch.shape), alpha=-lr / share.ranks)
            batch.forget("residual")
        dgc_momentum(weights, grad, velocity.view(batch.shape), step=0, rampup_begin_step=1, ranks=1, **numbers)
    batch.changed(weights)
