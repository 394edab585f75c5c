"""Writing a checkpoint in a thread, from a copy of the state."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import os
import secrets
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardplan.checkpoint.saving import write
from shardplan.comm.agreement import broadcast_object, failing_together
from shardplan.comm.job import Job
from shardplan.comm.store_network import StoreNetwork
from shardplan.errors import ShardplanError
from shardplan.host.memory import Spare

_ALIGNMENT = 64


class _Saving(futures.Future[None]):
    """It knows whether the script has asked how it ended."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.process, self.is_seen = folder, os.getpid(), False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def unseen_failure(self) -> str | None:
        """Waits for the end."""
        error = None if self.is_seen else self.exception()
        return None if error is None else f"The save_async to {self.folder} has failed: {error}"


_latest: dict[Job, _Saving] = {}
_spares: defaultdict[Job, Spare] = defaultdict(Spare)
"""Fresh pages take several times as long as the copy."""


def finish_earlier(job: Job) -> None:
    """Wait for the save that is under way. Raises on all ranks if it has failed, unless the script knows that."""
    if job in _latest:
        with failing_together(job, "save_async"):
            failure = _latest[job].unseen_failure()
            del _latest[job]
            if failure:
                raise ShardplanError(f"{failure} This call has done nothing. Remove the cause, and make it again.")


def start(job: Job, folder: Path, fields: Mapping[str, Any], shards: Mapping[str, Tensor]) -> futures.Future[None]:
    """`write`, which ends in the background."""
    name = broadcast_object(job, secrets.token_hex(8))
    with failing_together(job, f"Copying the state for {folder}"):
        copies = _copies(shards, spare := _spares[job])
        store = dist.group.WORLD.get_group_store() if job.size > 1 else None  # type: ignore[union-attr]
        network = StoreNetwork(store, name, job.rank, job.size, job.network.timeout)
    saving = _latest[job] = _Saving(folder)

    def run() -> None:
        try:
            with network.working(), contextlib.ExitStack() as stack:
                stack.callback(spare.release)
                write(Job(network), folder, fields, copies)
        except BaseException as error:
            saving.set_exception(error)
        else:
            saving.set_result(None)

    threading.Thread(target=run, name="shardplan save", daemon=False).start()  # Python waits for it at exit.
    return saving


def _copies(shards: Mapping[str, Tensor], spare: Spare) -> dict[str, Tensor]:
    starts = [0, *itertools.accumulate(x.nbytes + -x.nbytes % _ALIGNMENT for x in shards.values())]
    block = spare.take(starts[-1])
    return {
        name: block[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x.detach())
        for (name, x), start in zip(shards.items(), starts, strict=False)
    }


@atexit.register
def _fail_at_exit() -> None:
    """An exception would not change the exit status."""
    for saving in _latest.values():
        if saving.process == os.getpid() and (failure := saving.unseen_failure()):
            print(f"ShardplanError: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            logging.shutdown()
            os._exit(1)
