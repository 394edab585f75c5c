"""`inputs="local"`: joining the ranks' batches into the global one, and handing each rank its rows of the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.api.local_losses import tracked
from shardplan.comm import world
from shardplan.comm.agreement import numbers_from_all, require_same
from shardplan.comm.boxes import recut
from shardplan.core.errors import ShardplanError
from shardplan.core.sbp import B, S
from shardplan.core.shards import Range, grid_of
from shardplan.engine.leaves import Arguments, Path, argument_name, by_key, leaves, with_argument_leaves, with_leaves
from shardplan.tensor.form import dense_form
from shardplan.tensor.global_tensor import GlobalTensor, gather, shard_of, wrap

Padding = Mapping[str | int, float]
Counts = tuple[int, ...]
"""How many rows each rank passed."""

SAME_BUT_FOR_ROWS = (
    'Under inputs="local" every rank must make the same call. Only tensors with as many rows as the first one may '
    "differ; pass anything else that differs by row as such a tensor."
)


def check_inputs(inputs: object, padding: object) -> None:
    if inputs not in ("global", "local"):
        raise ShardplanError(f"inputs={inputs!r} is unknown. Choose 'global' (the same batch on all ranks) or 'local'.")
    if padding is not None and inputs != "local":
        raise ShardplanError('padding is for batches that differ between ranks. Pass inputs="local", or leave it out.')
    if not isinstance(padding, Mapping | None) or not all(isinstance(x, int | float) for x in (padding or {}).values()):
        raise ShardplanError(
            f"padding must map arguments, by keyword or position, to numbers, as in {{'labels': -100}}, not "
            f"{padding!r}."
        )


def _may_be_batch(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, GlobalTensor) and x.layout == torch.strided and x.ndim > 0


def join_batches(args: Sequence[Any], kwargs: Mapping[str, Any], padding: Padding) -> tuple[Arguments, Counts]:
    """The arguments of the global call. A tensor is part of the batch if it has as many rows as the first one."""
    tensors = {path: x for path, x in leaves(by_key(args, kwargs)) if _may_be_batch(x)}
    facts = {argument_name(path): f"{x.ndim} dim(s) of {x.dtype}" for path, x in tensors.items()}
    require_same({"the call": "a forward", **facts}, SAME_BUT_FOR_ROWS)
    if not tensors:
        raise ShardplanError('inputs="local" joins the tensors that the ranks pass, but no argument has rows.')
    sizes = map(iter, numbers_from_all([size for x in tensors.values() for size in x.shape], "a join of batches"))
    by_rank = [{path: tuple(itertools.islice(each, x.ndim)) for path, x in tensors.items()} for each in sizes]
    shapes = {path: [each[path] for each in by_rank] for path in tensors}
    counts = tuple(shape[0] for shape in next(iter(shapes.values())))
    batch = {path: each for path, each in shapes.items() if tuple(shape[0] for shape in each) == counts}
    fills = {path: padding.get(path[-1], padding.get(path[0])) for path in batch}
    rows = {path: [shape[1:] for shape in each if shape[0]] or [each[0][1:]] for path, each in batch.items()}
    if ragged := [path for path in batch if len(set(rows[path])) > 1 and fills[path] is None]:
        usual = {path[-1]: -100 if "label" in str(path[-1]) else 0 for path in ragged}
        raise ShardplanError(
            f"The ranks' batches can't be joined: by rank, {argument_name(ragged[0])} has the shapes "
            f"{batch[ragged[0]]}. Pad every batch to one length, or pass parallelize the values to pad with, as in "
            f"padding={ {**padding, **usual} }."
        )

    def join(path: Path, x: Any) -> Any:
        if path not in batch:
            return x
        shape = (len(x), *map(max, zip(*rows[path], strict=True)))
        if x.shape != shape:
            amounts = [each for old, new in zip(x.shape[::-1], shape[::-1], strict=True) for each in (0, new - old)]
            x = torch.nn.functional.pad(x, amounts, value=fills[path]) if len(x) else x.reshape(shape)
        return _Join.apply(x, counts)

    return with_argument_leaves(join, args, kwargs), counts


def own_rows(returned: Any, counts: Counts) -> Any:
    """`returned`, with this rank's rows in place of each tensor that has a row for each of the global batch."""

    def take(path: Path, x: Any) -> Any:
        batched = isinstance(x, Tensor) and x.layout == torch.strided and x.ndim and len(x) == sum(counts)
        return tracked(_Take.apply(x, counts), counts) if batched else x

    return with_leaves(take, returned)


def _joined(x: Tensor, counts: Counts) -> Tensor:
    whole = x.new_empty((sum(counts), *x.shape[1:]))
    parts = whole.split(counts)
    parts[world.rank()].copy_(x)
    world.everyone(x.device).exchange([parts[world.rank()]] * len(counts), parts, "a join of batches")()
    return whole


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: Counts) -> Tensor:
        ctx.counts = counts
        return _joined(x, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gather(grad).split(ctx.counts)[world.rank()], None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: Counts) -> Tensor:
        ctx.counts, ctx.cut = counts, None
        if not isinstance(x, GlobalTensor) or all(sbp is B for sbp in x.sbp):
            return (x._local if isinstance(x, GlobalTensor) else x).split(counts)[world.rank()].clone()
        mesh, layout = x.mesh, (S(0),) * x.mesh.ndim
        held = [grid_of(x.shape, layout).ranges(layout, mesh, mesh.coordinate(rank)) for rank in range(mesh.size)]
        starts = itertools.accumulate(counts, initial=0)
        wanted = [[Range(*rows), *held[0][1:]] for rows in zip(starts, counts, strict=False)]
        ctx.cut = held, wanted, dense_form(x.shape, x, mesh, layout)
        return recut(shard_of(x, layout, mesh), held, wanted, layout, mesh).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.cut is None:
            return _joined(grad, ctx.counts), None
        held, wanted, form = ctx.cut
        return wrap(recut(grad, wanted, held, form.layout, form.mesh), form), None
