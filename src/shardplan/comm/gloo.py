"""The transport between CPU ranks.

gloo's all-gather and reduce-scatter take two to three times as long as sending the same bytes point to point, and its
all-gather refuses uneven parts. So everything but a large all-reduce is an `exchange`.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardplan.comm.group import Wait
from shardplan.comm.nccl import BackendGroup


class GlooGroup(BackendGroup):
    """A message's tag is made from what it is for. Ranks that have gone different ways never take each other's data."""

    has_fast_collectives = False
    _exchanges = 0

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        self._exchanges += 1
        tag = zlib.crc32(what.encode(), self._exchanges) >> 1
        peers = [(self.index + step) % self.size for step in range(1, self.size)]
        awaited: list[int] = []  # The watchdog reads this when a message fails or is late.

        def post() -> list[tuple[int, Wait]]:
            waits = []
            for start, tensors in ((self.receive, incoming), (self.send, outgoing)):
                for member in peers:
                    if tensors[member].nbytes:
                        awaited[:] = [self.ranks[member]]
                        waits.append((self.ranks[member], start(tensors[member], member, tag)))
            return waits

        def finish() -> None:
            for rank, wait in waits:
                awaited[:] = [rank]
                wait()

        waits = self.watchdog.during(what, awaited, post) if peers else []
        return lambda: self.watchdog.during(what, awaited, finish)

    def send(self, tensor: Tensor, member: int, tag: int) -> Wait:
        return partial(self.handle.send([tensor], member, tag).wait, self.watchdog.limit)

    def receive(self, tensor: Tensor, member: int, tag: int) -> Wait:
        return partial(self.handle.recv([tensor], member, tag).wait, self.watchdog.limit)

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        self.stack(torch.zeros(1), what)  # gloo's own collectives have no tags, and sum whatever they are given.
        return super().all_reduce(tensor, what)
