"""Views that rearrange dims. Any split that keeps shards whole passes through them, and so does P."""

from __future__ import annotations

import itertools
import math
import operator

from shardplan.layout.rule import Rule, TensorSpec
from shardplan.layout.shards import Shape
from shardplan.ops.notation import Outputs, dims, pattern, replaced, words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import sample


def _view(before: list[str], after: list[str]) -> Rule:
    return Rule(pattern([before], [after]), split=words(before), linear_in=[{0}], kind="view")


@rule(aten.squeeze.default, samples=[sample((2, 1, 3))])
@rule(aten.squeeze.dim, aten.unsqueeze.default, samples=[sample((2, 1, 3), 1), sample((2, 3), 0)])
@rule(aten.squeeze.dims, samples=[sample((2, 1, 3), [0, 1])])
@rule(
    aten.view.default,
    aten._unsafe_view.default,
    samples=[sample((3, 4, 2), [12, -1]), sample((2, 12), [2, 3, 4]), sample((6, 4), [4, 6]), sample((0, 4), [2, 0])],
)
def reshape(x: TensorSpec, *, outputs: Outputs) -> Rule:
    before, after = x.shape, outputs[0].shape
    pieces = _shared_pieces(before, after) if x.numel else {}
    return Rule(
        pattern([_in_pieces(before, pieces)], [_in_pieces(after, pieces)]),
        split=words(pieces),
        sizes={name: end // start for name, (start, end) in pieces.items()},
        linear_in=[{"x"}],
        kind="view",
        local=lambda shard, x: x.reshape(*shard.shapes[0] or [()]),
    )


def _spans(shape: Shape) -> list[tuple[int, int]]:
    """For each dim, the product of the dims before it, without it and with it."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def _shared_pieces(before: Shape, after: Shape) -> dict[str, tuple[int, int]]:
    """The spans of the flat index that lie within one dim of each shape. These are what a reshape keeps whole."""
    pieces = {}
    for (i, a), (j, b) in itertools.product(enumerate(_spans(before)), enumerate(_spans(after))):
        start, end = math.lcm(a[0], b[0]), math.gcd(a[1], b[1])
        if end > start and end % start == 0:
            pieces[f"d{i}_{j}"] = (start, end)
    return pieces


def _in_pieces(shape: Shape, pieces: dict[str, tuple[int, int]]) -> list[str]:
    if not pieces:
        return ["_"] * len(shape)
    entries = []
    for at, end in _spans(shape):
        factors = []
        for name, piece in pieces.items():
            if at <= piece[0] and piece[1] <= end:
                factors += [str(piece[0] // at), name]
                at = piece[1]
        entries.append(f"({words(name for name in [*factors, str(end // at)] if name != '1')})")
    return entries


@rule(aten.alias.default, aten.detach.default, aten.lift_fresh.default, samples=[sample((3, 4))])
def alias(x: TensorSpec) -> Rule:
    return _view(dims(x.ndim), dims(x.ndim))


@rule(aten.permute.default, samples=[sample((2, 3, 4), [2, 0, -2])])
def permute(x: TensorSpec, order: list[int]) -> Rule:
    names = dims(x.ndim)
    return _view(names, [names[dim] for dim in order])


@rule(aten.transpose.int, samples=[sample((2, 3, 4), 0, -1), sample((), 0, 0)])
def transpose(x: TensorSpec, a: int, b: int) -> Rule:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(x, order)


@rule(aten.t.default, samples=[sample((3, 4)), sample((3,))])
def t(x: TensorSpec) -> Rule:
    return transpose(x, 0, -1)


@rule(aten.expand.default, samples=[sample((3, 1), [2, -1, 4]), sample((), [3])])
def expand(x: TensorSpec) -> Rule:
    return Rule(
        "... -> ...", split="...", linear_in=[{"x"}], kind="view", local=lambda shard, x: x.expand(shard.shapes[0])
    )


@rule(aten.unfold.default, samples=[sample((3, 7, 2), 1, 3, 2)])
def unfold(x: TensorSpec, dim: int) -> Rule:
    names = dims(x.ndim, [dim])
    return _view(names, [*names, "_"])


@rule(aten.diagonal.default, samples=[sample((3, 4, 5), 0, 0, -1)])
def diagonal(x: TensorSpec, offset: int, a: int, b: int) -> Rule:
    names = dims(x.ndim, [a, b])
    return _view(names, [*(name for name in names if name != "_"), "_"])


@rule(aten.view_as_real.default, samples=[sample(lambda: aten.complex(*aten.randn([2, 3, 4]).double()))])
def view_as_real(x: TensorSpec) -> Rule:
    return _view(dims(x.ndim), [*dims(x.ndim), "_"])


@rule(aten.view_as_complex.default, samples=[sample((3, 4, 2))])
def view_as_complex(x: TensorSpec) -> Rule:
    names = dims(x.ndim, [-1])
    return _view(names, replaced(names, -1))
