"""What a row kernel computes: a list of terms, each of which is a row, or one number for a row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

REDUCTIONS = "sum", "amax"


class Term(NamedTuple):
    op: str
    width: int
    operands: tuple[int, ...] = ()
    """Earlier terms."""
    detail: Any = None
    """Which array, number or column it starts from."""


class Sink(NamedTuple):
    term: int
    array: int
    sums_rows: bool
    """Whether its array has a row for each task, which gets the sum of that task's rows."""


class Formula(NamedTuple):
    """What a kernel is compiled for. Its arguments are the arrays; their offsets and strides; sizes; and numbers."""

    terms: tuple[Term, ...]
    sinks: tuple[Sink, ...]
    dtypes: tuple[torch.dtype, ...]
    """Of the arrays."""
    axes: int
    """How many dims count the rows."""
    free_widths: int
    """A term's width of −1, −2, ... is an argument, so that new lengths need no new kernel."""
    numbers: int
