"""Waiting for other ranks: with a limit, a warning well before it, and the name of the rank that is to blame.

The rank that one waits for may itself be waiting for a third. So a rank that has waited for a while says so in the
job's store, again and again; those that stay silent in a roll call are the ones that have died, stopped or gone off.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, TypeVar

from shardplan.errors import RankLost, ShardplanWarning, ranks_text
from shardplan.host.source import where_running

T = TypeVar("T")

_BEAT = 0.25
"""Seconds between a waiting rank's signs of life."""
_ROLL_CALL = 1.5
_WARN_AT = 0.1
"""The share of the timeout after which a wait is reported."""
_VERDICT = "blames "
"""What a rank leaves in the store when it gives up, before the absent ranks. There may be none."""


class _Wait(NamedTuple):
    since: float
    what: str
    peers: Collection[int]
    thread: int

    def describe(self) -> str:
        return self.what + where_running(sys._current_frames().get(self.thread))


class Watchdog:
    """One for each process group that the job starts."""

    def __init__(self, rank: int, size: int, store: Any, timeout: Callable[[], float]) -> None:
        self._rank, self._size, self._store, self._timeout = rank, size, store, timeout
        self.failure: RankLost | None = None
        self._wait: _Wait | None = None
        self._closed = threading.Event()
        self._key = "shardplan/waiting/{}".format
        if size > 1:
            threading.Thread(target=self._watch, name="shardplan watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @property
    def timeout(self) -> float:
        return self._timeout()

    @property
    def limit(self) -> timedelta:
        """How long a backend may wait. The rest of the timeout is for the roll call."""
        return timedelta(seconds=max(self.timeout - 2 * _ROLL_CALL, self.timeout / 2))

    def during(self, what: str, peers: Collection[int], block: Callable[[], T]) -> T:
        """Run `block`, which waits for `peers` and raises after `limit`. `what` completes "waits in ..."."""
        if self.failure:
            raise RankLost(f"The ranks can't communicate after an earlier failure: {self.failure}")
        self._wait = wait = _Wait(time.monotonic(), what, peers, threading.get_ident())
        try:
            return block()
        except (RuntimeError, OSError) as error:
            self._fail(wait, error)
        finally:
            self._wait = None

    def _fail(self, wait: _Wait, error: Exception) -> NoReturn:
        waited, place = time.monotonic() - wait.since, wait.describe()
        late = waited >= 0.95 * self.limit.total_seconds()
        absent = self._absent(wait.peers, late)
        if late:
            cause = f"{ranks_text(absent)} did not come within timeout={self.timeout:g} s" if absent else _ELSEWHERE
            remedy = f"{_SAME_CALLS} If a rank is only slow, pass parallelize a longer timeout."
        elif absent:
            cause, remedy = f"{ranks_text(absent)} died, raised an error or left", "Its own output has the cause."
        else:
            cause, remedy = f"the backend failed ({error})", "Check the network."
        self.failure = RankLost(f"Rank {self._rank} gave up waiting in {place}: {cause}. {remedy}")
        if absent or late:
            _in_time(lambda: self._store.set(self._key(self._rank), _VERDICT + " ".join(map(str, absent))), _BEAT)
        raise self.failure from error

    def _absent(self, peers: Collection[int], late: bool) -> list[int]:
        """The ranks to blame for a wait on `peers`. If the store is gone too, those are all that can be named.

        Unless the wait is `late`, another rank that is silent may only be busy.
        """
        others = [rank for rank in peers if rank != self._rank]
        silent = _in_time(lambda: self._roll_call(late), _ROLL_CALL + _BEAT)
        return others if silent is None else [rank for rank in silent if late or rank in others] or silent

    def _roll_call(self, late: bool) -> list[int]:
        def sign(rank: int) -> str:
            return self._store.get(self._key(rank)).decode() if self._store.check([self._key(rank)]) else ""

        silent = {rank: sign(rank) for rank in range(self._size) if rank != self._rank}
        end = time.monotonic() + _ROLL_CALL - _BEAT
        while silent and time.monotonic() < end:
            time.sleep(_BEAT / 2)
            for rank, before in list(silent.items()):
                if (now := sign(rank)).startswith(_VERDICT):
                    if blamed := [int(each) for each in now.split()[1:] if int(each) != self._rank]:
                        return blamed
                if now != before or (late and now == _VERDICT):
                    del silent[rank]
        return list(silent)

    def _watch(self) -> None:
        warned = None
        while not self._closed.wait(_BEAT):
            wait, now = self._wait, time.monotonic()
            if wait is None or self.failure or now - wait.since < _BEAT:
                continue
            _in_time(lambda: self._store.set(self._key(self._rank), repr(time.monotonic())), _BEAT)
            if wait is not warned and now - wait.since > _WARN_AT * self.timeout:
                warned = wait
                threading.Thread(target=self._warn, args=(wait,), daemon=True).start()

    def _warn(self, wait: _Wait) -> None:
        absent = self._absent(wait.peers, late=True)
        if self._wait is wait:
            message = (
                f"Rank {self._rank} has waited {time.monotonic() - wait.since:.0f} s in {wait.describe()}: "
                f"{f'{ranks_text(absent)} did not come yet' if absent else _ELSEWHERE}. "
                f"It gives up at timeout={self.timeout:g} s."
            )
            try:
                warnings.warn(message, ShardplanWarning, stacklevel=1)
            except ShardplanWarning:  # Warnings are errors, but nothing would catch one in this thread.
                print(message, file=sys.stderr)


_ELSEWHERE = "the other ranks wait too, but in other calls"
_SAME_CALLS = (
    'Every rank must make each call of the model and each op on a global tensor: take them out of any "if rank == 0".'
)


def _in_time(ask: Callable[[], T], seconds: float) -> T | None:
    """What the store answers, or None: it may be kept by the very rank that has stopped."""
    answers: list[T] = []

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            answers.append(ask())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return answers[0] if answers else None
