"""SBPs: how a tensor lies on one mesh axis. A layout is a tuple with one SBP for each axis.

Equal SBPs are the same object, so layouts hash and compare at the speed of pointers.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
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


class On(S):
    """The rank at `index` on the axis holds the whole value, and the others nothing. A stage's weights lie so.

    It counts as a split, of a piece of one entry in front of dim 0. A scalar can't lie so.
    """

    __slots__ = ("index",)
    index: int

    def __new__(cls, index: int) -> On:
        if type(index) is not int or index < 0:
            raise ShardplanError(f"On takes a rank's index on the axis, 0 or more, not {index!r}.")
        if index not in _places:
            place = object.__new__(cls)
            for name, value in (("dim", 0), ("outer", 1), ("inner", 1), ("index", index)):
                object.__setattr__(place, name, value)
            _places.setdefault(index, place)
        return _places[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return On, (self.index,)

    def __repr__(self) -> str:
        return f"On({self.index})"


_places: dict[int, On] = {}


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


def unplaced(layout: Layout) -> Layout:
    """`layout` with B in place of `On`."""
    return tuple(B if isinstance(sbp, On) else sbp for sbp in layout) if On in map(type, layout) else layout


def permuted(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout of `x.permute(dims)`, if `x` has this one."""
    return tuple(S(dims.index(x.dim), x.outer, x.inner) if type(x) is S else x for x in layout)


def summed_on(axes: Collection[int], layout: Layout) -> Layout:
    """`layout` with P in place of B on `axes`."""
    return tuple(P if axis in axes and sbp is B else sbp for axis, sbp in enumerate(layout))


def layout_text(layout: Layout) -> str:
    """A layout as users write it: no brackets for one axis."""
    return repr(layout[0]) if len(layout) == 1 else repr(layout)


def parse_layout(text: str) -> Layout:
    """What `layout_text` gives, with or without the brackets."""
    split = r"S\((-?\d{1,9})(?:,(?:outer=)?(\d{1,18}))?(?:,(?:inner=)?(\d{1,18}))?\)"
    one, bare = f"(?:{split}|([BP])|On\\((\\d{{1,7}})\\))", "".join(text.split())
    if not re.fullmatch(rf"{one}(,{one})*,?|\({one}(,{one})*,?\)", bare, re.IGNORECASE):
        raise ShardplanError(
            f"{text!r} is not a layout. Write one SBP for each axis, such as S(0) or (B, S(1, outer=3))."
        )
    return tuple(
        (B if whole in "Bb" else P) if whole else On(int(at)) if at else S(int(dim), int(outer or 1), int(inner or 1))
        for dim, outer, inner, whole, at in re.findall(one, bare, re.IGNORECASE)
    )
