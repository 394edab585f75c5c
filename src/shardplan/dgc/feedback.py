"""Compression in front of any optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.agreement import failing_together
from shardplan.comm.default_job import default_job
from shardplan.dgc.batches import Batch
from shardplan.dgc.exchange import Exchange, Total, as_dense
from shardplan.dgc.optimizer import CompressingOptimizer, send_compressed, send_whole
from shardplan.dgc.shares import Share
from shardplan.errors import ShardplanError
from shardplan.ir.compression import MIN_NUMEL, SPARSITY
from shardplan.kernels.compress.reference import Operands, Update, decayed


class ErrorFeedback(CompressingOptimizer):
    """Wraps `optimizer`, which then gets the mean of the entries that the ranks have sent. The rest wait their turn.

    There is no momentum correction, which needs a linear update, so this suits Adam. Use the wrapper in place of
    `optimizer`; the two share their groups. The keywords are those of `DGCMomentum`.
    """

    own_state = ("residual",)  # type: ignore[assignment]
    _groups: list[dict[str, Any]]

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        rampup_begin_step: int = 0,
        rampup_step: int = 1,
        sparsity: float | Sequence[float] = (SPARSITY,),
        clip_norm: float | None = None,
        min_numel: int = MIN_NUMEL,
    ) -> None:
        with failing_together(default_job(), "ErrorFeedback"):
            if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, CompressingOptimizer):
                raise ShardplanError(
                    f"ErrorFeedback wraps an ordinary optimizer, such as Adam, not a {type(optimizer).__name__}."
                )
        self.optimizer = optimizer
        schedule = {"rampup_begin_step": rampup_begin_step, "rampup_step": rampup_step, "sparsity": sparsity}
        defaults = {**optimizer.defaults, **schedule, "clip_norm": clip_norm, "min_numel": min_numel}
        super().__init__(list(map(dict, optimizer.param_groups)), defaults)
        for theirs, checked in zip(optimizer.param_groups, self._groups, strict=True):
            theirs.update(checked)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of the wrapped optimizer, which replaces them when it loads a state, maybe one without our settings."""
        if self._joined and self._groups is not self.optimizer.param_groups:
            for new, old in zip(self.optimizer.param_groups, self._groups, strict=False):
                new.update({name: setting for name, setting in old.items() if name not in new})
            self._groups = self.optimizer.param_groups
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        if self._joined:
            self.optimizer.param_groups = groups

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        # Groups that were added to the wrapped optimizer itself.
        if added := [group for group in self.param_groups if "steps_taken" not in group]:
            with failing_together(self._job, "add_param_group"):
                for group in added:
                    group.update({**self.defaults, **group})
                    self._check(group)
            self._join(added)
        return super().step(closure)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizer": self.optimizer, "_groups": self.param_groups}

    def _update(self, alike: list[Batch], exchange: Exchange) -> None:
        shares = [share for batch in alike for share in batch.shares]
        with contextlib.ExitStack() as undo:
            for share in shares:
                undo.callback(setattr, share.parameter, "grad", share.parameter.grad)
            for batch in alike:
                _send(batch, exchange)
            exchange.run()
            self.optimizer.step()
        for share in shares:  # A fused optimizer does not tell autograd.
            share.changed()

    def state_dict(self) -> dict[str, Any]:
        """That of the wrapped optimizer, with the residuals."""
        theirs, ours = self.optimizer.state_dict(), super().state_dict()["state"]
        state = {key: {**theirs["state"].get(key, {}), **ours.get(key, {})} for key in {**theirs["state"], **ours}}
        return {**theirs, "state": {key: each for key, each in state.items() if each}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        theirs = {key: {k: x for k, x in each.items() if k != "residual"} for key, each in state_dict["state"].items()}
        groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
        self.optimizer.load_state_dict({"state": theirs, "param_groups": groups})
        self.state.clear()
        self._take_over(state_dict, self.own_state)


def _send(batch: Batch, exchange: Exchange) -> None:
    receive = partial(_give_gradients, batch, batch.first.is_compressed)
    if batch.first.is_compressed:
        with batch.stored("residual") as residual:
            send_compressed(batch, Operands(batch.grad(), None, None, residual), Update(), exchange, receive)
    elif "residual" in batch.first.state:  # It was compressed before. What was held back is due now.
        with batch.stored("residual") as residual:
            exchange.send(batch, residual.add_(batch.grad()).view(-1), receive)
        batch.forget("residual")
    else:
        send_whole(batch, exchange, receive)


def _give_gradients(batch: Batch, is_clipped: bool, total: Total) -> None:
    first = batch.first
    means = as_dense(total, batch).div_(first.ranks).view(batch.shape)
    scale = (1.0 if is_clipped else batch.clipping(means, first.settings["clip_norm"])) / first.unit
    for share, grad in zip(batch.shares, decayed(means, None, Update(scale=scale)), strict=True):
        _give_gradient(share, grad)


def _give_gradient(share: Share, grad: Tensor) -> None:
    if (grad.dtype, grad.stride()) != (share.weight.dtype, share.weight.stride()):  # Fused optimizers count on this.
        grad = torch.empty_like(share.weight).copy_(grad)
    share.parameter.grad = None
    share.parameter.grad = (
        grad.to_sparse(1) if share.sparse_entries is not None and share.is_plain else share.like_parameter(grad)
    )
