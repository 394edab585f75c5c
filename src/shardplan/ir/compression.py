"""What the planner and the compressing optimizers both know of gradient compression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from shardplan.checks import check_count
from shardplan.errors import ShardplanError

SPARSITY = 0.999
MIN_NUMEL = 16_384
INDEX_BYTES = 4


@dataclass(frozen=True)
class Compression:
    """The `compression` setting: lets a plan leave gradients as partial sums, for an optimizer of `dgc` to exchange.

    Give it the optimizer's values. It only sets the price: any other optimizer sums those gradients densely.
    """

    sparsity: float | Sequence[float] = SPARSITY
    """The share of entries that are held back. Of a warm-up's, the last is priced."""
    min_numel: int = MIN_NUMEL
    """Smaller parameters are never compressed."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "sparsity", check_sparsity(self.sparsity))
        check_count("min_numel", self.min_numel, 0)

    def entries_sent(self, numel: int) -> int:
        return entries_sent(numel, check_sparsity(self.sparsity)[-1])


def entries_sent(numel: int, sparsity: float) -> int:
    return max(1, round(numel * (1 - sparsity)))


def goes_dense(entries: int, numel: int, ranks: int) -> bool:
    """Whether an all-reduce of everything moves fewer bytes than an all-gather of (index, value) pairs."""
    return entries * ranks > numel


def check_sparsity(given: Any) -> tuple[float, ...]:
    steps = given.tolist() if hasattr(given, "tolist") else given
    steps = tuple(steps) if isinstance(steps, Sequence) else (steps,)
    if not steps or not all(isinstance(each, Real) and 0 <= float(each) < 1 for each in steps):
        raise ShardplanError(
            f"sparsity must be in [0, 1), or be a list of such numbers, not {given!r}. 0.999 sends one entry in 1,000."
        )
    return tuple(map(float, steps))
