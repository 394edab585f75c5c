"""Seeing what a model's calls ran planned, and how long they took."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator

from torch import nn

from shardplan.engine.model import parallel_model_of
from shardplan.engine.observers import Tally
from shardplan.errors import printable
from shardplan.ir.plan import PlanSpec
from shardplan.units import time_text


class Profile:
    """What `profile` has seen on this rank. It prints as a table."""

    def __init__(self, tally: Tally, plan: PlanSpec) -> None:
        self._tally, self._plan = tally, plan

    @property
    def calls(self) -> int:
        """Of the model, and of submodules that the script called itself."""
        return self._tally.calls

    @property
    def segments(self) -> int:
        """How many planned segments have run. A call that never looks at an activation's values is one."""
        return self._tally.segments.total()

    @property
    def op_by_op(self) -> list[str]:
        """Each cause of ops that ran outside the plan, with its line."""
        return list(self._tally.op_by_op)

    @property
    def wholly_planned(self) -> bool:
        return bool(self.segments) and not self.op_by_op

    @property
    def predicted(self) -> float:
        """Seconds of a forward and a backward on the example."""
        return self._plan.forecast.step_time - self._plan.forecast.optimizer_time

    @property
    def measured(self) -> float:
        """Seconds of the median call's forward and planned backward."""
        return sum(statistics.median(each or [0.0]) for each in self._tally.seconds.values())

    def __str__(self) -> str:
        tally = self._tally
        rows = [("ran", "times", "torch calls", "ended by, or caused by")]
        for end, count in tally.segments.items():
            rows.append(("planned", str(count), str(tally.planned_calls[end] // count), end))
        rows += [("op by op", str(count), "", f"it {cause}") for cause, count in tally.op_by_op.items()]
        lines = [f"  {how:10}{count:>6}{calls:>13}  {printable(text)}" for how, count, calls, text in rows]
        verdict = "wholly planned" if self.wholly_planned else "partly planned" if self.segments else "nothing planned"
        forward, backward = (time_text(statistics.median(each or [0.0])) for each in tally.seconds.values())
        return "\n".join(
            [
                f"Profile of {self.calls} call(s): {verdict}",
                *lines,
                f"  predicted {time_text(self.predicted)} for a forward and a backward on the example",
                f"  measured  {time_text(self.measured)} for the median call: forward {forward}, backward {backward}",
            ]
        )

    __repr__ = __str__


@contextlib.contextmanager
def profile(model: nn.Module) -> Iterator[Profile]:
    """Note the calls of a parallelized model in the block, and their backwards. Print the result for a table.

    It tells what ran planned and what op by op, with the line that caused it, and the predicted and measured time. It
    sends no message, so one rank may use it alone. On a GPU it waits for the device around each forward and backward.
    """
    parallel, tally = parallel_model_of(model), Tally()
    parallel.observers.tallies.append(tally)
    try:
        yield Profile(tally, parallel.setup.plan)
    finally:
        parallel.observers.tallies[:] = [each for each in parallel.observers.tallies if each is not tally]
