"""An error on one rank, as the others learn of it; and whether the job can go on after it.

A step that succeeds sends nothing for this. A rank that raises leaves a `Notice` in the job's store. A rank that is
stuck waiting for it finds that, cuts its connections, leaves a notice too and raises the same error. Before their next
message, all read all notices, and so agree on what to do.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from shardplan.errors import RankFailed, printable
from shardplan.host.source import where_raised

_MOST_CHARACTERS = 2000


class Cause(msgspec.Struct, frozen=True):
    rank: int
    classes: list[tuple[str, str]]
    """The module and the name of the error's class, and of its bases."""
    text: str

    @classmethod
    def of(cls, rank: int, error: BaseException, line: str = "") -> Cause:
        """`line` is where the script is now. The error's own traceback may not have reached the script yet."""
        message = printable(str(error)[:_MOST_CHARACTERS], keep="\n")
        text = f"{type(error).__name__}{where_raised(error) or line}: {message}"
        return cls(rank, [(each.__module__, each.__qualname__) for each in type(error).__mro__], text)

    def error(self, noticed: str) -> RankFailed:
        """It is also of the first error's class, so that all ranks take the same `except` clause."""
        message = f"Rank {self.rank} raised {self.text}\n{noticed}"
        for module, name in self.classes:
            kind = getattr(sys.modules.get(module), name, None)
            if isinstance(kind, type) and issubclass(kind, Exception):
                with contextlib.suppress(Exception):  # Not every class can be a base.
                    return _also(kind)(message)
        return RankFailed(message)


def _also(kind: type[Exception]) -> type[RankFailed]:
    def new(cls: Any, message: str) -> Any:
        return (kind if issubclass(kind, OSError) else RuntimeError).__new__(cls, message)

    methods = {
        "__module__": RankFailed.__module__,
        "__new__": new,
        "__init__": BaseException.__init__,
        "__str__": lambda error: error.args[0],
        "__reduce__": lambda error: (RankFailed, error.args),
    }
    return type(RankFailed.__name__, (RankFailed, kind), methods)


class Notice(msgspec.Struct, frozen=True):
    """That a rank has stopped, why and where."""

    rank: int
    cause: Cause
    started: dict[str, int] = msgspec.field(default_factory=dict)
    """How many collectives it has started in each group. They finish without it, and no later one will."""
    is_cut: bool = False
    """Whether it has closed some of its connections."""
    in_backward: bool = False
    in_next_call: bool = False
    """Whether it had begun a call that the rank that raised never began."""
    can_reconnect: bool = True
    has_left: bool = False


def stopped_alike(notices: Sequence[Notice]) -> bool:
    """Whether all ranks raised by themselves, between the same two collectives. Their connections are then sound."""
    started: dict[str, int] = {}
    in_step = all(started.setdefault(name, count) == count for each in notices for name, count in each.started.items())
    return in_step and all(each.cause.rank == each.rank and not (each.is_cut or each.has_left) for each in notices)


def obstacle(notices: Sequence[Notice]) -> str | None:
    """Why the job can't go on, though its ranks were to connect again."""
    raised_in_backward = any(each.in_backward for each in notices if each.cause.rank == each.rank)
    for each in notices:
        if each.has_left:
            return f"rank {each.rank} has left"
        if each.in_next_call or (raised_in_backward and not each.in_backward):
            return f"rank {each.rank} had gone on before it learned of that, and may have changed its weights"
        if not each.can_reconnect:
            return "NCCL's groups, and groups that the script has passed, can't be connected again"
    return None
