"""SBPs: how a tensor lies on one mesh axis. A layout is a tuple with one SBP for each axis.

Equal SBPs are the same object, so layouts hash and compare at the speed of pointers.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from shardplan.errors import ShardplanError


class S:
    """Split along `dim`, in balanced parts: of N entries on n ranks, the first N mod n ranks get one more.

    The dim is seen as (outer, m, inner), and m is what is split. `S(1, outer=3)` gives each rank its part of each
    third of a fused QKV weight; `S(1, inner=64)` keeps heads of 64 entries whole.
    """

    __slots__ = ("__weakref__", "dim", "inner", "outer")
    dim: int
    outer: int
    inner: int

    def __new__(cls, dim: int, outer: int = 1, inner: int = 1) -> S:
        if not (type(dim) is type(outer) is type(inner) is int and outer > 0 and inner > 0):
            raise ShardplanError(
                f"S takes an integer dim and positive integers outer and inner, not S({dim!r}, {outer!r}, {inner!r})."
            )
        split = _splits.get((dim, outer, inner))
        if split is None:
            split = object.__new__(cls)
            for name, value in (("dim", dim), ("outer", outer), ("inner", inner)):
                object.__setattr__(split, name, value)
            split = _splits.setdefault((dim, outer, inner), split)
        return split

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("An SBP can't be changed. Make a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return S, (self.dim, self.outer, self.inner)

    def __repr__(self) -> str:
        outer = f", outer={self.outer}" if self.outer > 1 else ""
        inner = f", inner={self.inner}" if self.inner > 1 else ""
        return f"S({self.dim}{outer}{inner})"


_splits: WeakValueDictionary[tuple[int, int, int], S] = WeakValueDictionary()


class Unsplit:
    """An SBP under which every rank holds the whole shape. `B` and `P` are the only two."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return self._name


B = Unsplit("B")
"""Broadcast: every rank holds the whole value."""

P = Unsplit("P")
"""Partial sum: the value is the sum of what the ranks hold."""

SBP = S | Unsplit
Layout = tuple[SBP, ...]


def replicated(axes: int) -> Layout:
    """The layout that is B on every axis."""
    return (B,) * axes


def without_partial(layout: Layout) -> Layout:
    """`layout` with B in place of P."""
    return tuple(B if sbp is P else sbp for sbp in layout)


def summed_on(axes: Collection[int], layout: Layout) -> Layout:
    """`layout` with P in place of B on `axes`."""
    return tuple(P if axis in axes and sbp is B else sbp for axis, sbp in enumerate(layout))


def layout_text(layout: Layout) -> str:
    """A layout as users write it: no brackets for one axis."""
    return repr(layout[0]) if len(layout) == 1 else repr(layout)


def parse_layout(text: str) -> Layout:
    """What `layout_text` gives, with or without the brackets."""
    split = r"S\((-?\d{1,9})(?:,(?:outer=)?(\d{1,18}))?(?:,(?:inner=)?(\d{1,18}))?\)"
    one, bare = f"(?:{split}|([BP]))", "".join(text.split())
    if not re.fullmatch(rf"{one}(,{one})*,?|\({one}(,{one})*,?\)", bare, re.IGNORECASE):
        raise ShardplanError(
            f"{text!r} is not a layout. Write one SBP for each axis, such as S(0) or (B, S(1, outer=3))."
        )
    return tuple(
        (B if whole in "Bb" else P) if whole else S(int(dim), int(outer or 1), int(inner or 1))
        for dim, outer, inner, whole in re.findall(one, bare, re.IGNORECASE)
    )
