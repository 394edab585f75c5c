"""The settings of `parallelize`, `plan` and `verify`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Annotated, Any, get_args

from shardplan.checks import Amount, check_fields, check_names, described, listed
from shardplan.errors import ShardplanError
from shardplan.ir.compression import Compression
from shardplan.ir.optimizer_costs import OPTIMIZERS
from shardplan.ir.strategies import Fixed, Strategy
from shardplan.layout.machine import MachineSpec
from shardplan.units import parse_size

_Flag = Annotated[bool, described("True or False")]
_Pins = Annotated[Mapping[str, Any], described('a mapping of name patterns to SBPs, as in {"*.embed": S(0)}')]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keyword settings that `parallelize`, `plan` and `verify` take."""

    strategy: Strategy | Fixed = "auto"
    """`"auto"` searches all plans. The others restrict the same search: `"data"` keeps parameters B and splits the
    batch; `"zero"` also splits parameters at rest and gathers them for use; `"tensor"` splits parameters and uses them
    where they lie; `"pipeline"` puts stages on the mesh's first axis; `"replicate"` splits nothing. A `Fixed`
    restricts it to one layout."""
    machine: MachineSpec | None = None
    """The rates that price a plan. None measures this machine."""
    memory_limit: int | None = None
    """The most bytes that a rank may need in a step like the example's. Text such as "24GiB" will do. None means the
    machine's memory."""
    microbatches: Annotated[int, described("None or a whole number, 1 or more", ge=1)] | None = None
    """Into how many slices a call cuts each rank's rows, to run them in turn. The results are those of the whole
    batch. None lets the search choose, which slices only to fit the memory."""
    autocast: Any = None
    """`torch.bfloat16` or `torch.float16`, or its name: the forward runs under `torch.autocast`. `plan` then prices
    mixed precision, also for a GPU that is not there."""
    optimizer: str = "adamw"
    """Whose time and state the plan counts: "adamw", "adam", "sgd", "momentum", "adagrad", "rmsprop" or "adafactor"."""
    pins: _Pins = field(default_factory=dict)
    """Layouts that parameters must have, by shell-style patterns of their names or their modules'. Later ones win."""
    ignore_pins: _Flag = False
    """Search as if there were no pins."""
    computation_cost_ratio: Amount = 1.0
    """Multiplies predicted compute time, the optimizer's included, so that larger values favour splitting."""
    transfer_cost: Amount | None = None
    """Seconds that each collective costs, and that nothing can hide. None means the machine's."""
    wait_time: Amount | None = None
    """Seconds that each collective costs unless other work hides it. None means the latency of its link."""
    overlap: _Flag = True
    """Whether collectives are taken to go on while ops run."""
    compile: _Flag = False
    """Whether Inductor fuses each rank's pointwise ops and reductions. Without a compiler, it warns and does not."""
    compression: Compression | None = None
    """Lets the plan leave gradients unsummed on the axes where a compressed exchange is cheaper. It is lossy."""
    timeout: Annotated[float, described("a finite number, 1 or more", ge=1, le=sys.float_info.max)] = 300.0
    """Seconds that a rank waits for the others before it raises, naming the absent ones. It warns after a tenth of
    them. A `timedelta` will do too. Once given, it holds for everything that Shardplan does in the process."""

    def __post_init__(self) -> None:
        own = vars(self)
        own["optimizer"] = str(getattr(self.optimizer, "__name__", self.optimizer)).lower().removeprefix("dgc")
        own["pins"] = {} if self.pins is None else self.pins
        if isinstance(self.timeout, timedelta):
            own["timeout"] = self.timeout.total_seconds()
        if self.autocast is not None:
            own["autocast"] = str(self.autocast).removeprefix("torch.")
            if self.autocast not in ("bfloat16", "float16"):
                raise ShardplanError(f"autocast must be None, torch.bfloat16 or torch.float16, not {self.autocast!r}.")
        if self.memory_limit is not None:
            own["memory_limit"] = parse_size(self.memory_limit, "memory_limit")
        for name, choices in (("strategy", get_args(Strategy)), ("optimizer", tuple(OPTIMIZERS))):
            if own[name] not in choices and not (name == "strategy" and isinstance(self.strategy, Fixed)):
                raise ShardplanError(f"{name}={own[name]!r} is unknown. Choose from {listed(choices)}.")
        if not isinstance(self.machine, MachineSpec | None):
            raise ShardplanError(f'machine must be a Machine, such as Machine.preset("h100"), not {self.machine!r}.')
        if not isinstance(self.compression, Compression | None):
            raise ShardplanError(
                f"compression must be None or a shardplan.dgc.Compression(), not {self.compression!r}."
            )
        check_fields(self)
        own["timeout"] = min(self.timeout, 1e8)  # Backends count in fewer bits.


def config_from(settings: Mapping[str, Any]) -> Config:
    check_names(settings, [each.name for each in fields(Config)], "setting")
    return Config(**settings)
