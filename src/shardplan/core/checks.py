"""Checks of the names and numbers that users pass."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from shardplan.core.errors import ShardplanError


def check_names(given: Collection[str], known: Collection[str], noun: str) -> None:
    if unknown := [name for name in given if name not in known]:
        guesses = [guess for name in unknown for guess in difflib.get_close_matches(name, known, 1)]
        hint = f" Did you mean {listed(guesses)}?" if guesses else ""
        raise ShardplanError(f"Unknown {noun} {listed(unknown)}.{hint} The {noun}s are {listed(known)}.")


def listed(names: Collection[Any]) -> str:
    return ", ".join(map(repr, names))


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ShardplanError(f"{name} must be an integer, {least} or more, not {value!r}.")


def check_amount(name: str, value: Any) -> None:
    """It may be a tensor of one entry."""
    number = value.item() if hasattr(value, "numel") and value.numel() == 1 else value
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ShardplanError(f"{name} must be a finite number, 0 or more, not {value!r}.")
