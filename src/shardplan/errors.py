"""The errors and warnings that Shardplan raises on purpose."""

from collections.abc import Sequence


class ShardplanError(RuntimeError):
    """The base of every error that Shardplan raises on purpose."""


class NoPlanFits(ShardplanError):
    """No plan fits the memory limit."""


class RankLost(ShardplanError):
    """Another rank died, stopped or went another way. The job can't go on."""


class ShardplanWarning(UserWarning):
    """Something runs slower than it could, or may not be what was meant."""


def first_few(items: Sequence[object], most: int) -> str:
    """`a, b and 3 more`."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def ranks_text(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {first_few(ranks, 8)}"
