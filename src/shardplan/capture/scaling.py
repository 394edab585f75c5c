"""Knowing what a torch call does at a new size from its traces at two other sizes, at a fraction of a trace's cost.

It is done only for functions whose ops don't depend on sizes but through their order, and whose sizes are sums and
products of those that they are given. Two traces then show which numbers are proportional to the size that varies. If
any is neither that nor constant, as a padded length is not, the call is traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from shardplan.caches import size_cache
from shardplan.capture.invocation import Invocation
from shardplan.capture.meta import TensorMeta
from shardplan.capture.traced import Tangents, Traced
from shardplan.ir.graph import Call, Graph, Node
from shardplan.layout.rule import TensorSpec
from shardplan.layout.shards import Shape
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import aten

_NAMES = """linear matmul __matmul__ mm bmm addmm baddbmm embedding layer_norm rms_norm softmax log_softmax dropout
    cross_entropy sum mean cat stack split contiguous to type_as float half bfloat16 __getitem__ view view_as reshape
    flatten unflatten squeeze unsqueeze expand expand_as transpose permute t T mT"""
_PROPORTIONAL = frozenset(_NAMES.split())
"""Beside pointwise functions. Convolutions round sizes, and so does attention on a GPU."""
_LEAST = 16
"""Smaller numbers may be dims, so they must not vary."""
_MOST_POWER = 3
"""Of the size, in a stride."""
_MOST_WITNESSES = 8


class _Witness(NamedTuple):
    sizes: Shape
    traced: Traced


_witnesses: LRUCache[Hashable, list[_Witness]] = LRUCache(1 << 10)
"""The latest traces, by the form of their calls."""


class _OutOfProportion(Exception):
    pass


class _Scale(NamedTuple):
    """The size that varies: in the two traces, and now."""

    first: int
    second: int
    new: int

    def number(self, x: int, y: int, most_power: int = 1) -> int:
        """For one that is `x` in the first trace and `y` in the second."""
        if x == y:
            return x
        first, second, new = self
        for power in range(1, most_power + 1):
            scaled, rest = divmod(x * new**power, first**power)
            if x * second**power == y * first**power and not rest and min(abs(x), abs(y), abs(scaled)) > 1:
                return scaled
        raise _OutOfProportion


@size_cache(1 << 10)
def _numbers(scale: _Scale, first: Shape, second: Shape, most_power: int = 1) -> Shape:
    return tuple([scale.number(x, y, most_power) for x, y in zip(first, second, strict=True)])


@size_cache(1 << 10)
def _spec(scale: _Scale, x: TensorSpec, y: TensorSpec) -> TensorSpec:
    if x.ndim != y.ndim or x.dtype != y.dtype or not x.numel:  # An empty slice may not be at another size.
        raise _OutOfProportion
    return TensorSpec(_numbers(scale, x.shape, y.shape), x.dtype)


def _meta(scale: _Scale, x: TensorMeta, y: TensorMeta) -> TensorMeta:
    return x.resized(_spec(scale, x.spec, y.spec).shape, _numbers(scale, x.strides, y.strides, _MOST_POWER))


def _argument(scale: _Scale, x: Any, y: Any) -> Any:
    kind = type(x)
    if kind is type(y):
        if kind is TensorSpec:
            return _spec(scale, x, y)
        if kind is int:
            return scale.number(x, y)
        if kind in (list, tuple) and len(x) == len(y):
            return kind([_argument(scale, *each) for each in zip(x, y, strict=True)])
        if x == y:
            return x
    raise _OutOfProportion


@size_cache(1 << 10)
def _call(scale: _Scale, x: Call, y: Call) -> Call:
    if x.op is not y.op or x.kwargs.keys() != y.kwargs.keys() or (x.op is aten.slice.Tensor and x.args[4:] > (1,)):
        raise _OutOfProportion
    kwargs = {name: _argument(scale, item, y.kwargs[name]) for name, item in x.kwargs.items()}
    return Call(x.op, _argument(scale, x.args, y.args), kwargs, _argument(scale, x.outputs, y.outputs))


def _graph(scale: _Scale, first: Graph, second: Graph) -> Graph:
    if first.constants or first.outline != second.outline:
        raise _OutOfProportion
    graph = dataclasses.replace(
        first,
        values=tuple([_spec(scale, *each) for each in zip(first.values, second.values, strict=True)]),
        strides=tuple(
            [_numbers(scale, *each, _MOST_POWER) for each in zip(first.strides, second.strides, strict=True)]
        ),
        nodes=tuple(
            [Node(_call(scale, x.call, y.call), *x[1:]) for x, y in zip(first.nodes, second.nodes, strict=True)]
        ),
    )
    vars(graph)["outline"] = first.outline
    return graph


class _Scaled(Traced):
    def __init__(
        self, invocation: Invocation, metas: tuple[TensorMeta, ...], scale: _Scale, first: Traced, second: Traced
    ) -> None:
        operands = (_meta(scale, *each) for each in zip(first.metas, second.metas, strict=True))
        if first.outline != second.outline or not all(map(operator.is_, operands, metas)):
            raise _OutOfProportion
        vars(self).update({name: x for name, x in vars(first).items() if name not in ("text", "digest")})
        self.invocation, self.metas, self._fragments, self._source = invocation, metas, {}, (scale, first, second)
        pairs = zip(first.results, second.results, strict=True)
        self.results = [x._replace(meta=_meta(scale, x.meta, y.meta)) for x, y in pairs]
        self.forward = _graph(scale, first.forward, second.forward)

    def fragment(self, tangents: Tangents) -> Graph:
        scale, first, second = self._source
        for (a, x), (b, y) in () if tangents in self._fragments else _pairs(first, second):
            with contextlib.suppress(_OutOfProportion):
                if tangents == tuple(
                    [
                        one and other and _numbers(scale, one, other, _MOST_POWER)
                        for one, other in zip(a, b, strict=True)
                    ]
                ):
                    return self._fragments.setdefault(tangents, _graph(scale, x, y))
        return super().fragment(tangents)


def _pairs(first: Traced, second: Traced) -> list[tuple[tuple[Tangents, Graph], tuple[Tangents, Graph]]]:
    """Of their fragments, those for the same results' gradients."""
    return [
        (x, y)
        for x in reversed(first._fragments.items())
        for y in reversed(second._fragments.items())
        if [each is None for each in x[0]] == [each is None for each in y[0]]
    ]


