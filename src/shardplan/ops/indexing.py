"""Embeddings, and reading and writing at indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, dims, pattern, replaced, tensor_argument_names, words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import integers, sample


def own_indices(shard: Shard, factor: str, indices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`indices` counted from this rank's first entry, and a mask of those that belong to other ranks.

    An index outside `size` belongs to no rank. It stays out of range, so that the op refuses it as in one process.
    """
    shifted = indices - shard.start(factor)
    elsewhere = (shifted < 0) | (shifted >= getattr(shard.sizes, factor))
    return shifted, elsewhere & (indices >= 0) & (indices < size)


@rule(aten.embedding.default, samples=[sample((7, 4), integers((3, 2), 7)), sample((2, 3), integers((), 2))])
def embedding(table: TensorSpec, ids: TensorSpec) -> Rule:
    size = table.shape[0]

    def local(shard: Shard, table: Tensor, ids: Tensor) -> Tensor:
        if "v" not in shard.factors:
            return aten.embedding(table, ids)
        ids, elsewhere = own_indices(shard, "v", ids, size)
        return aten.embedding(table, ids.masked_fill(elsewhere, 0)).masked_fill_(elsewhere.unsqueeze(-1), 0)

    return Rule(
        "v d, ... -> ... d",
        split="... d",
        summed="v",
        contiguous="v",
        work=lambda local: 2 * local.outputs[0],
        local=local,
    )


@rule(
    aten.embedding_dense_backward.default,
    samples=[
        sample((3, 4, 2), integers((3, 4), 5), 5, padding, scaled) for padding, scaled in ((-1, False), (3, True))
    ],
)
def embedding_backward(grad: TensorSpec, ids: TensorSpec, size: int, padding: int, scaled_by_count: bool) -> Rule:
    def local(shard: Shard, grad: Tensor, ids: Tensor) -> Tensor:
        if "v" not in shard.factors:
            return aten.embedding_dense_backward(grad, ids, size, padding, scaled_by_count)
        rows = shard.sizes.v
        shifted, elsewhere = own_indices(shard, "v", ids, size)
        # Ids that are not this rank's go to one more row, which counts as padding.
        shifted = shifted.masked_fill(elsewhere | (ids == padding), rows)
        return aten.embedding_dense_backward(grad, shifted, rows + 1, rows, scaled_by_count)[:rows]

    return Rule(
        "... d, ... -> v d",
        split="v d",
        summed="" if scaled_by_count else "...",
        contiguous="v",
        linear_in=[{"grad"}],
        local=local,
    )


@rule(aten.index_select.default, samples=[sample((3, 4, 2), 1, integers((5,), 4))])
def index_select(x: TensorSpec, dim: int, index: TensorSpec) -> Rule | None:
    if not x.ndim or not index.ndim:
        return None
    names = dims(x.ndim, [dim])
    return Rule(
        pattern([names, ["i"]], [replaced(names, dim, "i")]),
        split=words([*names, "i"]),
        linear_in=[{"x"}],
        work=lambda local: 2 * local.outputs[0],
    )


@rule(aten.index_add.default, samples=[sample((3, 4, 2), 1, integers((5,), 4), (3, 5, 2))])
def index_add(x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec) -> Rule | None:
    if not x.ndim or not index.ndim:
        return None
    names = dims(x.ndim, [dim])
    return Rule(
        pattern([names, ["i"], replaced(names, dim, "i")], [names]),
        split=words(names),
        summed="i",
        addends={"x"},
        linear_in=[{"x", "source"}],
    )


def _shared_dims(dim: int, specs: Sequence[TensorSpec]) -> list[str] | None:
    """A factor for each dim but `dim` on which all of `specs` agree."""
    if len({spec.ndim for spec in specs}) > 1 or not specs[0].ndim:
        return None
    uneven = [at for at, sizes in enumerate(zip(*(spec.shape for spec in specs), strict=True)) if len(set(sizes)) > 1]
    return dims(specs[0].ndim, [dim, *uneven])


@rule(aten.gather.default, samples=[sample((3, 4, 5), 1, integers((3, 6, 2), 4))])
def gather(x: TensorSpec, dim: int, index: TensorSpec) -> Rule | None:
    if not (names := _shared_dims(dim, [x, index])):
        return None
    picked = replaced(names, dim, "i")
    return Rule(pattern([names, picked], [picked]), split=words(picked), linear_in=[{"x"}])


_SCATTER = ((3, 4, 5), 1, integers((3, 1, 2), 4))


@rule(aten.scatter.src, aten.scatter_add.default, samples=[sample(*_SCATTER, (3, 2, 5))])
@rule(aten.scatter.value, samples=[sample(*_SCATTER, 2.0)])
@rule(aten.scatter_reduce.two, samples=[sample(*_SCATTER, (3, 1, 2), "amax")])
def scatter(x: TensorSpec, dim: int, *, op: Op, named: Named) -> Rule | None:
    specs = [named[name] for name in tensor_argument_names(op)]
    names = _shared_dims(dim, specs)
    return Rule(pattern([names] * len(specs), [names]), split=words(names)) if names else None


def _indexed(
    x: TensorSpec, indices: Sequence[TensorSpec | None]
) -> tuple[list[str], list[list[str]], list[str]] | None:
    """The entries of `x`, of each index and of `x[indices]`. Factors of the indices start with i."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    names, picked = dims(x.ndim, given), dims(max(index.ndim for index in given.values()), prefix="i")
    rest = [name for name in names if name != "_"]
    # The indices' dims stand where the indexed dims were if those are adjacent, and first otherwise.
    at = min(given) if max(given) - min(given) < len(given) else 0
    entries = [picked[len(picked) - index.ndim :] if index else [] for index in indices]
    return names, entries, [*rest[:at], *picked, *rest[at:]]


_INDICES: list[list[Any]] = [
    [None, integers((5, 1), 4), integers((3,), 2)],
    [integers((5,), 3), None, integers((5,), 2)],
]


@rule(aten.index.Tensor, aten._unsafe_index.Tensor, samples=[sample((3, 4, 2), each) for each in _INDICES])
def index(x: TensorSpec, indices: Sequence[TensorSpec | None]) -> Rule | None:
    if not (entries := _indexed(x, indices)):
        return None
    names, picks, result = entries
    return Rule(
        pattern([names, *picks], [result]),
        split=words(result),
        linear_in=[{"x"}],
        work=lambda local: 2 * local.outputs[0],
    )


@rule(
    aten.index_put.default,
    aten._unsafe_index_put.default,
    samples=[
        sample((3, 4, 2), _INDICES[0], (3, 5, 3), True),
        sample((3, 4, 2), _INDICES[1], (4,), True),
        sample((3, 4), [lambda: torch.tensor([2, 0])], (1, 4)),
        sample((3, 4), [lambda: torch.tensor([2, 0])], ()),
    ],
)
def index_put(x: TensorSpec, indices: Sequence[TensorSpec | None], values: TensorSpec, accumulate: bool) -> Rule | None:
    if not (entries := _indexed(x, indices)):
        return None
    names, picks, written = entries
    return Rule(
        pattern([names, *picks, written[len(written) - values.ndim :]], [names]),
        split=words(names),
        summed=words(name for name in written if name.startswith("i")) if accumulate else "",
        addends={"x"},
    )
