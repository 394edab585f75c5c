"""What this rank has taken to be equal on all ranks, without asking, since they last compared notes.

Asking each time would cost a message for each op. A digest of the list rides on every `require_same` instead.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan.core.errors import ranks_text
from shardplan.core.source import where_running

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


_pending: list[Assumption] = []
_compared_in = NO_BACKWARD


def assume(subject: str, value: str, remedy: str) -> None:
    """Go on as if `subject` had this `value` on every rank."""
    in_backward = backward_number() != NO_BACKWARD
    if len(_pending) < _MOST:
        _pending.append(Assumption(subject, value, in_backward, remedy, where_running(sys._getframe())))
    else:
        merged = f"checksum {zlib.crc32(repr((_pending[-1].claim, subject, value)).encode()):08x}"
        _pending[-1] = _pending[-1]._replace(subject="the values of later plain tensors", value=merged)


def take() -> list[Assumption]:
    """The pending assumptions, for the caller to compare."""
    global _pending, _compared_in
    taken, _pending, _compared_in = _pending, [], backward_number()
    return taken


def settled_in(backward: int) -> bool:
    """Whether ranks have compared their assumptions during this backward, and made none since."""
    return _compared_in == backward and not _pending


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
