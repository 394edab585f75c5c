"""A transport that writes down each collective and sends nothing, so that one process can play any rank of any job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan.comm.group import Group, Wait
from shardplan.comm.network import Network


class Message(NamedTuple):
    collective: str
    ranks: tuple[int, ...]
    what: str
    sent: tuple[int, ...]
    """Bytes for each member."""
    received: tuple[int, ...]
    """Bytes from each member."""


class RecordingNetwork(Network):
    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.messages: list[Message] = []

    def connect(self, partition: Sequence[tuple[int, ...]], device: torch.device) -> Group:
        return _RecordingGroup(next(ranks for ranks in partition if self.rank in ranks), self.rank, self.messages)


class _RecordingGroup(Group):
    def __init__(self, ranks: Sequence[int], rank: int, messages: list[Message]) -> None:
        super().__init__(ranks, rank)
        self._messages = messages

    def _record(self, collective: str, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        sizes = []
        for tensors in (outgoing, incoming):
            if not all(x.is_contiguous() for member, x in enumerate(tensors) if member != self.index):
                raise ValueError(f"{what} is given a tensor that is not contiguous")
            sizes.append(tuple(0 if member == self.index else x.nbytes for member, x in enumerate(tensors)))
        self._messages.append(Message(collective, self.ranks, what, *sizes))
        return lambda: None

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        return self._record("all-to-all", outgoing, incoming, what)

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        return self._record("all-reduce", [tensor] * self.size, [tensor] * self.size, what)
