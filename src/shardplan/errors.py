"""The errors and warnings that Shardplan raises on purpose."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType


class ShardplanError(RuntimeError):
    """The base of every error that Shardplan raises on purpose. Its text may quote names from files and models."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")


class NoPlanFits(ShardplanError):
    """No plan fits the memory limit."""

    limit: int = 0
    """Its bytes."""
    parts: Mapping[str, int] = MappingProxyType({})
    """What takes the memory of the smallest plan, in bytes."""


class RankLost(ShardplanError):
    """Another rank died, stopped or went another way. The job can't go on."""


class RankFailed(ShardplanError):
    """Another rank raised an error. This one is also an instance of that error's class."""


class RanksDisagree(ShardplanError):
    """Ranks differ in what must be the same. All raise this together."""


class ShardplanWarning(UserWarning):
    """Something runs slower than it could, or may not be what was meant."""


@contextlib.contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Around the imports of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'Install Shardplan with its extra, as in: pip install ".[{name}]"'
        raise ModuleNotFoundError(f"{error}. {advice}", name=error.name) from None


def first_few(items: Sequence[object], most: int) -> str:
    """`a, b and 3 more`."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def printable(text: str, keep: str = "") -> str:
    """`text` with escapes such as `\\x1b` for the characters that a terminal would obey or hide, but for `keep`."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


def quoted(value: object) -> str:
    """`repr`, cut short. Python refuses to print a very long integer."""
    try:
        return _SHORT.repr(value)
    except ValueError:
        return "a number with thousands of digits"


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxtuple = _SHORT.maxlist = 12


def ranks_text(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {first_few(ranks, 8)}"
