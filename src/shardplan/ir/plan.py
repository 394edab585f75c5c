"""The result of planning: a contract, a forecast, and cached choices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Final, Literal

from shardplan.checks import Count, Number, described
from shardplan.layout.machine import MachineSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import Layout
from shardplan.layout.shards import Shape
from shardplan.layout.signatures import Choice

Comparison = Mapping[str, tuple[Number, Count]]
STATE: Final = "optimizer state"
WEIGHTS: Final = "parameters"


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a training step on the example is predicted to cost."""

    example: tuple[Count, ...] = ()
    """The shape of the example's first tensor."""
    tokens: Count = 0
    """Its entries, if they are ids."""
    dtype: str = ""
    """That of the largest parameter."""
    trained: Count = 0
    """The entries of the parameters that get a gradient."""
    splits: Mapping[str, str] = field(default_factory=dict)
    """How the batch, the sequence, heads, a layer's features, experts and the weights are split, in words."""
    time_at_peak: Number = 0.0
    """Seconds that the model's matmuls and convolutions would take at the peak rate of all ranks. Nothing recomputed
    counts, and causal attention counts half."""
    remote_bytes: Number = 0.0
    """What a rank sends in a step in the collectives whose groups span machines."""
    compute_time: Number = 0.0
    """Seconds of forward and backward ops, on the busiest stage."""
    communication_time: Number = 0.0
    """Seconds for which it waits for conversions between layouts."""
    idle_time: Number = 0.0
    """Seconds for which it waits for other stages: the bubbles."""
    optimizer_time: Number = 0.0
    """Seconds of the optimizer's step."""
    module_times: Mapping[str, tuple[Number, Number]] = field(default_factory=dict)
    """Each module's own seconds of compute and of communication."""
    timeline: tuple[tuple[tuple[str, Number, Number], ...], ...] = ()
    """For each stage, what it does from when to when. A long one is thinned."""
    peak_memory: Count = 0
    """Bytes on the fullest rank, at the fullest moment of a step."""
    peak_at: str = ""
    """That moment."""
    peak_parts: Mapping[str, Count] = field(default_factory=dict)
    """What takes the memory then."""
    memory_curve: Mapping[str, tuple[Count, ...]] = field(default_factory=dict)
    """Bytes in the course of the forward, the backward and the optimizer's step: the most in each run of ops."""
    conversions: Mapping[str, Count] = field(default_factory=dict)
    """How many tensors go through each kind of collective in a step. Small ones are merged when they run."""
    slices: Mapping[str, Count] = field(default_factory=dict)
    """The modules that run in slices of tokens, each with their number."""
    without_rule: Mapping[str, Number] = field(default_factory=dict)
    """The seconds taken by each op that runs replicated because it has no rule."""
    gap: Number = 0.0
    """How far the solver's answer may be from the best one of the last program that it solved, as a share."""
    by_turns: bool = False
    """Whether that program chose for one axis alone. On a large graph with several axes, they take turns."""
    fixed_strategies: Comparison = field(default_factory=dict, compare=False)
    """What `Plan.comparison()` has found, once it has been called."""

    @property
    def step_time(self) -> float:
        """Seconds for forward, backward and optimizer."""
        return self.compute_time + self.communication_time + self.idle_time + self.optimizer_time


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanSpec:
    """Its contract is its mesh and its parameters' layouts. All else can be worked out again."""

    mesh: Mesh
    """How the ranks are arranged."""
    layouts: Mapping[str, Layout]
    """For each name in `named_parameters()`, one SBP for each axis."""
    shapes: Mapping[str, Shape]
    """The shape of each parameter."""
    machine: MachineSpec
    """The rates that it was priced by."""
    strategy: str = "auto"
    """The setting that it was made with."""
    optimizer: str = "adamw"
    """Likewise."""
    memory_limit: Count | None = None
    """The bytes that it had to fit in."""
    regathered: tuple[str, ...] = ()
    """Parameters whose converted copies are dropped after the forward, and made again for the backward."""
    recomputed: tuple[tuple[str, ...], ...] = ()
    """Runs of modules whose activations are dropped after the forward, and computed again for the backward."""
    recomputed_ops: tuple[tuple[str, ...], ...] = ()
    """Runs of modules in which that is done only for cheap ops whose operands are saved anyway, such as activations."""
    microbatches: Annotated[int, described("a whole number, 1 or more", ge=1)] = 1
    """Into how many slices a call cuts each rank's rows, to run them in turn."""
    stage_modules: tuple[tuple[str, ...], ...] = ()
    """If the mesh's first axis has stages, the modules that each runs. Their parameters are `On` that stage."""
    defers_weight_gradients: bool = False
    """Whether a stage puts off its weights' gradients into the time that it would wait."""
    extra_turns: Annotated[int, described("a whole number, 0 or more", ge=0)] = 0
    """How many more microbatches a stage may have under way than a full pipeline needs. They hide a slow link."""
    slice_bytes: Annotated[int, described("a whole number, 1 or more", ge=1)] | None = None
    """An output head, a wide MLP or attention whose tensors are larger runs in slices of tokens, of this size."""
    defers_outputs: bool = False
    """Whether outputs beside the loss, such as a cache, are left to be computed when they are read. Logits are so
    whenever they are sliced."""
    offloaded: tuple[Literal["optimizer state", "parameters"], ...] = ()
    """What lies in the host's memory, as nothing else fits a GPU's."""
    autocast: str | None = None
    """The dtype under which the forward runs, if the setting gave one."""
    compressed: Mapping[str, tuple[Count, ...]] = field(default_factory=dict)
    """For some parameters, the axes on which the gradient is left P, for an optimizer of `dgc` to exchange."""
    obstacle: str | None = None
    """Why the example gave no graph, if it gave none. Nothing was then searched, and there is no forecast."""
    forecast: Forecast = field(default_factory=Forecast)
    """What a step is predicted to cost."""
    choices: Mapping[str, tuple[str, tuple[Choice, ...]]] = field(default_factory=dict, compare=False)
    """For each op's place in the graph: the call that was priced there, and what it does on each axis. A cache."""

    @property
    def stages(self) -> int:
        """How many stages the model is cut into: 1 unless it is a pipeline."""
        return len(self.stage_modules) or 1

    @property
    def is_sliced(self) -> bool:
        """Whether anything runs in turns."""
        return self.microbatches > 1 or self.slice_bytes is not None
