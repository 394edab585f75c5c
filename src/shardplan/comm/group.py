"""Messages between the ranks of one group: the interface of every transport."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from shardplan.host.memory import new_buffer

Wait = Callable[[], object]
Arrival = Callable[[], AbstractContextManager[Sequence[Tensor]]]
"""Waits, and gives each member's message for the time of a block."""


class Group(ABC):
    """Some ranks, and the collectives that the conversions need. All tensors given to it must be contiguous.

    Each call says `what` it is for, in words that are the same on all members. Errors quote them.
    """

    has_fast_collectives = False
    """Whether the backend's own collectives beat an `exchange` of the same bytes."""
    device_type = "cpu"

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.size, self.index = tuple(ranks), len(ranks), ranks.index(rank)

    @abstractmethod
    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        """Start sending `outgoing[i]` to member i, and filling `incoming[i]` from it. Own entries are ignored."""

    def new_message(self, member: int, like: Tensor, count: int) -> Tensor:
        """Flat memory for what the next collective sends to that member, and to no other."""
        return new_buffer(like, [count])

    def borrow(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Arrival:
        """An `exchange` that may leave a message where it lies, flat, and its place in `incoming` untouched."""
        wait = self.exchange(outgoing, incoming, what)

        def arrival() -> AbstractContextManager[Sequence[Tensor]]:
            wait()
            return nullcontext(incoming)

        return arrival

    @abstractmethod
    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        """Start summing `tensor` in place."""

    def all_gather(self, whole: Tensor, part: Tensor, what: str) -> Wait:
        """Start filling `whole[i]` with member i's `part`."""
        rows = whole.unbind()
        rows[self.index].copy_(part)
        return self.exchange([part] * self.size, rows, what)

    def all_to_all(self, result: Tensor, rows: Tensor, received: Sequence[int], sent: Sequence[int], what: str) -> Wait:
        """Start sending `sent[i]` rows to member i, in order, and filling `result` with `received[i]` from it."""
        outgoing, incoming = rows.split(list(sent)), result.split(list(received))
        wait = self.exchange(outgoing, incoming, what)
        incoming[self.index].copy_(outgoing[self.index])
        return wait

    def reduce_scatter(self, part: Tensor, whole: Tensor, what: str) -> Wait:
        """Start summing the members' `whole[i]` into member i's `part`. Only with `has_fast_collectives`."""
        raise NotImplementedError

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Give every member the first one's values, in place."""
        if not tensor.numel():
            return
        data = as_bytes(tensor)
        # A binomial tree: in each round, every member that has the values passes them to one that has not.
        for step in (1 << power for power in range((self.size - 1).bit_length())):
            outgoing = [data if self.index < step and i == self.index + step else data[:0] for i in range(self.size)]
            incoming = [data if i < step and self.index == i + step else data[:0] for i in range(self.size)]
            self.exchange(outgoing, incoming, f"{what} ({len(data)} bytes)")()

    def stack(self, tensor: Tensor, what: str | None = None) -> Tensor:
        """Every member's `tensor`, along a new first dim."""
        stacked = tensor.new_empty((self.size, *tensor.shape))
        if self.size == 1 or not tensor.numel():
            return stacked.copy_(tensor)
        own = stacked[self.index].copy_(tensor)
        self.all_gather(stacked, own, what or f"an exchange of {tensor.nbytes} bytes")()
        return stacked

    def swap_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[i]` rows to member i, in order, and get `received[i]` from it."""
        result = new_buffer(rows, (sum(received), *rows.shape[1:]))
        if self.size == 1:
            return result.copy_(rows)
        what = f"an all-to-all of rows of {tuple(rows.shape[1:])}"
        self.all_to_all(result, rows.contiguous(), received, sent, what)()
        return result

    def one_way(self, data: Tensor, sends: bool, what: str) -> Wait:
        """In a group of two: start sending these bytes to the other member, or filling them from it."""
        counts, none = [len(data) * (member != self.index) for member in range(2)], [0, 0]
        if sends:
            return self.all_to_all(data[:0], data, none, counts, what)
        return self.all_to_all(data, data[:0], counts, none, what)

    def numbers(self, numbers: Sequence[int], what: str) -> list[list[int]]:
        """Every member's 64-bit integers."""
        return self.stack(torch.tensor(numbers, dtype=torch.int64, device=self.device_type), what).tolist()


class Reordered(Group):
    """The same members in another order. torch's process groups have theirs sorted."""

    def __init__(self, inner: Group, ranks: Sequence[int]) -> None:
        super().__init__(ranks, inner.ranks[inner.index])
        self._inner, self._order, self.device_type = inner, list(map(ranks.index, inner.ranks)), inner.device_type

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        return self._inner.exchange([outgoing[i] for i in self._order], [incoming[i] for i in self._order], what)

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        return self._inner.all_reduce(tensor, what)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
