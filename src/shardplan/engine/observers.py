"""What a model's calls have run planned and what op by op: for `profile`, and for one warning."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from shardplan.comm.job import Job
from shardplan.errors import ShardplanWarning
from shardplan.host.source import where_running


@dataclass
class Tally:
    calls: int = 0
    segments: Counter[str] = field(default_factory=Counter)
    """How many have run, by what ended them."""
    planned_calls: Counter[str] = field(default_factory=Counter)
    """How many torch calls those had."""
    op_by_op: Counter[str] = field(default_factory=Counter)
    """How often each cause has occurred."""
    seconds: dict[str, list[float]] = field(default_factory=lambda: {"forward": [], "backward": []})
    """For each call: its forward's, and those of the backwards that came before the next call."""


class Observers:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.tallies: list[Tally] = []
        self._job, self._device, self._has_warned, self._is_timing = job, device, False, False

    def note_segment(self, calls: int, why: str | None) -> None:
        for tally in self.tallies:
            end = "the forward returns" if why is None else f"it {why}{where_running(sys._getframe())}"
            tally.segments[end] += 1
            tally.planned_calls[end] += calls

    def note_op_by_op(self, cause: Callable[[], str], warn: bool = False) -> None:
        """`cause` completes "The model ...". It takes time to find the line, so it is only asked if need be."""
        for tally in self.tallies:
            tally.op_by_op[cause()] += 1
        if warn and not self._has_warned and self._job.rank == 0:
            self._has_warned = True
            warnings.warn(
                f"The model {cause()}, so that runs op by op and not from the plan. The results are the same, but each "
                "op costs some 10 to 40 µs more, and its collectives are neither planned nor overlapped. "
                "shardplan.profile(model) lists all such places.",
                ShardplanWarning,
                stacklevel=2,
            )

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        for tally in self.tallies:
            tally.calls += 1
            for seconds in tally.seconds.values():
                seconds.append(0.0)
        with self._timing("forward"):
            yield

    def in_backward(self, op_by_op: bool) -> contextlib.AbstractContextManager[None]:
        if op_by_op:
            self.note_op_by_op(lambda: f"is differentiated with create_graph=True{where_running(sys._getframe())}")
        return self._timing("backward")

    @contextlib.contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        if not self.tallies or self._is_timing:
            yield
            return
        start, self._is_timing = self._now(), True
        try:
            yield
        finally:
            self._is_timing = False
            for tally in (each for each in self.tallies if each.calls):
                tally.seconds[phase][-1] += self._now() - start

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
