"""Sending rows to the ranks of their experts and back, by hand. `parallelize` needs neither."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan.comm.agreement import digest
from shardplan.comm.default_job import default_job
from shardplan.comm.group import Group
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError, ranks_text
from shardplan.moe.routing import check_counts


def global_scatter(x: Tensor, local_count: Tensor, global_count: Tensor, group: Any = None) -> Tensor:
    """Send `local_count[r·L + e]` rows of `x`, in that order, to expert e of rank r, which has L expert slots.

    `global_count[r·L + e]` rows arrive from rank r for this rank's expert e. They are ordered by expert, then by rank.
    Every rank of `group` (by default, all) must call this, and later run a backward through it, even with no rows.
    """
    return _exchange(True, x, local_count, global_count, group)


def global_gather(x: Tensor, local_count: Tensor, global_count: Tensor, group: Any = None) -> Tensor:
    """The inverse of `global_scatter` with the same counts. Each is the other's backward."""
    return _exchange(False, x, local_count, global_count, group)


def _exchange(scatter: bool, x: Tensor, local_count: Tensor, global_count: Tensor, process_group: Any) -> Tensor:
    name, members = "global_scatter" if scatter else "global_gather", default_job().group_like(process_group, "cpu")
    problem = _problem(x, local_count, global_count, members.size)
    own = (
        [0] * 4 if problem else [digest(repr((name, x.shape[1:], x.dtype))), len(local_count), len(x), x.requires_grad]
    )
    failed, kinds, lengths, rows, trained = zip(
        *members.numbers([bool(problem), *own], "rows for experts"), strict=True
    )
    if any(failed):
        culprits = ranks_text([members.ranks[i] for i, each in enumerate(failed) if each])
        raise ShardplanError(f"{name} got bad arguments on {culprits}. {problem or 'The error there names the cause.'}")
    if len(set(kinds)) > 1 or len(set(lengths)) > 1:
        raise ShardplanError(
            f"Every rank must call {name} with rows of one shape and dtype, and counts of one length. This one has "
            f"rows of {tuple(x.shape[1:])} {x.dtype}, and the lengths are {list(lengths)}."
        )
    counts = torch.tensor(members.numbers([*local_count.tolist(), *global_count.tolist()], name), device="cpu")
    sent, received = counts.view(members.size, 2, members.size, -1).unbind(1)
    _check_agreement(name, sent, received, rows, scatter)
    # A rank without rows may well hold a tensor that needs no gradient, but the others will wait for its backward.
    anchor = torch.empty(0, requires_grad=any(trained))
    group = default_job().group_like(process_group, x.device)
    return _Exchange.apply(x, anchor, scatter, sent[members.index], received[members.index], group)


def _problem(x: Tensor, local_count: Tensor, global_count: Tensor, ranks: int) -> str:
    if not isinstance(x, Tensor) or isinstance(x, GlobalTensor) or not x.ndim or x.layout != torch.strided:
        return "x must be a plain dense tensor of this rank's own rows."
    try:
        check_counts("local_count", local_count)
        check_counts("global_count", global_count)
    except ShardplanError as error:
        return str(error)
    if len(local_count) != len(global_count) or len(local_count) % ranks:
        return (
            f"local_count and global_count have {len(local_count)} and {len(global_count)} entries. Give both the same "
            f"number of expert slots for each of the {ranks} rank(s), with 0 for an empty slot."
        )
    return "Counts can't be negative." if (local_count < 0).any() or (global_count < 0).any() else ""


def _check_agreement(name: str, sent: Tensor, received: Tensor, rows: tuple[int, ...], scatter: bool) -> None:
    """The counts are by the rank that holds them, then by the other rank, then by expert."""
    for rank, (count, total) in enumerate(zip(rows, (sent if scatter else received).sum((1, 2)).tolist(), strict=True)):
        if count != total:
            raise ShardplanError(
                f"{name} got {count} rows on rank {rank}, but its {'local' if scatter else 'global'}_count sums to "
                f"{total}. Count the rows that are passed, and leave out dropped ones."
            )
    for source, target, expert in (sent != received.transpose(0, 1)).nonzero()[:1].tolist():
        raise ShardplanError(
            f"Ranks disagree in {name}: local_count on rank {source} has {sent[source, target, expert]} rows for "
            f"expert {expert} of rank {target}, whose global_count expects {received[target, source, expert]}. Make "
            "global_count by an all-to-all of local_count."
        )


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, scatter: bool, sent: Tensor, received: Tensor, group: Group
    ) -> Tensor:
        ctx.back = not scatter, sent, received, group
        experts = torch.arange(received.shape[1]).repeat(group.size)
        order = experts.repeat_interleave(received.flatten()).argsort(stable=True).to(x.device)
        there, back = sent.sum(1).tolist(), received.sum(1).tolist()
        if scatter:
            return group.swap_rows(x, there, back).index_select(0, order)
        return group.swap_rows(x.new_empty(x.shape).index_copy_(0, order, x), back, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Exchange.apply(grad, None, *ctx.back), *[None] * 5
