"""A step's messages: one all-reduce for all that is dense, and one all-gather for all (index, value) pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan.comm.group import Group
from shardplan.dgc.batches import Batch
from shardplan.ir.compression import INDEX_BYTES, goes_dense


class Pairs(NamedTuple):
    """A row for each rank. Added rank by rank, they give every rank the same bits."""

    positions: Tensor
    values: Tensor

    def add_to(self, target: Tensor, factor: float) -> None:
        """`target` is addressed as if it were flat."""
        for positions, values in zip(self.positions.long(), self.values * factor, strict=True):
            if target.is_contiguous():
                target.view(-1).index_add_(0, positions, values)
            else:
                target.put_(positions, target.take(positions) + values)


Total = Tensor | Pairs
"""The sum of what the ranks have sent."""
Receiver = Callable[[Total], None]


def as_dense(total: Total, batch: Batch) -> Tensor:
    if isinstance(total, Tensor):
        return total
    total.add_to(dense := total.values.new_zeros(batch.numel), 1)
    return dense


def summed(flat: Tensor, groups: Sequence[Group]) -> Tensor:
    """It may overwrite `flat`."""
    for group in groups:
        what = f"the sum of {len(flat)} entries of gradients"
        if group.size == 2 and not group.has_fast_collectives:
            group.exchange([flat] * 2, [other := torch.empty_like(flat)] * 2, what)()
            flat += other
        else:
            group.all_reduce(flat, what)()
    return flat


class Exchange:
    def __init__(self) -> None:
        self._dense: dict[object, list[tuple[Batch, Tensor, Receiver]]] = defaultdict(list)
        self._pairs: dict[object, list[tuple[Batch, Pairs, Receiver]]] = defaultdict(list)
        self.bytes = self.dense_bytes = 0
        """What this rank contributes, and what it would without compression."""

    def _count(self, batch: Batch, size: int) -> object:
        share = batch.first
        if share.groups or share.is_plain:
            self.bytes += size
            self.dense_bytes += batch.numel * share.weight.itemsize
        return share.groups, share.dtype, share.weight.device

    def send(self, batch: Batch, flat: Tensor, receive: Receiver) -> None:
        """`receive` is called by `run`, and may overwrite what it gets."""
        self._dense[self._count(batch, flat.nbytes)].append((batch, flat, receive))

    def send_pairs(self, batch: Batch, positions: Tensor, values: Tensor, receive: Receiver) -> None:
        """Every rank must pass as many."""
        if goes_dense(len(values), batch.numel, batch.first.ranks):
            self.send(batch, as_dense(Pairs(positions[None], values[None]), batch), receive)
        else:
            key = self._count(batch, len(values) * (INDEX_BYTES + values.itemsize))
            self._pairs[key].append((batch, Pairs(positions.int(), values), receive))

    def run(self) -> None:
        for message in self._pairs.values():
            batches, parts, receivers = zip(*message, strict=True)
            sizes = [len(part.values) for part in parts]
            words = torch.cat([*(part.values.view(torch.int32) for part in parts), *(part.positions for part in parts)])
            rows = words[None]
            for group in batches[0].first.groups:
                rows = group.stack(rows, f"{sum(sizes)} entries of compressed gradients").flatten(0, 1)
            edge = len(words) - sum(sizes)
            values = (
                rows[:, :edge]
                .clone(memory_format=torch.contiguous_format)
                .view(-1)
                .view(batches[0].first.dtype)
                .view(len(rows), -1)
            )
            for receive, *pairs in zip(receivers, rows[:, edge:].split(sizes, 1), values.split(sizes, 1), strict=True):
                receive(Pairs(*pairs))
        for dense in self._dense.values():
            batches, flats, receivers = zip(*dense, strict=True)
            alone = not batches[0].first.groups
            totals = (
                map(Tensor.clone, flats)
                if alone
                else summed(torch.cat(flats), batches[0].first.groups).split(list(map(len, flats)))
            )
            for receive, total in zip(receivers, totals, strict=True):
                receive(total)
