"""The result of planning."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardplan.core import files
from shardplan.core.machine import Machine
from shardplan.core.mesh import Mesh
from shardplan.core.sbp import Layout
from shardplan.core.shards import Shape
from shardplan.core.signatures import Choice
from shardplan.core.units import size_text, time_text

Comparison = Mapping[str, tuple[float, int]]


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """Where a model's parameters lie, how its ops are split, and what a training step is predicted to cost."""

    mesh: Mesh
    layouts: Mapping[str, Layout]
    """For each name in `named_parameters()`, one SBP for each axis."""
    shapes: Mapping[str, Shape]
    """The shape of each parameter."""
    strategy: str
    machine: Machine
    optimizer: str = "adamw"
    regathered: tuple[str, ...] = ()
    """Parameters whose converted copies are dropped after the forward, and made again for the backward."""
    recomputed: tuple[tuple[str, ...], ...] = ()
    """Runs of modules whose activations are dropped after the forward, and computed again for the backward."""
    compressed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For some parameters, the axes on which the gradient is left P, for an optimizer of `dgc` to exchange."""
    compute_time: float = 0.0
    """Seconds of forward and backward ops."""
    communication_time: float = 0.0
    """Seconds of conversions between layouts."""
    optimizer_time: float = 0.0
    """Seconds of the optimizer's step."""
    module_times: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Each module's own seconds of compute and of communication."""
    peak_memory: int = 0
    """Bytes on the fullest rank, at the fullest moment of a step."""
    peak_at: str = ""
    """That moment."""
    peak_parts: Mapping[str, int] = field(default_factory=dict)
    """What takes the memory then."""
    memory_curve: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Bytes in the course of the forward, the backward and the optimizer's step: the most in each run of ops."""
    memory_limit: int | None = None
    conversions: Mapping[str, int] = field(default_factory=dict)
    """How many tensors go through each kind of collective in a step. Small ones are merged when they run."""
    without_rule: Mapping[str, float] = field(default_factory=dict)
    """The seconds taken by each op that runs replicated because it has no rule."""
    gap: float = 0.0
    """How far the solver's answer may be from the best one of the last program that it solved, as a share."""
    by_turns: bool = False
    """Whether that program chose for one axis alone, as the axes took turns."""
    obstacle: str | None = None
    """Why the example can't run from a graph, if it can't. It then runs op by op, and the figures don't hold."""
    choices: Mapping[str, tuple[str, tuple[Choice, ...]]] = field(default_factory=dict, compare=False)
    """For each op's place in the graph: the call that was priced there, and what it does on each axis. A cache."""
    _comparison: Comparison | Callable[[], Comparison] = field(default_factory=dict, compare=False)

    @property
    def step_time(self) -> float:
        """Predicted seconds for forward, backward and optimizer."""
        return self.compute_time + self.communication_time + self.optimizer_time

    def comparison(self) -> Comparison:
        """Predicted seconds and bytes of each fixed strategy, with no pins and no memory limit.

        They are worked out on the first call, which must be in the process that searched: rank 0's, under torchrun.
        """
        if callable(self._comparison):
            object.__setattr__(self, "_comparison", self._comparison())
        return self._comparison  # type: ignore[return-value]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_comparison": {} if callable(self._comparison) else self._comparison}

    def save(self, path: files.PathLike) -> None:
        """Write the plan as JSON. `parallelize(..., plan=Plan.load(path))` then skips the search."""
        from shardplan.core.plan_file import plan_json

        files.write(path, plan_json(self))

    @staticmethod
    def load(path: files.PathLike) -> Plan:
        """Read what `save` wrote; or from the folder of a checkpoint, the plan of its first parallelized model."""
        from shardplan.core.plan_file import plan_from_json, plan_in_manifest

        manifest = os.path.join(os.path.expanduser(path), files.MANIFEST)
        with files.reading(manifest if (in_checkpoint := os.path.isfile(manifest)) else path) as data:
            return plan_from_json(plan_in_manifest(data) if in_checkpoint else data)

    def to_html(self, path: files.PathLike) -> None:
        """Write one page, which needs no network, with the layouts, the time, the memory and the comparison."""
        from shardplan.report.page import page

        files.write(path, page(self))

    def __repr__(self) -> str:
        figures = f"{time_text(self.step_time)} a step, {size_text(self.peak_memory)} a rank"
        return f"<Plan {self.strategy!r} on {self.mesh}: {figures}>"

    def __str__(self) -> str:
        from shardplan.core.plan_text import describe

        return describe(self)
