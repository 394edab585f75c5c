"""What this rank has taken to be equal on all ranks, without asking, since they last compared notes.

Asking each time would cost a message for each op. A digest of the list rides on every `require_same` instead.

An assumption about values on a GPU is *late*: to read them at once would stall the GPU. Late ones are collected at
the end of a forward or a backward, when it has all of that to do.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan.errors import ranks_text
from shardplan.host.source import where_running

_MOST = 4096
"""Later assumptions are merged into the last, so that a job that never compares them does not grow."""


class Assumption(NamedTuple):
    subject: str
    value: str
    in_backward: bool
    remedy: str
    line: str

    @property
    def claim(self) -> tuple[str, str]:
        return self.subject, self.value


class Assumptions:
    def __init__(self) -> None:
        self._pending: list[Assumption] = []
        self._late: list[tuple[Assumption, Callable[[], str]]] = []
        self._compared_in = NO_BACKWARD
        self.watched_backward = NO_BACKWARD
        """The latest backward at whose end they are to be compared."""

    def assume(self, subject: str, value: str, remedy: str) -> None:
        """Go on as if `subject` had this `value` on every rank."""
        if len(pending := self._pending) < _MOST:
            pending.append(_made_here(subject, value, remedy))
        else:
            pending[-1] = _merged(pending[-1], subject, value)

    def assume_late(self, subject: str, value: Callable[[], str], remedy: str) -> None:
        if len(late := self._late) < _MOST:
            late.append((_made_here(subject, "", remedy), value))
        else:
            last = _merged(late[-1][0]._replace(value=late[-1][1]()), subject, value())
            late[-1] = last, lambda: last.value

    def collect(self) -> list[Assumption]:
        """Wait for the late ones, which are then pending too. All ranks must do so at the same place."""
        collected, self._late = [each._replace(value=value()) for each, value in self._late], []
        self._pending += collected
        return collected

    def take(self) -> list[Assumption]:
        """The pending ones, for the caller to compare."""
        taken, self._pending, self._compared_in = self._pending, [], backward_number()
        return taken

    def break_off(self) -> None:
        """An error stops ranks at different ops, so that some have made more assumptions than others."""
        self._pending = [each._replace(in_backward=False) for each in self._pending]
        self._late = [(each._replace(in_backward=False), value) for each, value in self._late]

    def settled_in(self, backward: int) -> bool:
        """Whether ranks have compared their assumptions during this backward, and made none since."""
        return self._compared_in == backward and not self._pending and not self._late


def _made_here(subject: str, value: str, remedy: str) -> Assumption:
    return Assumption(subject, value, backward_number() != NO_BACKWARD, remedy, where_running(sys._getframe()))


def _merged(last: Assumption, subject: str, value: str) -> Assumption:
    merged = f"checksum {zlib.crc32(repr((last.claim, subject, value)).encode()):08x}"
    return last._replace(subject="the values of later plain tensors", value=merged)


def first_broken(by_rank: Sequence[Sequence[Assumption]]) -> str | None:
    """What is wrong, if anything.

    Outside a backward, a rank may have made more assumptions than the others, as when it alone computes a metric.
    """
    fewest = min(range(len(by_rank)), key=lambda rank: len(by_rank[rank]))
    for rank, own in enumerate(by_rank):
        extra, matched = [], 0
        shared = by_rank[fewest]
        for each in own:
            if matched < len(shared) and each.claim == shared[matched].claim:
                matched += 1
            else:
                extra.append(each)
        if matched < len(shared):
            missing = shared[matched]
            other = next((each.value for each in extra if each.subject == missing.subject), "absent")
            return _text(missing, fewest, other, rank)
        if lone := next((each for each in extra if each.in_backward), None):
            return _text(lone, rank, "absent", fewest)
    return None


def _text(broken: Assumption, rank: int, other_value: str, other_rank: int) -> str:
    return (
        f"Ranks disagree on {broken.subject}{broken.line}: {broken.value} on {ranks_text([rank])}; {other_value} on "
        f"{ranks_text([other_rank])}. {broken.remedy}"
    )
