"""What ranks leave for each other in the job's store when messages don't get through: signs of life, and notices."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import msgspec

from shardplan.comm.failures import Notice

T = TypeVar("T")

BEAT = 0.25
"""Seconds between a rank's signs of life."""
ROLL_CALL = 1.5
_DEAD_AFTER = 5.0
"""Seconds of silence from a rank that is known to give signs of life."""
_WORKING = "works "
_VERDICT = "blames "
"""A rank's last sign when it gives up, before the absent ranks. There may be none."""


class Board:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.page: tuple[int, int] | None = None
        """Where notices go: a random number that the ranks share, and how many errors there have been since. The store
        may hold those of an earlier attempt."""

    def beat(self) -> None:
        in_time(lambda: self._set_sign(repr(time.monotonic())), BEAT)

    def work(self) -> None:
        in_time(lambda: self._set_sign(_WORKING + repr(time.monotonic())), BEAT)

    def latest_work(self, rank: int) -> str | None:
        """Changes for as long as a rank works on behalf of all."""
        sign = in_time(lambda: self._sign(rank), BEAT)
        return sign if sign and sign.startswith(_WORKING) else None

    def blame(self, absent: Collection[int]) -> None:
        in_time(lambda: self._set_sign(_VERDICT + " ".join(map(str, absent))), BEAT)

    def _set_sign(self, sign: str) -> None:
        self._store.set(f"shardplan/waiting/{self._rank}", sign)

    def _sign(self, rank: int) -> str:
        key = f"shardplan/waiting/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def silent(self, late: bool) -> list[int] | None:
        """The ranks that give no sign of life, or that another has blamed. None if the store does not answer."""
        return in_time(lambda: self._roll_call(late), ROLL_CALL + BEAT)

    def _roll_call(self, late: bool) -> list[int]:
        silent = {rank: self._sign(rank) for rank in range(self._size) if rank != self._rank}
        end = time.monotonic() + ROLL_CALL - BEAT
        while silent and time.monotonic() < end:
            time.sleep(BEAT / 2)
            for rank, before in list(silent.items()):
                if (now := self._sign(rank)).startswith(_VERDICT):
                    if blamed := [int(each) for each in now.split()[1:] if int(each) != self._rank]:
                        return blamed
                if now != before or (late and now == _VERDICT):
                    del silent[rank]
        return list(silent)

    def _key(self, kind: str, rank: int | str) -> str:
        return f"shardplan/{self.page}/{kind}/{rank}"

    def post(self, notice: Notice) -> None:
        keys = [self._key("notice", each) for each in (self._rank, "latest")]
        in_time(lambda: [self._store.set(key, msgspec.json.encode(notice)) for key in keys], ROLL_CALL)

    def notice(self, ranks: Collection[int] | None, seconds: float) -> Notice | None:
        """That of one of `ranks`, or of any rank, if the store answers in time."""

        def look() -> Notice | None:
            if not self._store.check([latest := self._key("notice", "latest")]):
                return None
            keys = [latest] if ranks is None else [self._key("notice", rank) for rank in ranks]
            key = next((key for key in keys if self._store.check([key])), None)
            return None if key is None else msgspec.json.decode(self._store.get(key), type=Notice)

        return None if self.page is None else in_time(look, seconds)

    def all_notices(self, seconds: float) -> list[Notice]:
        """Waits until every rank has left one."""
        keys = [self._key("notice", rank) for rank in range(self._size)]
        for _ in polling(seconds):
            if self._store.check(keys):
                break
        return [msgspec.json.decode(self._store.get(key), type=Notice) for key in keys]

    def meet(self, seconds: float) -> None:
        """Waits until every rank has come here. All have left a notice, and give signs of life ever since."""
        self._store.set(self._key("back", self._rank), "")
        keys = [self._key("back", rank) for rank in range(self._size)]
        signs: dict[int, str] = {}
        due = time.monotonic() + BEAT
        for _ in polling(seconds):
            if self._store.check(keys):
                return
            if time.monotonic() > due:
                now = {rank: self._sign(rank) for rank, key in enumerate(keys) if not self._store.check([key])}
                if now.items() & signs.items():
                    raise ConnectionError("a rank gives no sign of life")
                signs, due = now, time.monotonic() + _DEAD_AFTER


def polling(seconds: float) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        time.sleep(min(0.001 + waited / 4, BEAT / 2))
    raise TimeoutError


def in_time(ask: Callable[[], T], seconds: float) -> T | None:
    """What the store answers, or None: it may be kept by the very rank that has stopped."""
    answers: list[T] = []

    def run() -> None:
        with contextlib.suppress(RuntimeError, OSError):
            answers.append(ask())

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread at exit.
        run()
    else:
        thread.join(seconds)
    return answers[0] if answers else None
