"""`embedding_bag` as an op with plain operands, so that its table can be split by rows or by columns.

torch's own op hands its backward tensors whose shapes depend on the device and on the path that its kernel takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplan.kernels.library import define
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.indexing import own_indices
from shardplan.ops.kernel import Shard
from shardplan.ops.registry import rule
from shardplan.ops.samples import integers, sample


class _Bags(NamedTuple):
    """Of the ids that this rank looks up."""

    kept: Tensor
    """Their positions among all ids."""
    ids: Tensor
    bounds: Tensor
    """Where each bag starts among them, and the last one ends."""
    counts: Tensor
    """The ids in each bag, on all ranks; at least 1."""


def _bags(shard: Shard | None, ids: Tensor, offsets: Tensor | None, padding: int, has_end: bool) -> _Bags:
    if offsets is None:
        bounds = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
    else:
        bounds = offsets.long() if has_end else F.pad(offsets.long(), (0, 1), value=len(ids))
    ids = ids.flatten().long()
    counted = torch.arange(len(ids), device=ids.device) < bounds[-1]
    own = counted = counted & (ids != padding) if padding >= 0 else counted
    if shard and "v" in shard.factors:
        ids, elsewhere = own_indices(shard, "v", ids, shard.whole("v"))
        own = counted & ~elsewhere
    before, all_before = (F.pad(each.cumsum(0), (1, 0))[bounds] for each in (own, counted))
    if bool((bounds[0] != 0) | (bounds.diff() < 0).any()):
        raise RuntimeError("The offsets of embedding_bag must start at 0, and never fall.")
    kept = own.nonzero()[:, 0]
    return _Bags(kept, ids[kept], before, all_before.diff().clamp_min(1)[:, None])


def _sums(rows: Tensor, ids: Tensor, bounds: Tensor, scales: Tensor | None) -> Tensor:
    if not (len(ids) and rows.shape[1]):
        return rows.new_zeros(len(bounds) - 1, rows.shape[1])
    return F.embedding_bag(ids, rows, bounds[:-1], mode="sum", per_sample_weights=scales)


def _forward(
    shard: Shard | None,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    padding: int,
    has_end: bool,
    mean: bool,
) -> Tensor:
    bags = _bags(shard, ids, offsets, padding, has_end)
    sums = _sums(table, bags.ids, bags.bounds, scales if scales is None else scales.flatten()[bags.kept])
    return sums.div_(bags.counts) if mean else sums


def _backward(
    shard: Shard | None,
    grad: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    padding: int,
    has_end: bool,
    mean: bool,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Each row of the table sums its bags' gradients in order, so a GPU too is deterministic."""
    bags, table_grad, scales_grad = _bags(shard, ids, offsets, padding, has_end), None, None
    grad = grad / bags.counts if mean else grad
    bag_of = torch.repeat_interleave(bags.bounds.diff(), output_size=len(bags.ids))
    if output_mask[0]:
        rows, order = bags.ids.sort(stable=True)
        bounds = torch.searchsorted(rows, torch.arange(len(table) + 1, device=rows.device))
        own = scales if scales is None else scales.flatten()[bags.kept[order]]
        table_grad = _sums(grad.contiguous(), bag_of[order], bounds, own)
    if output_mask[1]:
        products = torch.linalg.vecdot(grad[bag_of], table[bags.ids])
        scales_grad = grad.new_zeros(ids.numel()).index_copy_(0, bags.kept, products).view(ids.shape)
    return table_grad, scales_grad


def _fake_forward(
    table: Tensor, ids: Tensor, offsets: Any, scales: Any, padding: int, has_end: bool, _: bool
) -> Tensor:
    return table.new_empty(len(ids) if offsets is None else len(offsets) - has_end, table.shape[1])


def _fake_backward(grad: Tensor, table: Tensor, ids: Tensor, *rest: Any) -> Any:
    return tuple(grad.new_empty(x.shape) if on else None for x, on in zip((table, ids), rest[-1], strict=True))


_ARGUMENTS = "Tensor table, Tensor ids, Tensor? offsets, Tensor? scales, int padding, bool has_end, bool mean"
BAGS = define(f"bags({_ARGUMENTS}) -> Tensor", partial(_forward, None), _fake_forward, differentiable=True)
BAGS_BACKWARD = define(
    f"bags_backward(Tensor grad, {_ARGUMENTS}, bool[2] output_mask) -> (Tensor, Tensor)",
    partial(_backward, None),
    _fake_backward,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _differentiate(ctx: Any, grad: Tensor) -> Any:
    if torch.is_grad_enabled():
        raise NotImplementedError("embedding_bag can't be differentiated twice.")
    saved = ctx.saved_tensors
    wanted = [each is not None and each.requires_grad for each in (saved[0], saved[3])]
    table, scales = BAGS_BACKWARD(grad, *saved, *ctx.settings, wanted)
    return table, None, None, scales, None, None, None


torch.library.register_autograd(BAGS, _differentiate, setup_context=_save)


def _rule(ids: TensorSpec, side: str, local: Any, **roles: str) -> Rule:
    """Ragged bags are not shared out, as only their offsets' values tell where each one's ids are."""
    entry, bags = ("b _", "b") if ids.ndim == 2 else ("_", "_")
    return Rule(
        side.format(operands=f"v d, {entry}, _, {entry}", ids=entry, bags=bags),
        contiguous="v",
        work=lambda sizes: sizes.inputs[-1] + sizes.outputs[0] + ids.numel * sizes.d * _share(sizes, ids),
        local=local,
        **{role: factors.replace("b", bags.strip("_")) for role, factors in roles.items()},  # type: ignore[arg-type]
    )


def _share(sizes: Any, ids: TensorSpec) -> float:
    return sizes.b / max(ids.shape[0], 1) if ids.ndim == 2 else 1


def _offsets(*starts: int) -> Any:
    return lambda: torch.tensor(starts)


_CASES = [
    ((7, 4), integers((3, 2), 7), None, (3, 2), -1, False, False),
    ((7, 4), integers((9,), 7), _offsets(0, 4, 4), None, 2, False, True),
    ((5, 2), integers((6,), 5), _offsets(0, 1, 3, 6), (6,), 0, True, False),
]


@rule(BAGS, samples=[sample(*case) for case in _CASES])
def _bags_rule(*, ids: TensorSpec, padding: int, has_end: bool, mean: bool) -> Rule:
    local = partial(_forward, padding=padding, has_end=has_end, mean=mean)
    return _rule(ids, "{operands} -> {bags} d", local, split="b d", summed="v")


@rule(
    BAGS_BACKWARD,
    samples=[sample((3, case[0][1]), *case, [True, case[3] is not None]) for case in _CASES],
)
def _backward_rule(*, ids: TensorSpec, padding: int, has_end: bool, mean: bool, output_mask: Sequence[bool]) -> Rule:
    local = partial(_backward, padding=padding, has_end=has_end, mean=mean, output_mask=output_mask)
    return _rule(ids, "{bags} d, {operands} -> v d, {ids}", local, summed="b v d")
