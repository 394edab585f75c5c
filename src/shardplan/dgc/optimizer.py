"""What the compressing optimizers share: their settings, and a step that all ranks take or all skip."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplan._torch.scaler import HandlesScaling, report_overflow
from shardplan.checks import check_amount, check_count
from shardplan.comm.agreement import digest, failing_together, require_same
from shardplan.comm.default_job import default_job
from shardplan.dgc import batches
from shardplan.dgc.batches import Batch, batches_of
from shardplan.dgc.dense_reads import DenseReads
from shardplan.dgc.exchange import Exchange, Receiver
from shardplan.dgc.order import require_same_order
from shardplan.dgc.shares import Share
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError, ranks_text
from shardplan.ir.compression import check_sparsity, entries_sent
from shardplan.kernels.compress.op import compress
from shardplan.kernels.compress.reference import Operands, Update
from shardplan.kernels.compress.rows import compress_rows

_SAME = "Every rank must give the optimizer the same parameters and settings, and a scheduler the same numbers."
_ABSENT, _DENSE = -2, -1
_HOLDER = "shardplan_holder"
"""An attribute of a plain residual, which pickling keeps: the rank that held it back, and the number of ranks."""


class CompressingOptimizer(HandlesScaling, torch.optim.Optimizer):
    """It exchanges the gradients itself, so that no rank skips a step alone. Every rank must call each `step`."""

    own_state = ("momentum_buffer", "residual")
    """Keys of the state that differs between ranks, and of which a checkpoint keeps at least the mean."""
    bytes_sent = 0
    """What this rank put into the last step's exchange of gradients, and into the script's reads of compressed ones."""
    total_bytes_sent = 0
    compression_ratio = 1.0
    """How many times more that would have been without compression."""
    skipped_steps = 0
    """Steps in which some rank had a gradient that was not finite."""
    _has_foreign_state = False

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._job, self._joined = default_job(), False
        with failing_together(self._job, type(self).__name__):
            super().__init__(params, {**defaults, "steps_taken": 0})
        self._join(self.param_groups)
        self._dense_reads = DenseReads(self._job, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_job": default_job(), "_joined": True, **state})
        if "_dense_reads" not in vars(self):
            self._dense_reads = DenseReads(self._job, self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._joined:
            self._add_checked(param_group)
            return
        count = len(self.param_groups)
        try:
            with failing_together(self._job, "add_param_group"):
                self._add_checked(param_group)
            self._join([param_group])
        except ShardplanError:
            del self.param_groups[count:]
            raise

    def _add_checked(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)
        self._check(group)

    def _check(self, group: dict[str, Any]) -> None:
        group["sparsity"] = check_sparsity(group["sparsity"])
        for name, least in (("rampup_begin_step", 0), ("rampup_step", 1), ("min_numel", 0)):
            if isinstance(group[name], Tensor) and group[name].numel() == 1:
                group[name] = group[name].item()
            check_count(name, group[name], least)
        if group["clip_norm"] is not None:
            check_amount("clip_norm", group["clip_norm"])
        for p in group["params"]:
            if not p.is_floating_point() or p.numel() >= 1 << 31:
                raise ShardplanError(
                    f"A parameter of {tuple(p.shape)} {p.dtype} can't be compressed: it must be real, and have under "
                    "2^31 entries. Give it to another optimizer."
                )

    def _settings(self) -> dict[str, object]:
        plain = [{k: v.tolist() if isinstance(v, Tensor) else v for k, v in g.items()} for g in self.param_groups]
        return {
            f"{k} of group {i}": v
            for i, g in enumerate(plain)
            for k, v in g.items()
            if k in self.defaults and not callable(v)
        }

    def _join(self, groups: Sequence[dict[str, Any]]) -> None:
        """As DDP does, this gives every rank the first one's weights."""
        parameters = [p for group in groups for p in group["params"]]
        shapes = {f"parameter {i}": (tuple(p.shape), p.dtype, p.device.type) for i, p in enumerate(parameters)}
        require_same(self._job, {"the optimizer": type(self).__name__, **self._settings(), **shapes}, _SAME)
        require_same_order(self._job, parameters)
        for p in parameters:
            if self._job.size > 1 and not isinstance(p, GlobalTensor) and not p.is_meta:
                self._job.everyone(p.device).broadcast(values := p.data.contiguous(), "a broadcast of the weights")
                p.data.copy_(values)
        self._joined = True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        shares = [Share(self._job, p, group, self.state[p]) for group in self.param_groups for p in group["params"]]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for share in shares:
                share.grad = share.grad if share.grad is None else share.grad / scale.to(share.grad.device)
        exchange, agreed = Exchange(), self._agree(shares)
        if hasattr(self, "found_inf"):
            report_overflow(agreed is None)
        if agreed is None:
            self.skipped_steps += 1
        else:
            self._update(batches_of(agreed), exchange)
            for group in self.param_groups:
                group["steps_taken"] += 1
        self.bytes_sent = exchange.bytes + self._dense_reads.take_bytes()
        self.total_bytes_sent += self.bytes_sent
        self.compression_ratio = exchange.dense_bytes / self.bytes_sent if exchange.bytes else 1.0
        return loss

    def _agree(self, shares: list[Share]) -> list[Share] | None:
        """The shares that have a gradient on some rank, or None if one of those is not finite."""
        finite = _are_finite([s.grad for s in shares if s.grad is not None], getattr(self, "found_inf", 0))
        kinds = [
            _ABSENT if s.grad is None else _DENSE if s.sparse_entries is None else s.sparse_entries for s in shares
        ]
        own = finite, digest(repr(kinds)), self._has_foreign_state
        rows = require_same(self._job, {"the call": "an optimizer's step", **self._settings()}, _SAME, own)
        if foreign := [rank for rank, row in enumerate(rows) if row[2]]:
            raise ShardplanError(
                f"The optimizer on {ranks_text(foreign)} has loaded the state_dict of another rank, or of another "
                "number of ranks. Each rank holds back gradients of its own, which would be lost or applied twice. Use "
                "shardplan.save and shardplan.load, which keep every rank's; or save and load a file for each rank."
            )
        if not all(row[0] for row in rows):
            return None
        if len({row[1] for row in rows}) > 1:
            kinds = [
                max(each)
                for each in zip(*self._job.everyone().numbers(kinds, "which gradients there are"), strict=True)
            ]
        for share, kind in zip(shares, kinds, strict=True):
            if kind != _ABSENT and share.grad is None:
                share.grad = share.weight.new_zeros(share.weight.numel(), dtype=share.dtype)
            share.sparse_entries = kind if kind >= 0 else None
        return [share for share in shares if share.grad is not None]

    def _update(self, alike: list[Batch], exchange: Exchange) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        for state in self.state.values():
            if "residual" in state and not isinstance(state["residual"], GlobalTensor):
                vars(state["residual"]).setdefault(_HOLDER, (self._job.rank, self._job.size))
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})
        self._take_over(state_dict, (*self.own_state, "master"))

    def _take_over(self, state_dict: Mapping[str, Any], keys: Sequence[str]) -> None:
        """torch would round the state of a half-precision parameter to the parameter's dtype."""
        here = self._job.rank, self._job.size
        holders = (getattr(each.get("residual"), _HOLDER, here) for each in state_dict["state"].values())
        self._has_foreign_state = any(holder != here for holder in holders)
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        for number, p in zip(numbers, (p for group in self.param_groups for p in group["params"]), strict=True):
            for key, x in state_dict["state"].get(number, {}).items():
                if key in keys and x is not None:
                    self.state[p][key] = x.to(p.device, torch.promote_types(p.dtype, torch.float32))


