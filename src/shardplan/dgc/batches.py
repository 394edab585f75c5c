"""Parameters that take their step together, as the rows of one tensor. On a GPU, that saves most launches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shardplan.dgc.shares import Share
from shardplan.ops.registry import aten

_MOST_ENTRIES = 1 << 25
"""Stacking copies, so a batch stays small."""


def is_batched(device: torch.device) -> bool:
    """Whether a step must not look at values, as that would wait for the device."""
    return device.type != "cpu"


class Batch:
    """Its shares have one shape, and are alike in all else that a step asks of `first`."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self.shares, self.first = shares, shares[0]
        self.shape = (len(shares), *self.first.weight.shape)
        self.numel = len(shares) * self.first.weight.numel()
        self.is_batched = is_batched(self.first.weight.device)

    def grad(self) -> Tensor:
        """A row for each share. It may be the parameter's own."""
        return stacked([share.grad for share in self.shares if share.grad is not None])

    def stored(self, key: str) -> contextlib.AbstractContextManager[Tensor]:
        """A row for each share, which the block may change."""
        return _changing([share.stored(key) for share in self.shares])

    def forget(self, key: str) -> None:
        for share in self.shares:
            del share.state[key]

    def follow_weights(self) -> None:
        """Where a half-precision weight has been changed from outside, its float32 master follows."""
        if self.first.weight.dtype != self.first.dtype:
            weights = stacked([share.weight for share in self.shares])
            with self.masters() as masters:
                rounded = masters.to(weights.dtype)
                if self.is_batched or not torch.equal(rounded, weights):
                    masters.copy_(torch.where(rounded == weights, masters, weights))

    def masters(self) -> contextlib.AbstractContextManager[Tensor]:
        """The weights in the shares' `dtype`, which the block may change."""
        return _changing([share.master() for share in self.shares])

    def changed(self, masters: Tensor, positions: Tensor | None = None) -> None:
        """To be called after a change to `masters`: at these `positions`, or anywhere."""
        if (weight := self.first.weight).dtype != masters.dtype:
            if positions is not None and len(self.shares) == 1 and weight.is_contiguous():
                weight.view(-1)[positions] = masters.view(-1)[positions].to(weight.dtype)
            else:
                aten._foreach_copy_([share.weight for share in self.shares], masters.unbind())
        for share in self.shares:
            share.changed()

    def clipping(self, grad: Tensor, limit: float | None) -> float | Tensor:
        """For each row of `grad`, the factor that brings the whole tensor of that shard down to a norm of `limit`."""
        if limit is None:
            return 1.0
        rows = grad.reshape(len(grad), grad.shape[1:].numel())
        norms = None if self.is_batched else torch.linalg.vector_norm(rows, dim=1)
        if norms is None or not norms.isfinite():  # The squares may overflow.
            norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
        for group in self.first.splitting:
            norms = torch.linalg.vector_norm(group.stack(norms.double(), "a gradient's norm"), dim=0)
        factors = (float(limit) * self.first.unit / norms.double()).nan_to_num(1.0).clamp(max=1.0)
        return factors.to(grad.dtype).view(-1, *[1] * (grad.ndim - 1)) if self.is_batched else float(factors)


def batches_of(shares: Iterable[Share]) -> list[Batch]:
    """Ranks that exchange a gradient hold shards of one shape, so they make the same batches."""
    found: list[list[Share]] = []
    open_ones: dict[object, list[Share]] = {}
    for share in shares:
        weight = share.weight
        kind = id(share.settings), weight.dtype, weight.device, share.groups, share.splitting, share.is_plain
        key = *kind, share.parameter.shape, share.layout, share.is_compressed, "residual" in share.state
        alone = not is_batched(weight.device) or share.sparse_entries is not None
        batch = None if alone else open_ones.get(key)
        if batch is None or (len(batch) + 1) * share.parameter.numel() > _MOST_ENTRIES:
            found.append(batch := [])
        batch.append(share)
        if not alone:
            open_ones[key] = batch
    return list(map(Batch, found))


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


@contextlib.contextmanager
def _changing(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    yield (rows := stacked(tensors))
    if len(tensors) > 1:
        aten._foreach_copy_(list(tensors), rows.unbind())
