"""The transport that leaves everything to the backend's own collectives, which is how NCCL is fastest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.comm.group import Group, Wait, as_bytes
from shardplan.comm.watchdog import Watchdog


class BackendGroup(Group):
    """`handle` is a process group of torch's, or None for a group of one."""

    def __init__(self, ranks: Sequence[int], rank: int, handle: Any, watchdog: Watchdog) -> None:
        super().__init__(ranks, rank)
        self.handle, self.watchdog = handle, watchdog
        self.started = 0
        """How many collectives it has started with this handle."""
        self.is_cut = False

    @property
    def name(self) -> str:
        """The same on all members."""
        return getattr(self.handle, "group_name", "")

    def attach(self, handle: Any) -> None:
        """Start afresh, with another process group of the same ranks. All members must call this."""
        self.handle, self.started, self.is_cut = handle, 0, False

    def detach(self) -> None:
        self.handle = None

    def cut(self) -> None:
        """Make every wait in this group raise, from any thread, if the backend has a way to."""

    def drain(self) -> None:
        """Finish the collectives that all members have started, and that an error has left behind."""

    def _begin(self) -> None:
        if self.size > 1:
            self.watchdog.before_collective(self.handle is not None)
        self.started += 1

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        self._begin()
        sent, received = (
            [as_bytes(tensor)[: 0 if i == self.index else None] for i, tensor in enumerate(tensors)]
            for tensors in (outgoing, incoming)
        )
        sizes = [len(each) for each in received]
        buffer = received[0].new_empty(sum(sizes))
        work = dist.all_to_all_single(buffer, torch.cat(sent), sizes, list(map(len, sent)), self.handle, async_op=True)

        def finish() -> None:
            self._waiter(work, what)()
            for place, part in zip(received, buffer.split(sizes), strict=True):
                place.copy_(part)

        return finish

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        self._begin()
        options = dist.AllreduceOptions()
        options.timeout = self.watchdog.limit
        return self._waiter(self.handle.allreduce([tensor], options), what)

    def all_gather(self, whole: Tensor, part: Tensor, what: str) -> Wait:
        self._begin()
        return self._waiter(dist.all_gather_into_tensor(as_bytes(whole), as_bytes(part), self.handle, True), what)

    def reduce_scatter(self, part: Tensor, whole: Tensor, what: str) -> Wait:
        self._begin()
        work = dist.reduce_scatter_tensor(part.view(-1), whole.view(-1), group=self.handle, async_op=True)
        return self._waiter(work, what)

    def _waiter(self, work: Any, what: str) -> Wait:
        collective = self, self.started
        return lambda: self.watchdog.during(what, self.ranks, lambda: work.wait(self.watchdog.limit), collective)


class NcclGroup(BackendGroup):
    device_type = "cuda"

    def broadcast(self, tensor: Tensor, what: str) -> None:
        if self.size > 1 and tensor.numel():
            self._begin()
            self._waiter(dist.broadcast(as_bytes(tensor), self.ranks[0], self.handle, async_op=True), what)()

    def _waiter(self, work: Any, what: str) -> Wait:
        """Waiting only orders streams. The limit that the group was made with ends a lost wait."""
        return lambda: self.watchdog.during(what, self.ranks, work.wait, None)
