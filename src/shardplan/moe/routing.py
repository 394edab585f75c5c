"""Routing ops, composed of torch's and `number_count`.

Ids are int32 or int64. −1 means dropped, and so does any id that names no expert. The earliest entry always wins, and
no op changes its inputs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardplan.errors import ShardplanError
from shardplan.kernels.number_count.op import check_ids, number_count


def check_counts(name: str, counts: Tensor) -> None:
    check_ids(name, counts)
    if counts.ndim != 1 or not len(counts):
        raise ShardplanError(
            f"{name} must be a vector with an entry for each expert, not of shape {tuple(counts.shape)}."
        )


def expert_slots(ids: Tensor, experts: int) -> Tensor:
    """The flat ids, with `experts` for each that is dropped."""
    flat = ids.reshape(-1).long()
    return torch.where((flat >= 0) & (flat < experts), flat, experts)


def by_slot(slot: Tensor, experts: int) -> Tensor:
    """Positions in the order of their slots, ascending inside each. A sort's time goes by the width of its keys."""
    narrowest = torch.uint8 if experts < 1 << 8 else torch.int16 if experts < 1 << 15 else torch.int32
    return slot.to(narrowest).argsort(stable=True)


def assign_pos(ids: Tensor, cum_count: Tensor) -> Tensor:
    """The flat positions in `ids`, grouped by expert and ascending inside a group, without the dropped ones.

    `cum_count` is `number_count(ids, experts).cumsum(0)`. The result has its dtype.
    """
    check_ids("ids", ids)
    check_counts("cum_count", cum_count)
    experts = len(cum_count)
    if (actual := number_count(ids, experts).cumsum(0).tolist()) != (given := cum_count.tolist()):
        at = next(expert for expert in range(experts) if actual[expert] != given[expert])
        raise ShardplanError(
            f"cum_count[{at}] is {given[at]}, but {actual[at]} ids are for experts 0 to {at}. "
            f"Pass number_count(ids, {experts}).cumsum(0)."
        )
    return by_slot(expert_slots(ids, experts), experts)[: actual[-1]].to(cum_count.dtype)


def limit_by_capacity(expert_count: Tensor, capacity: Tensor, n_worker: int) -> Tensor:
    """The counts, worker by worker, cut so that the workers share each expert's `capacity` in their order."""
    check_counts("expert_count", expert_count)
    check_counts("capacity", capacity)
    if not isinstance(n_worker, int) or len(expert_count) != n_worker * len(capacity):
        raise ShardplanError(
            f"expert_count has {len(expert_count)} entries, but needs one for each of n_worker={n_worker!r} workers "
            f"and each of the {len(capacity)} experts in capacity."
        )
    counts = expert_count.reshape(n_worker, -1).clamp(min=0)
    return torch.minimum(counts, (capacity - (counts.cumsum(0) - counts)).clamp(min=0)).flatten().to(counts.dtype)


def prune_gate_by_capacity(ids: Tensor, expert_count: Tensor) -> Tensor:
    """`ids`, with −1 for each entry after the first `expert_count[e]` of expert e."""
    check_ids("ids", ids)
    check_counts("expert_count", expert_count)
    experts = len(expert_count)
    slot = expert_slots(ids, experts)
    order, counts = by_slot(slot, experts), number_count(slot, experts + 1)
    place = torch.zeros_like(order).scatter(0, order, torch.arange(order.shape[0], device=ids.device))
    ends = counts.cumsum(0) - counts + torch.cat([expert_count.minimum(counts[:-1]), counts.new_zeros(1)])
    return torch.where((place < ends[slot]).view(ids.shape), ids, -1)


def random_routing(ids: Tensor, values: Tensor, prob: Tensor) -> Tensor:
    """For `ids` and their weights `values`, both [N, 2]: the second id becomes −1 where 2 × its weight < `prob`."""
    check_ids("ids", ids)
    shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (ids, values, prob)]
    if ids.ndim != 2 or shapes != [(ids.shape[0], 2), (ids.shape[0], 2), (ids.shape[0],)]:
        raise ShardplanError(f"ids, values and prob must have the shapes (N, 2), (N, 2) and (N,), not {shapes}.")
    return torch.stack([ids[:, 0], torch.where(2 * values[:, 1] < prob, -1, ids[:, 1])], 1)