def traced(invocation: Invocation, metas: tuple[TensorMeta, ...]) -> Traced:
    """The same as `Traced` gives."""
    form, sizes = _form(invocation, metas)
    witnesses = _witnesses.get(form, [])
    by_places: dict[tuple[bool, ...], _Witness] = {}
    for second in witnesses:
        first = by_places.setdefault(places := tuple(map(operator.ne, sizes, second.sizes)), second)
        if first is not second and any(places):
            scale = _Scale(*(each[places.index(True)] for each in (first.sizes, second.sizes, sizes)))
            with contextlib.suppress(_OutOfProportion):
                if _numbers(scale, first.sizes, second.sizes) == sizes:
                    return _Scaled(invocation, metas, scale, first.traced, second.traced)
    found = Traced(invocation, metas)
    if _is_proportional(found) and all(each.sizes != sizes for each in witnesses):
        _witnesses[form] = [_Witness(sizes, found), *witnesses[: _MOST_WITNESSES - 1]]
    return found


def _form(invocation: Invocation, metas: Sequence[TensorMeta]) -> tuple[Hashable, Shape]:
    """All about a call but its large numbers, of which it has only the order; and those that are no strides."""
    key: Any = invocation.key
    sizes = [size for meta in metas for size in meta.spec.shape]
    steps = [
        n
        for meta in metas
        for size, stride in zip(meta.spec.shape, meta.strides, strict=True)
        for n in (stride, size * stride)
    ]
    sizes += [x for x in key if type(x) is int]
    numbers = [abs(x) for x in (*sizes, *steps)]
    ranks = {x: x if x < _LEAST else ~rank for rank, x in enumerate(sorted(set(numbers)))}
    rest = tuple([(int, x < 0) if type(x) is int else x for x in key])
    return (rest, *[meta.outline for meta in metas], tuple(map(ranks.get, numbers))), tuple(sizes)


def _is_proportional(found: Traced) -> bool:
    name, nodes = found.invocation.name, found.forward.nodes
    if name == "scaled_dot_product_attention":
        return found.metas[0].device.type == "cpu"
    return name in _PROPORTIONAL or (bool(nodes) and all(is_pointwise(node.call.op) for node in nodes))
