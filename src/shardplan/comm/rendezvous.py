"""Meeting in a store that may hold the keys of an earlier attempt."""

from __future__ import annotations

import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardplan.errors import RankLost, ShardplanError, ranks_text
from shardplan.host.launchers import LOOPBACK, find_launch, meeting_point

_POLL_SECONDS = 0.02


def fresh_store(timeout: timedelta) -> Any:
    """The job's store, under a prefix that is new.

    torchrun keeps its store when it restarts a job, and gloo would connect to the addresses of dead ranks. Its count of
    restarts won't do as a prefix: that differs between machines. So each rank asks under a new random name, and rank 0
    answers whatever it finds until all have confirmed.
    """
    rank, size, _ = find_launch()
    store = _store(rank, size, timeout)
    board, own = dist.PrefixStore("shardplan", store), secrets.token_hex(8)
    if rank:
        board.set(f"question {rank}", own)
        prefix = board.get(f"answer {own}").decode()
        board.set(f"confirmed {prefix} {rank}", "")
        return dist.PrefixStore(prefix, store)
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while waiting := [each for each in waiting if not board.check([f"confirmed {own} {each}"])]:
        if time.monotonic() > deadline:
            raise RankLost(f"Rank 0 waited in vain for {ranks_text(waiting)} to make their first call of Shardplan.")
        for each in waiting:
            if board.check([f"question {each}"]):
                board.set(f"answer {board.get(f'question {each}').decode()}", own)
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(own, store)


def _store(rank: int, size: int, timeout: timedelta) -> Any:
    point = meeting_point()
    if point is None:
        store, *_ = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        return store
    try:
        # Left to itself, torch listens on every interface, though the job is on one machine.
        own = socket.create_server(point[:2], backlog=size).detach() if (rank, point.host) == (0, LOOPBACK) else None
        store = dist.TCPStore(*point[:2], size, rank == 0, timeout, wait_for_workers=False, master_listen_fd=own)
    except (dist.DistError, OSError) as error:
        raise ShardplanError(
            f"Rank {rank} can't meet the others at {point.host}:{point.port}: {str(error).splitlines()[0]}. Set "
            "MASTER_ADDR to the machine of rank 0, and MASTER_PORT to a free port."
        ) from None
    return dist.PrefixStore(f"job {point.job}", store)
