"""Messages between the ranks of one group."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardplan.comm import wires
from shardplan.comm.buffers import new_buffer
from shardplan.comm.watchdog import Watchdog

Wait = Callable[[], object]


class Group:
    """Some ranks, and the collectives that the conversions need. All tensors given to it must be contiguous.

    gloo's all-gather and reduce-scatter take two to three times as long as sending the same bytes point to point, and
    its all-gather refuses uneven parts, so on gloo everything but a large all-reduce is an `exchange`.

    Each call says `what` it is for, in words that are the same on all members. Errors quote them. They are also part
    of an exchange's tag, so ranks that have gone different ways wait in vain, and never take each other's data.
    """

    def __init__(self, ranks: Sequence[int], rank: int, backend: str, watchdog: Watchdog, handle: Any = None) -> None:
        self.ranks = tuple(ranks)
        self.size = len(ranks)
        self.index = ranks.index(rank) if rank in ranks else -1
        self.native = backend != "gloo"
        """Whether the backend's own collectives are the fastest way."""
        self._device = "cuda" if backend == "nccl" else "cpu"
        self._blocks = backend == "gloo"
        self._watchdog = watchdog
        self._handle = handle
        if self.size > 1 and handle is None:
            self._handle = watchdog.during(
                "its first collective", ranks, lambda: dist.new_group(list(ranks), watchdog.limit, backend)
            )
        self._exchanges = 0
        self.wires: dict[int, wires.Wire] = {}
        if self.size > 1 and self.index >= 0 and not self.native:
            self.wires = wires.connect(self.index, self.size, lambda row: self.numbers(row, "its first collective"))

    def exchange(
        self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], what: str, counted: bool = True
    ) -> Wait:
        """Start sending `outgoing[i]` to member i, and filling `incoming[i]` from it. Own entries are ignored.

        On gloo, members with nothing to send or receive may stay away from an exchange that is not `counted`.
        """
        if self.native:
            return self._exchange_in_one_call(outgoing, incoming, what)
        self._exchanges += counted
        tag, handle = zlib.crc32(what.encode(), self._exchanges) >> 1, self._handle
        peers = [(self.index + step) % self.size for step in range(1, self.size)]
        awaited: list[int] = []  # The watchdog reads this when a message fails or is late.

        def post() -> list[tuple[int, Callable[[], object]]]:
            limit = self._watchdog.limit
            seconds = limit.total_seconds()
            waits: list[tuple[int, Callable[[], object]]] = []
            for receiving, tensors in ((True, incoming), (False, outgoing)):
                for member in peers:
                    if size := (tensor := tensors[member]).nbytes:
                        awaited[:] = [rank := self.ranks[member]]
                        if (wire := self.wires.get(member)) is None or size > wire.largest:
                            work = (handle.recv if receiving else handle.send)([tensor], member, tag)
                            waits.append((rank, partial(work.wait, limit)))
                        elif receiving:
                            waits.append((rank, partial(wire.receive, tensor, tag, seconds)))
                        else:
                            wire.send(tensor, tag, seconds)
            return waits

        def finish() -> None:
            for rank, wait in waits:
                awaited[:] = [rank]
                wait()

        waits = self._watchdog.during(what, awaited, post) if peers else []
        return lambda: self._watchdog.during(what, awaited, finish)

    def _exchange_in_one_call(
        self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], what: str
    ) -> Wait:
        sent, received = (
            [_as_bytes(tensor)[: 0 if i == self.index else None] for i, tensor in enumerate(tensors)]
            for tensors in (outgoing, incoming)
        )
        sizes = [len(each) for each in received]
        buffer = received[0].new_empty(sum(sizes))
        work = dist.all_to_all_single(buffer, torch.cat(sent), sizes, list(map(len, sent)), self._handle, async_op=True)
        return lambda: (
            self._waiter(work, what)(),
            [place.copy_(part) for place, part in zip(received, buffer.split(sizes), strict=True)],
        )

    def _waiter(self, work: Any, what: str) -> Wait:
        """On NCCL, waiting only orders streams. There the limit that the group was made with ends a lost wait."""
        limit = (self._watchdog.limit,) * self._blocks
        return lambda: self._watchdog.during(what, self.ranks, lambda: work.wait(*limit))

    def all_reduce(self, tensor: torch.Tensor, what: str) -> Wait:
        """Start summing `tensor` in place."""
        if self._blocks:  # gloo's own collectives have no tags, and sum whatever they are given.
            self.stack(torch.zeros(1), what)
        options = dist.AllreduceOptions()
        options.timeout = self._watchdog.limit
        return self._waiter(self._handle.allreduce([tensor], options), what)

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor, what: str) -> Wait:
        """Start joining equal parts, in the members' order."""
        return self._waiter(dist.all_gather_into_tensor(_as_bytes(whole), _as_bytes(part), self._handle, True), what)

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor, what: str) -> Wait:
        """Start summing `whole`, of which each member keeps an equal part."""
        work = dist.reduce_scatter_tensor(part.view(-1), whole.view(-1), group=self._handle, async_op=True)
        return self._waiter(work, what)

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Give every member the first one's values, in place."""
        if self.size == 1 or not tensor.numel():
            return
        data = _as_bytes(tensor)
        if self.native:
            self._waiter(dist.broadcast(data, self.ranks[0], self._handle, async_op=True), what)()
            return
        # A binomial tree: in each round, every member that has the values passes them to one that has not.
        for step in (1 << power for power in range((self.size - 1).bit_length())):
            outgoing = [data if self.index < step and i == self.index + step else data[:0] for i in range(self.size)]
            incoming = [data if i < step and self.index == i + step else data[:0] for i in range(self.size)]
            self.exchange(outgoing, incoming, f"{what} ({len(data)} bytes)")()

    def stack(self, tensor: torch.Tensor, what: str | None = None) -> torch.Tensor:
        """Every member's `tensor`, along a new first dim."""
        stacked = tensor.new_empty((self.size, *tensor.shape))
        rows = stacked.unbind()
        rows[self.index].copy_(tensor)
        if self.size > 1:
            self.exchange([rows[self.index]] * self.size, rows, what or f"an exchange of {tensor.nbytes} bytes")()
        return stacked

    def swap_rows(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Send `sent[i]` rows to member i, in order, and get `received[i]` from it."""
        result = new_buffer(rows, (sum(received), *rows.shape[1:]))
        outgoing, incoming = rows.contiguous().split(list(sent)), result.split(list(received))
        what = f"an all-to-all of rows of {tuple(rows.shape[1:])}"
        wait = self.exchange(outgoing, incoming, what) if self.size > 1 else tuple
        incoming[self.index].copy_(outgoing[self.index])
        wait()
        return result

    def numbers(self, numbers: Sequence[int], what: str) -> list[list[int]]:
        """Every member's 64-bit integers."""
        return self.stack(torch.tensor(numbers, dtype=torch.int64, device=self._device), what).tolist()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
