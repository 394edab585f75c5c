"""What the transports over a process group of torch's have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardplan.comm.group import Group, Wait
from shardplan.comm.watchdog import Watchdog


class BackendGroup(Group):
    """`handle` is a process group of torch's, or None for a group of one."""

    def __init__(self, ranks: Sequence[int], rank: int, handle: Any, watchdog: Watchdog) -> None:
        super().__init__(ranks, rank)
        self.handle, self.watchdog = handle, watchdog
        self.started = 0
        """How many collectives it has started with this handle."""
        self.is_cut = False
        self.is_adopted = False
        """Whether the handle is the script's."""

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

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        self._begin()
        options = dist.AllreduceOptions()
        options.timeout = self.watchdog.limit
        return self._waiter(self.handle.allreduce([tensor], options), what)

    def _waiter(self, work: Any, what: str) -> Wait:
        collective = self, self.started
        return lambda: self.watchdog.during(what, self.ranks, lambda: work.wait(self.watchdog.limit), collective)
