"""Checks of the names and numbers that users pass."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Collection
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

import msgspec

from shardplan.errors import ShardplanError, quoted

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1, description="a whole number, 0 or more")]
Number = Annotated[float, msgspec.Meta(ge=0, le=1e300, description="a finite number, 0 or more")]
"""A result. There is room to add some up."""
# What users give is multiplied and divided, and must still come to a Number.
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30, description="a finite number, 0 or more, up to 1e30")]
Positive = Annotated[
    float,
    msgspec.Meta(ge=1e-30, le=1e30, description="a positive number, with no unit and no quotes, from 1e-30 to 1e30"),
]


def described(text: str, **constraints: Any) -> msgspec.Meta:
    """For `Annotated`. `text` completes "... must be"."""
    return msgspec.Meta(description=text, **constraints)


def check_fields(record: Any, owner: str = "") -> None:
    """Check each described field of a frozen dataclass against its annotation, and convert it to that type."""
    for name, (kind, wanted) in _described_fields(type(record)).items():  # type: ignore[arg-type]
        value = getattr(record, name)
        try:
            vars(record)[name] = msgspec.convert(float(value) if isinstance(value, float) else value, kind)
        except (msgspec.ValidationError, UnicodeError, OverflowError, SystemError):  # The last two for a huge integer.
            raise ShardplanError(f"{owner}{name} must be {wanted}, not {quoted(value)}.") from None


@cache
def _described_fields(cls: type) -> dict[str, tuple[Any, str]]:
    found = {}
    for name, kind in get_type_hints(cls, include_extras=True).items():
        for each in (kind, *get_args(kind)):  # It may be one of a union's.
            if get_origin(each) is Annotated:
                found[name] = kind, each.__metadata__[0].description
    return found


def check_names(given: Collection[str], known: Collection[str], noun: str) -> None:
    if unknown := [name for name in given if name not in known]:
        guesses = [guess for name in unknown for guess in difflib.get_close_matches(name, known, 1)]
        hint = f" Did you mean {listed(guesses)}?" if guesses else ""
        raise ShardplanError(f"Unknown {noun} {listed(unknown)}.{hint} The {noun}s are {listed(known)}.")


def listed(names: Collection[Any]) -> str:
    return ", ".join(map(repr, names))


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ShardplanError(f"{name} must be an integer, {least} or more, not {quoted(value)}.")


def check_amount(name: str, value: Any) -> None:
    """It may be a tensor of one entry."""
    number = value.item() if hasattr(value, "numel") and value.numel() == 1 else value
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= cast(float, number) <= sys.float_info.max:
        raise ShardplanError(f"{name} must be a finite number, 0 or more, not {quoted(value)}.")
