"""Fitting a rule's pattern to the shapes of one call."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardplan.caches import size_cache
from shardplan.errors import ShardplanError
from shardplan.layout.shards import Shape

Dim = tuple[str, ...]
"""The factors whose product is a dim, outermost first. Digits stand for themselves."""

ELLIPSIS = "..."
_TOKEN = re.compile(r"\(([^()]*)\)|(\S+)")


class Fit(NamedTuple):
    tensors: tuple[tuple[Dim, ...], ...]
    """The dims of each operand that is present, then of each result that is."""
    sizes: dict[str, int]

    def names(self, declared: str) -> list[str]:
        """The factors of this call in a list such as `"... n"`."""
        words = declared.split()
        return [name for name in self.sizes if name in words or (name.startswith(ELLIPSIS) and ELLIPSIS in words)]


@size_cache(1 << 12)
def _parse(side: str) -> tuple[tuple[Dim, ...], ...]:
    return tuple(
        tuple(tuple((product or name).split()) for product, name in _TOKEN.findall(entry)) for entry in side.split(",")
    )


def fit(pattern: str, inputs: Sequence[Shape | None], outputs: Sequence[Shape | None], known: Mapping[str, int]) -> Fit:
    """Name every dim of every tensor, and find the size of every factor. Absent tensors are None."""

    def mismatch(why: str) -> ShardplanError:
        return ShardplanError(f"The pattern {pattern!r} does not fit shapes {list(inputs)} -> {list(outputs)}: {why}.")

    if pattern.count("->") != 1:
        raise mismatch("it needs one '->'")
    left, right = pattern.split("->")
    entries = (_parse(left) if inputs or left.strip() else ()), _parse(right)
    if tuple(map(len, entries)) != (len(inputs), len(outputs)):
        raise mismatch("it needs one entry for each tensor argument and each result")

    tensors, shapes = [], []
    for entry, shape in zip((*entries[0], *entries[1]), (*inputs, *outputs), strict=True):
        if shape is None:
            continue
        dims = list(entry)
        if (ELLIPSIS,) in dims:
            at = dims.index((ELLIPSIS,))
            dims[at : at + 1] = [(f"{ELLIPSIS}{back}",) for back in range(len(shape) - len(dims) + 1, 0, -1)]
        if len(dims) != len(shape):
            raise mismatch(f"an entry has {len(dims)} dims for shape {shape}")
        tensors.append([(str(size),) if dim == ("_",) else dim for dim, size in zip(dims, shape, strict=True)])
        shapes.append(shape)

    sizes = _solve(
        [pair for dims, shape in zip(tensors, shapes, strict=True) for pair in zip(dims, shape, strict=True)], known
    )
    operands = sum(shape is not None for shape in inputs)
    for index, (dims, shape) in enumerate(zip(tensors, shapes, strict=True)):
        for at, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            if not all(name in sizes for name in dim):
                raise mismatch(f"the factors of ({' '.join(dim)}) are unknown; give one in sizes=")
            if math.prod(sizes[name] for name in dim) != size:
                if size != 1 or index >= operands:
                    raise mismatch(f"({' '.join(dim)}) can't be {size}")
                dims[at] = ()
    return Fit(tuple(map(tuple, tensors)), sizes)


def _solve(dims: list[tuple[Dim, int]], known: Mapping[str, int]) -> dict[str, int]:
    sizes = {name: int(name) for dim, _ in dims for name in dim if name.isdigit()} | dict(known)
    # Lone factors first; dims of size 1 last, because they may be broadcast.
    for dim, size in sorted(dims, key=lambda pair: (pair[1] == 1, len(pair[0]))) * 2:
        unknown = [name for name in dim if name not in sizes]
        if len(unknown) == 1:
            rest = math.prod(sizes[name] for name in dim if name in sizes)
            sizes[unknown[0]] = size // rest if rest else 0
    return sizes
