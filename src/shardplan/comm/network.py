"""Where a job gets its groups."""

from __future__ import annotations

import atexit
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardplan.comm.gloo import GlooGroup
from shardplan.comm.group import Group
from shardplan.comm.nccl import BackendGroup, NcclGroup
from shardplan.comm.rendezvous import fresh_store
from shardplan.comm.unix_sockets import with_sockets
from shardplan.comm.watchdog import Watchdog
from shardplan.errors import ShardplanError
from shardplan.ir.config import Config


class Network(ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.timeout = rank, size, Config.timeout

    @abstractmethod
    def connect(self, partition: Sequence[tuple[int, ...]], device: torch.device) -> Group:
        """This rank's group, of some that hold each rank once. All ranks must call this alike."""

    def adopt(self, process_group: Any, device: torch.device) -> Group:
        """The group with the ranks of one of torch's. Only its members need call this."""
        raise ShardplanError("This job has no process groups. Leave out group=.")

    def start(self, device: torch.device) -> None:  # noqa: B027  (there may be nothing to start)
        """Meet the other ranks, unless that has happened."""

    def is_stale(self) -> bool:
        """Whether the groups that it has made can no longer be used."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of its groups. It may make new ones afterwards."""


class TorchNetwork(Network):
    """Over `torch.distributed`. The groups are Shardplan's own, so that its messages never mix with the script's."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._groups: dict[tuple[Any, str], Group | None] = {}
        self._default_group: Any = None
        self._watchdog: Watchdog | None = None

    def start(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        if self.size > 1 and not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
            # The script's own collectives get longer, so that the error that names the cause comes first.
            limit = timedelta(seconds=2 * self.timeout)
            store = fresh_store(limit)
            dist.init_process_group(backend, timeout=limit, store=store, rank=self.rank, world_size=self.size)
            atexit.register(self._stop)

    def _stop(self) -> None:
        if dist.is_initialized() and not (self._watchdog and self._watchdog.failure):
            self.close()
            dist.destroy_process_group()

    def is_stale(self) -> bool:
        return self._watchdog is not None and self._default_group is not dist.group.WORLD

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.close()
        self._groups, self._watchdog, self._default_group = {}, None, None

    def connect(self, partition: Sequence[tuple[int, ...]], device: torch.device) -> Group:
        self.start(device)
        backend = dist.Backend.default_device_backend_map[device.type]
        for ranks in partition:
            if (ranks, backend) not in self._groups:
                handle = self._new_process_group(ranks, backend) if len(ranks) > 1 else None
                self._groups[ranks, backend] = self._group(ranks, backend, handle) if self.rank in ranks else None
        return next(group for ranks in partition if (group := self._groups[ranks, backend]))

    def adopt(self, process_group: Any, device: torch.device) -> Group:
        if not isinstance(process_group, dist.ProcessGroup):
            raise ShardplanError(f"group must be None or a process group that has this rank, not {process_group!r}.")
        backends = dict(each.split(":") for each in dist.get_backend_config(process_group).split(","))
        backend = backends.get(device.type) or backends["cuda"]
        group = self._groups.get((process_group, backend))
        if group is None:
            group = self._group(dist.get_process_group_ranks(process_group), backend, process_group)
            self._groups[process_group, backend] = group
        return group

    def _new_process_group(self, ranks: Sequence[int], backend: str) -> Any:
        watchdog = self._started_watchdog()
        return watchdog.during(
            "its first collective", ranks, lambda: dist.new_group(list(ranks), watchdog.limit, backend)
        )

    def _group(self, ranks: Sequence[int], backend: str, handle: Any) -> Group:
        arguments = ranks, self.rank, handle, self._started_watchdog()
        if backend == "gloo":
            return with_sockets(GlooGroup(*arguments))
        return NcclGroup(*arguments) if backend == "nccl" else BackendGroup(*arguments)

    def _started_watchdog(self) -> Watchdog:
        if self._watchdog is None:
            default: Any = dist.group.WORLD
            self._default_group = default
            # A connection of its own: the shared one is busy while a group is being made.
            store = None if default is None else default.get_group_store().clone()
            self._watchdog = Watchdog(self.rank, self.size, store, lambda: self.timeout)
        return self._watchdog
