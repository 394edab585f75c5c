"""A job's groups over `torch.distributed`: made, made again after an error, and let go of."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan.comm.backend import BackendGroup
from shardplan.comm.board import Board, in_time
from shardplan.comm.failures import Cause, Notice, obstacle, stopped_alike
from shardplan.comm.forks import private_sockets
from shardplan.comm.gloo import GlooGroup
from shardplan.comm.group import Group
from shardplan.comm.interfaces import VARIABLE, allow_sockets_for, listening_on, routed_interface
from shardplan.comm.nccl import NativeGroup, NcclGroup
from shardplan.comm.network import Network
from shardplan.comm.rendezvous import fresh_store
from shardplan.comm.unix_sockets import with_sockets
from shardplan.comm.watchdog import Watchdog
from shardplan.errors import RankFailed, RankLost, RanksDisagree, ShardplanError
from shardplan.host.launchers import meeting_point
from shardplan.host.source import where_running

_FIRST = "its first collective"
_AFTER_AN_ERROR = "its first message after an error"
_LINGER = 3.0
"""Seconds for which a rank that has failed puts off its exit. It may keep the store, and torchrun ends all with it."""


class TorchNetwork(Network):
    """The groups are Shardplan's own, so that its messages never mix with the script's. They outlast their handles."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._everyone = tuple(range(size)), "gloo"
        self._groups: dict[tuple[tuple[int, ...], str], BackendGroup | None] = {self._everyone: None}
        """In the order in which all ranks made them. None for one that this rank is not in."""
        self._adopted: dict[tuple[Any, str], BackendGroup] = {}
        self._watchdog = Watchdog(self)
        self._default_group: weakref.finalize | None = None
        self._owns_default_group, self._process = False, os.getpid()
        self._interface: str | None = None
        """For gloo, if its own choice would be wrong."""
        atexit.register(self._leave)

    def start(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        if self.size > 1 and not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
            # The script's own collectives get longer, so that the error that names the cause comes first.
            limit = timedelta(seconds=2 * self.timeout)
            allow_sockets_for(self.size)
            with private_sockets():
                self._init_default_group(backend, fresh_store(limit), limit)
            self._owns_default_group = True

    def _init_default_group(self, backend: str, store: Any, limit: timedelta) -> None:
        point = meeting_point()
        host = point.host if point else os.environ["MASTER_ADDR"]
        try:
            self._interface = routed_interface(store, host, self.rank, self.size)
            with listening_on(self._interface):
                dist.init_process_group(backend, timeout=limit, store=store, rank=self.rank, world_size=self.size)
        except RuntimeError as error:
            raise RankLost(
                f"Rank {self.rank} has met the others at {host}, but can't connect to them: "
                f"{str(error).splitlines()[0]}. Set {VARIABLE} to the interface that joins the machines."
            ) from error

    def connect(self, partition: Sequence[tuple[int, ...]], device: torch.device) -> Group:
        self.start(device)
        backend = dist.Backend.default_device_backend_map[device.type]
        if self._groups[self._everyone] is None:
            self.resume()
        new = [ranks for ranks in partition if (ranks, backend) not in self._groups]
        if any(len(ranks) > 1 for ranks in new):
            self._all_ranks().numbers([0], _FIRST)  # Unlike torch's wait for a new group, this one can be cut short.
        for ranks in new:
            self._connect(ranks, backend)
        return next(group for ranks in partition if (group := self._groups[ranks, backend]))

    def adopt(self, process_group: Any, device: torch.device) -> Group:
        if not isinstance(process_group, dist.ProcessGroup):
            raise ShardplanError(f"group must be None or a process group that has this rank, not {process_group!r}.")
        backends = dict(each.split(":") for each in dist.get_backend_config(process_group).split(","))
        key = process_group, backends.get(device.type) or backends["cuda"]
        if key not in self._adopted:
            self._watch()
            ranks = dist.get_process_group_ranks(process_group)
            with private_sockets():
                self._adopted[key] = _group(ranks, self.rank, *key, self._watchdog)
            self._adopted[key].is_adopted = True
        return self._adopted[key]

    def _all_ranks(self) -> BackendGroup:
        group = self._groups[self._everyone]
        assert group is not None
        return group

    def _own_groups(self) -> list[BackendGroup]:
        return [group for group in self._groups.values() if group and group.size > 1]

    def _connect(self, ranks: tuple[int, ...], backend: str) -> None:
        watchdog, handle = self._watchdog, None
        with private_sockets(), listening_on(self._interface):
            if len(ranks) > 1:
                handle = watchdog.during(
                    _FIRST, ranks, lambda: dist.new_group(list(ranks), watchdog.limit, backend), None
                )
            if group := self._groups.get((ranks, backend)):
                group.attach(handle)
            else:
                is_member = self.rank in ranks
                self._groups[ranks, backend] = (
                    _group(ranks, self.rank, handle, backend, watchdog) if is_member else None
                )

    def _connect_all(self) -> None:
        for ranks, backend in list(self._groups):
            self._connect(ranks, backend)
        if board := self._watchdog.board:
            (number,), *_ = self._all_ranks().numbers([secrets.randbits(63)], _FIRST)
            board.page = number, 0

    def _watch(self) -> None:
        if self._default_group is None and dist.is_initialized():
            default: Any = dist.group.WORLD
            # A file store deletes its file when its last user goes, and the next job would hang on a stale one.
            self._default_group = weakref.finalize(default, self.close)
            self._default_group.atexit = False
            if self.size > 1:
                allow_sockets_for(self.size)
                # A connection of its own: the shared one is busy while a group is being made.
                self._watchdog.open(Board(default.get_group_store().clone(), self.rank, self.size))

    def report(self, error: Exception) -> None:
        if not isinstance(error, RanksDisagree | RankFailed | RankLost) and self._can_post():
            self.stop_for(Cause.of(self.rank, error, where_running(sys._getframe())))

    def _can_post(self) -> bool:
        board = self._watchdog.board
        return bool(board and board.page and not self.cause and not self._watchdog.failure)

    def stop_for(self, cause: Cause, has_left: bool = False) -> None:
        groups, board = self._own_groups(), self._watchdog.board
        assert board is not None
        self.cause = cause
        self.on_stop()
        notice = Notice(
            self.rank,
            cause,
            started={group.name: group.started for group in (*groups, *self._adopted.values())},
            is_cut=any(group.is_cut for group in groups),
            in_backward=backward_number() != NO_BACKWARD,
            in_next_call=self.begins_call,
            can_reconnect=not self._adopted and all(isinstance(group, GlooGroup) for group in groups),
            has_left=has_left,
        )
        board.post(notice)

    def resume(self) -> None:
        """Before the first message; and before the next one after an error, or after `close`."""
        self.start(torch.device("cpu"))
        self._watch()
        self._watchdog.check()
        if self.cause is None and self.size > 1 and not self._owns_default_group:
            default: Any = dist.group.WORLD
            find = partial(routed_interface, default.get_group_store(), os.environ.get("MASTER_ADDR"))
            self._interface = self._watchdog.during(_FIRST, range(self.size), lambda: find(self.rank, self.size), None)
        if self.cause is None or self._settle(self.cause):
            self._connect_all()

    def _settle(self, cause: Cause) -> bool:
        """Meet the other ranks after an error. Returns whether they must connect again."""
        watchdog, board, seconds = self._watchdog, self._watchdog.board, self._watchdog.limit.total_seconds()
        assert board is not None and board.page is not None
        notices = watchdog.during(_AFTER_AN_ERROR, range(self.size), lambda: board.all_notices(seconds), None)
        if stopped_alike(notices):
            for group in self._own_groups():
                group.drain()
            board.page, self.cause = (board.page[0], board.page[1] + 1), None
            return False
        for group in self._own_groups():
            group.cut()
        if why := obstacle(notices):
            watchdog.failure = RankLost(
                f"The job can't go on after an error: {why}. Start it again from a checkpoint. Rank {cause.rank} "
                f"raised {cause.text}"
            )
            raise watchdog.failure
        watchdog.during(_AFTER_AN_ERROR, range(self.size), lambda: board.meet(seconds), None)
        board.page = self.cause = None
        for group in self._own_groups():
            dist.destroy_process_group(group.handle)
            group.detach()
        return True

    def while_first_rank_works(self) -> contextlib.AbstractContextManager[None]:
        if self.size > 1:
            self.connect([self._everyone[0]], torch.device("cpu"))  # Making a group can't be cut short.
        return self._watchdog.while_first_rank_works()

    def is_stale(self) -> bool:
        alive = self._default_group and self._default_group.peek()
        return bool(alive and alive[0] is not dist.group.WORLD)

    def close(self) -> None:
        if self._default_group is None or self._process != os.getpid():
            return
        self._default_group.detach()
        self._watchdog.close()
        for group in self._own_groups():
            if self.cause:  # Or gloo would wait for what is under way.
                group.cut()
            group.detach()
        self._default_group, self._adopted, self.cause = None, {}, None

    def _leave(self) -> None:
        """At exit. An error that has ended the script is the cause of what the other ranks will see."""
        if self._process != os.getpid():
            return
        board, error = self._watchdog.board, getattr(sys, "last_value", None)
        if error is not None and self._can_post():
            self.stop_for(Cause.of(self.rank, error), has_left=True)
        if board and self.cause and not self._watchdog.failure:
            in_time(lambda: board.all_notices(_LINGER), _LINGER)
        self.close()
        if self._owns_default_group and dist.is_initialized() and not self._watchdog.failure:
            dist.destroy_process_group()


def _group(ranks: Sequence[int], rank: int, handle: Any, backend: str, watchdog: Watchdog) -> BackendGroup:
    if backend == "gloo":
        return with_sockets(GlooGroup(ranks, rank, handle, watchdog))
    return (NcclGroup if backend == "nccl" else NativeGroup)(ranks, rank, handle, watchdog)
