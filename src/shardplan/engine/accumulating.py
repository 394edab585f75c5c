"""How many backwards a script adds up for a step, and whether to sum them over the ranks only once."""

from __future__ import annotations

from collections.abc import Iterable

from shardplan.ir.plan import PlanSpec
from shardplan.program.instructions import Convert

_LEAST_GAIN = 0.02
"""Of the time. The sums then have nothing to hide behind, and every rank must read the gradients."""


class Accumulation:
    def __init__(self, plan: PlanSpec) -> None:
        self._plan, self._so_far, self._last = plan, 0, 0

    @property
    def count(self) -> int:
        """The backwards in the last step, or in this one if they are more."""
        return max(self._so_far, self._last)

    def note_backward(self, accumulates: bool) -> None:
        self._last, self._so_far = (self._last, self._so_far + 1) if accumulates else (self._so_far, 1)

    def pays(self, sums: Iterable[Convert]) -> bool:
        seconds, exposed = sum(each.step.time for each in sums), 1 - self._plan.machine.hidden_share
        return seconds * (self.count * exposed - 1) > _LEAST_GAIN * self.count * self._plan.forecast.step_time
