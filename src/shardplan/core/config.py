"""The settings of `parallelize`, `plan` and `verify`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, Literal, get_args

from shardplan.core.checks import check_names, listed
from shardplan.core.compression import Compression
from shardplan.core.errors import ShardplanError
from shardplan.core.machine import Machine
from shardplan.core.optimizers import OPTIMIZERS
from shardplan.core.sbp import SBP
from shardplan.core.units import parse_size

Strategy = Literal["auto", "data", "zero", "tensor", "replicate"]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keyword settings that `parallelize`, `plan` and `verify` take."""

    strategy: Strategy = "auto"
    """`"auto"` searches all plans. The others restrict the same search: `"data"` keeps parameters B and splits the
    batch; `"zero"` also splits parameters at rest and gathers them for use; `"tensor"` splits parameters and uses them
    where they lie; `"replicate"` splits nothing."""
    machine: Machine | None = None
    """The rates that price a plan. None measures this machine."""
    memory_limit: int | None = None
    """The most bytes that a rank may need in a step like the example's. Text such as "24GiB" will do. None means the
    machine's memory."""
    optimizer: str = "adamw"
    """Whose time and state the plan counts: "adamw", "adam", "sgd", "momentum", "adagrad", "rmsprop" or "adafactor"."""
    pins: Mapping[str, SBP | Sequence[SBP]] = field(default_factory=dict)
    """Layouts that parameters must have, by shell-style patterns of their names or their modules'. Later ones win."""
    ignore_pins: bool = False
    """Search as if there were no pins."""
    computation_cost_ratio: float = 1.0
    """Multiplies predicted compute time, the optimizer's included, so that larger values favour splitting."""
    transfer_cost: float | None = None
    """Seconds that each collective costs, and that nothing can hide. None means the machine's."""
    wait_time: float | None = None
    """Seconds that each collective costs unless other work hides it. None means the latency of its link."""
    overlap: bool = True
    """Whether to discount sending gradients and gathering weights, which happen while ops run."""
    compile: bool = False
    """Whether Inductor fuses each rank's pointwise ops and reductions. Without a compiler, it warns and does not."""
    compression: Compression | None = None
    """Lets the plan leave gradients unsummed on the axes where a compressed exchange is cheaper. It is lossy."""
    timeout: float = 300.0
    """Seconds that a rank waits for the others before it raises, naming the absent ones. It warns after a tenth of
    them. A `timedelta` will do too. Once given, it holds for everything that Shardplan does in the process."""

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        put("optimizer", str(getattr(self.optimizer, "__name__", self.optimizer)).lower().removeprefix("dgc"))
        for name, choices in (("strategy", get_args(Strategy)), ("optimizer", tuple(OPTIMIZERS))):
            if getattr(self, name) not in choices:
                raise ShardplanError(f"{name}={getattr(self, name)!r} is unknown. Choose from {listed(choices)}.")
        if not isinstance(self.machine, Machine | None):
            raise ShardplanError(f'machine must be a Machine, such as Machine.preset("h100"), not {self.machine!r}.')
        if not isinstance(self.compression, Compression | None):
            raise ShardplanError(
                f"compression must be None or a shardplan.dgc.Compression(), not {self.compression!r}."
            )
        if self.memory_limit is not None:
            put("memory_limit", parse_size(self.memory_limit, "memory_limit"))
        put("pins", {} if self.pins is None else self.pins)
        if not isinstance(self.pins, Mapping) or not all(isinstance(pattern, str) for pattern in self.pins):
            raise ShardplanError(f'pins must map name patterns to SBPs, as in {{"*.embed": S(0)}}, not {self.pins!r}.')
        for name in ("ignore_pins", "overlap", "compile"):
            if not isinstance(getattr(self, name), bool):
                raise ShardplanError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        put("timeout", self.timeout.total_seconds() if isinstance(self.timeout, timedelta) else self.timeout)
        for name, least in (("computation_cost_ratio", 0), ("transfer_cost", 0), ("wait_time", 0), ("timeout", 1)):
            value = getattr(self, name)
            if value is None and getattr(Config, name) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
                raise ShardplanError(f"{name} must be a finite number, {least} or more, not {value!r}.")
        put("timeout", min(float(self.timeout), 1e8))  # Backends count in fewer bits.


def config_from(settings: Mapping[str, Any]) -> Config:
    check_names(settings, [each.name for each in fields(Config)], "setting")
    return Config(**settings)
