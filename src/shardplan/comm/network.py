"""Where a job gets its groups."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardplan.comm.failures import Cause
from shardplan.comm.group import Group
from shardplan.errors import ShardplanError
from shardplan.ir.config import Config


class Network(ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.timeout = rank, size, Config.timeout
        self.cause: Cause | None = None
        """The error that has stopped this rank since its last message, be it its own or another's."""
        self.on_stop: Callable[[], None] = lambda: None
        self.begins_call = False
        """Whether the message under way is the first of a call, such as a model's."""

    @abstractmethod
    def connect(self, partition: Sequence[tuple[int, ...]], device: torch.device) -> Group:
        """This rank's group, of some that hold each rank once. All ranks must call this alike."""

    def adopt(self, process_group: Any, device: torch.device) -> Group:
        """The group with the ranks of one of torch's. Only its members need call this."""
        raise ShardplanError("This job has no process groups. Leave out group=.")

    def start(self, device: torch.device) -> None:  # noqa: B027  (there may be nothing to start)
        """Meet the other ranks, unless that has happened."""

    def report(self, error: Exception) -> None:  # noqa: B027
        """Let the other ranks raise `error` too, when they come to wait for this one."""

    def while_first_rank_works(self) -> contextlib.AbstractContextManager[None]:
        """All ranks enter this. The others then wait for rank 0 for as long as it gives signs of life."""
        return contextlib.nullcontext()

    def is_stale(self) -> bool:
        """Whether its connections are those of a default process group that is no more."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of its connections. It makes new ones when they are needed."""