def _are_finite(grads: Sequence[Tensor], found_inf: Tensor | int) -> bool:
    """A sum takes one pass, but may overflow by itself. This is the one time that a step waits for a GPU.

    A scaler may have seen an overflow that the script has clamped away since.
    """
    if grads and batches.is_batched(grads[0].device):
        total = torch.nn.utils.get_total_norm(grads)
        if math.isfinite(total.where(found_inf == 0, math.nan) if isinstance(found_inf, Tensor) else total):
            return isinstance(found_inf, Tensor) or not found_inf
    return not found_inf and all(math.isfinite(grad.sum()) or bool(grad.isfinite().all()) for grad in grads)


def send_compressed(batch: Batch, operands: Operands, update: Update, exchange: Exchange, receive: Receiver) -> None:
    """The operands have a row for each share."""
    settings, steps = batch.first.settings, batch.first.settings["sparsity"]
    stage = (settings["steps_taken"] - settings["rampup_begin_step"]) * len(steps) // settings["rampup_step"]
    limit = None if settings["clip_norm"] is None else settings["clip_norm"] * math.sqrt(batch.first.ranks)
    k = entries_sent(operands.grad.shape[1], steps[min(stage, len(steps) - 1)])
    update = update._replace(scale=batch.clipping(operands.grad, limit))
    if batch.is_batched:
        exchange.send_pairs(batch, *compress_rows(operands, update, k), receive)
    else:
        only = Operands(*(x if x is None else x[0] for x in operands))  # type: ignore[arg-type]
        exchange.send_pairs(batch, *compress(only, update, k), receive)


def send_whole(batch: Batch, exchange: Exchange, receive: Receiver) -> None:
    """Without loss. A sparse gradient travels as pairs, filled up with zeros to the longest rank's number."""
    share, grad = batch.first, batch.grad().view(-1)
    if share.sparse_entries is None or not share.groups or not share.is_plain:
        exchange.send(batch, grad, receive)
        return
    positions = grad.nonzero()[:, 0]
    padding = (0, max(share.sparse_entries, 1) - len(positions))
    exchange.send_pairs(batch, F.pad(positions, padding), F.pad(grad[positions], padding), receive)
