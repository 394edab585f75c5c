"""Over a split dim, ranks exchange one (value, index) pair for each result."""

from __future__ import annotations

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.kernels.argmax.op import DTYPES, TUNED
from shardplan.layout.rule import Rule, TensorSpec
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, Outputs, dims
from shardplan.ops.reductions import Reduction
from shardplan.ops.registry import rule
from shardplan.ops.samples import integers, sample


def _with_nans() -> Tensor:
    return torch.randn(4, 6).masked_fill(torch.rand(4, 6) < 0.3, torch.nan)


@rule(
    *TUNED, *TUNED.values(), samples=[sample(integers((3, 4), 2)), sample(_with_nans, 1), sample((3, 4, 2), -3, True)]
)
def argmax(x: TensorSpec, dim: int | None, keepdim: bool, *, op: Op, named: Named, outputs: Outputs) -> Rule | None:
    reduction, tuned, dtype = Reduction(x, named, outputs), TUNED.get(op, op), outputs[0].dtype

    def candidates(shard: Shard, part: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's best entries, and their positions in the whole."""
        found = tuned(part, dim, True)
        if dim is not None:
            return part.gather(dim, found), found + shard.start(dims(x.ndim)[dim])
        position = torch.zeros_like(found)
        for name, size, index in zip(dims(x.ndim), x.shape, torch.unravel_index(found, part.shape), strict=True):
            position = position * size + index + shard.start(name)
        return part.take(found), position

    def local(shard: Shard, part: Tensor) -> Tensor:
        if not shard.exchanges:
            return tuned(part, dim, keepdim, dtype)
        pairs = part.new_zeros((2, *shard.shapes[0]), dtype=torch.int64)
        wide = torch.float64 if x.dtype.is_floating_point else torch.int64
        if not shard.empty:
            pairs[0].view(wide)[...], pairs[1] = (each.view(shard.shapes[0]) for each in candidates(shard, part))
        values, positions = shard.gather(pairs).unbind(1)
        positions, order = positions.sort(0)  # So that the first wins a tie, on whichever rank it lies.
        return positions.gather(0, tuned(values.gather(0, order).view(wide), 0, True))[0].to(dtype)

    if x.dtype not in DTYPES:
        return None
    return Rule(
        reduction.pattern,
        split=reduction.kept,
        exchanged=reduction.reduced,
        contiguous=reduction.reduced,
        exchange=lambda local: 2 * local.outputs[0],
        local=local,
    )
