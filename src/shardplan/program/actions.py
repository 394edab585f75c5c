"""What an instruction does, as data. The executor makes a rank's kernel from each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardplan.core.graph import Call
from shardplan.core.routes import Step
from shardplan.core.rule import TensorSpec
from shardplan.core.shards import Shape
from shardplan.core.signatures import Signature


@dataclass(frozen=True, slots=True)
class Compute:
    """Run an op on shards."""

    call: Call
    signature: Signature
    orders: tuple[Shape, ...] | None = None
    """How the operands must lie in memory."""
    draw: tuple[int, int] | None = None
    """As in `Node`. The step's keys are then one more input."""


@dataclass(frozen=True, slots=True)
class Convert:
    """Take one step from a layout to another."""

    spec: TensorSpec
    order: Shape
    step: Step


@dataclass(frozen=True, slots=True)
class Start:
    """Start these steps as one collective."""

    converts: tuple[Convert, ...]


@dataclass(frozen=True, slots=True)
class Wait:
    """Wait for a collective's results."""


@dataclass(frozen=True, slots=True)
class Prepare:
    """Make the view of an operand that a faster kernel asks for."""

    function: Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Overwrite:
    """Do `action` in the memory of its first input."""

    action: Action
    through_view: bool


@dataclass(frozen=True, slots=True)
class Fused:
    """Run several actions as one compiled function. Its inputs are numbered from 0, and then each result in turn."""

    steps: tuple[tuple[Action, tuple[int, ...], int], ...]
    """Each action, what it reads, and how many results it has."""
    gives: tuple[int, ...]


Action = Compute | Convert | Start | Wait | Prepare | Overwrite | Fused
