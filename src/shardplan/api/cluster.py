"""What a script needs on a cluster: its place in the job, and a way to stop when the job is preempted."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import FrameType

import torch.distributed as dist

from shardplan.comm.agreement import require_same
from shardplan.comm.default_job import default_job
from shardplan.errors import ShardplanError
from shardplan.host.launchers import Launch, find_launch, local_rank


def launch_info() -> Launch:
    """This process's `rank`, `world_size` and `local_rank`, under any launcher or none. It sends nothing."""
    if not dist.is_initialized():
        return find_launch()
    return Launch(dist.get_rank(), dist.get_world_size(), local_rank())


@contextlib.contextmanager
def preemption(*signals: int) -> Iterator[Callable[..., bool]]:
    """In the block, `signals` ask the job to stop, and don't end the process. The default is SIGTERM.

    It gives a function, `should_stop(wanted=False)`, which every rank calls once a step, at the cost of one small
    message. From the first call before which any rank got a signal, or passed `wanted=True`, all get True.
    """
    owner, is_asked = os.getpid(), False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal is_asked
        is_asked = True
        if os.getpid() != owner and number == signal.SIGTERM:  # That is how a pool ends the workers that it forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def should_stop(wanted: bool = False) -> bool:
        nonlocal is_asked
        facts, remedy = {"the call": "should_stop()"}, "Every rank must ask, at the same step."
        if any(row[0] for row in require_same(default_job(), facts, remedy, (int(is_asked or bool(wanted)), 0, 0))):
            is_asked = True
            return True
        return False

    with contextlib.ExitStack() as stack:
        for number in signals or (signal.SIGTERM,):
            try:
                before = signal.signal(number, handle)
            except (ValueError, TypeError, OSError) as error:
                raise ShardplanError(
                    f"preemption can't handle the signal {number!r}: {error}. Enter it in the main thread, with "
                    "signals such as signal.SIGTERM or signal.SIGUSR1."
                ) from None
            stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        yield should_stop
