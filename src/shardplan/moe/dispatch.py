"""The way from tokens to their experts and back. A route is one of a token's k choices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardplan.host.devices import uploaded
from shardplan.kernels.number_count.op import number_count
from shardplan.moe.routing import by_slot, expert_slots
from shardplan.ops.kernel import Peers, Shard


class _Hop(NamedTuple):
    """An all-to-all on one axis."""

    peers: Peers
    sent: list[int]
    received: list[int]
    order: Tensor
    """Sorts what has arrived, for the next hop or for the experts."""


def _in_order(ids: Tensor, experts: Sequence[int], total: int, count: int) -> Tensor:
    """The positions of the `count` ids that name one of `experts`, in the order of those."""
    table = [len(experts)] * (total + 1)
    for place, expert in enumerate(experts):
        table[expert] = place
    return by_slot(uploaded(table, ids.device)[expert_slots(ids, total)], len(experts))[:count]


class TokenDispatch:
    """Where the experts are split and the tokens are not, a rank takes the routes to its own experts.

    On each axis that splits both, rows travel to the rank that holds their expert, one axis after another. All sizes
    follow from one table of the ranks' counts, which is all that the host reads from a GPU.
    """

    def __init__(self, ids: Tensor, experts: int, shard: Shard | None) -> None:
        self._tokens, self._k = ids.shape
        holders, axes = (shard.holders("e"), list(shard.peers)) if shard else ({}, [])

        def held(axis: int, chosen: Sequence[int]) -> list[int]:
            return [expert for expert in chosen if shard and holders[axis][expert] == shard.coordinate[axis]]

        mine = list(range(experts))
        for axis in holders.keys() - axes:
            mine = held(axis, mine)
        table = number_count(ids, experts)
        for axis in reversed(axes):
            assert shard is not None
            table = shard.peers[axis].stack(table)
        counts = table.cpu().numpy()  # By the ranks on each axis that rows have yet to cross, and then by expert.
        loads: Counter[tuple[int, ...]] = Counter()
        for expert, count in zip(mine, totals := counts.reshape(-1, experts).sum(0)[mine].tolist(), strict=True):
            loads[tuple(holders[axis][expert] for axis in axes)] += count
        self.busiest: tuple[int, int] = max(loads.values(), default=0), max(totals, default=0)
        """The most rows that one of the ranks that swap rows gets, and one of their experts. They all know both."""
        own = [shard.coordinate[axis] for axis in axes if shard]
        orders, sizes = [], []
        for hop, axis in enumerate(axes):
            assert shard is not None
            mine.sort(key=holders[axis].__getitem__)
            everyones = np.stack([each[tuple(own[hop + 1 :])] for each in counts])
            leaving = everyones[own[hop], mine]
            orders.append(_in_order(ids, mine, experts, int(leaving.sum())))
            sent = np.bincount(np.array(holders[axis])[mine], leaving, len(everyones)).astype(np.int64)
            mine, counts = held(axis, mine), counts.sum(0)
            arriving = everyones[:, mine]
            labels, repeats = (uploaded(x, ids.device) for x in (mine * len(everyones), arriving.flatten().tolist()))
            ids = labels.repeat_interleave(repeats, output_size=int(arriving.sum()))
            sizes.append((shard.peers[axis], sent.tolist(), arriving.sum(1).tolist()))
        self.counts: list[int] = counts[mine].tolist()
        """The rows for each of this rank's experts."""
        self._first, *later = *orders, _in_order(ids, mine, experts, sum(self.counts))
        self._hops = [_Hop(*each, order) for each, order in zip(sizes, later, strict=True)]
        self.travels = bool(axes)

    def dispatch(self, by_token: Tensor) -> Tensor:
        """From [tokens, d] to a row for each route to this rank's experts, grouped by expert."""
        return self._forth(by_token.index_select(0, self._first // self._k))

    def dispatch_each(self, by_route: Tensor) -> Tensor:
        """The same from [tokens, k], giving a column."""
        return self._forth(by_route.reshape(-1, 1).index_select(0, self._first))

    def combine(self, rows: Tensor) -> Tensor:
        """The transpose of `dispatch`. Each token sums its own rows, in order, so a GPU too is deterministic."""
        rows = self._back(rows)
        if not rows.numel():
            return rows.new_zeros(self._tokens, rows.shape[1])
        routes, order = self._first.sort()
        starts = torch.searchsorted(routes, torch.arange(self._tokens, device=rows.device) * self._k)
        return F.embedding_bag(order, rows, starts, mode="sum")

    def combine_each(self, column: Tensor) -> Tensor:
        """The transpose of `dispatch_each`."""
        by_route = column.new_zeros(self._tokens * self._k, 1).index_copy_(0, self._first, self._back(column))
        return by_route.view(self._tokens, self._k)

    def _forth(self, rows: Tensor) -> Tensor:
        for peers, sent, received, order in self._hops:
            rows = peers.swap_rows(rows, sent, received).index_select(0, order)
        return rows

    def _back(self, rows: Tensor) -> Tensor:
        for peers, sent, received, order in reversed(self._hops):
            rows = peers.swap_rows(torch.empty_like(rows).index_copy_(0, order, rows), received, sent)
        return rows
