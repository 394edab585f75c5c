"""`inputs="local"`: cutting a call's outputs into each rank's rows, and joining the gradients that come back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan.comm import world
from shardplan.comm.boxes import recut
from shardplan.core.mesh import Mesh
from shardplan.core.sbp import B, S
from shardplan.engine import local_backward
from shardplan.engine.leaves import leaves, with_leaves
from shardplan.engine.outlines import Counts
from shardplan.engine.row_rules import Rows
from shardplan.engine.tracking import tracked
from shardplan.tensor.distribution import from_rows, row_boxes
from shardplan.tensor.global_tensor import GlobalTensor, gather, shard_of
from shardplan.tensor.meshes import boxes_of


def own_rows(returned: Any, counts: Counts | None, repeats: bool = False) -> Any:
    """`returned`, with this rank's rows in place of each tensor that has a row for each of the global batch.

    With `repeats`, a tensor may have several consecutive rows for each, as beams do.
    """
    if counts is None:
        return returned
    outputs, cuts = {}, {}
    for _, x in leaves(returned):
        if isinstance(x, Tensor) and x.layout == torch.strided:
            cut = _cut_of(x, counts, repeats)
            if cut is not None or (x.requires_grad and not isinstance(x, GlobalTensor)):
                outputs[id(x)], cuts[id(x)] = x, cut
    if not outputs:
        return returned
    results = dict(zip(outputs, _Cut.apply(list(cuts.values()), *outputs.values()), strict=True))
    if torch.is_grad_enabled() and len(counts) > 1:
        results.update({key: tracked(results[key], Rows(cut)) for key, cut in cuts.items() if cut is not None})
    return with_leaves(lambda _, x: results.get(id(x), x), returned)


def _cut_of(x: Tensor, counts: Counts, repeats: bool) -> Counts | None:
    total = sum(counts)
    if x.ndim and len(x) == total:
        return counts
    if repeats and x.ndim and total and len(x) % total == 0:
        return tuple(count * len(x) // total for count in counts)
    return None


def _rows_of(x: Tensor, counts: Counts) -> Tensor:
    if not isinstance(x, GlobalTensor):
        return x.split(counts)[world.rank()].clone()
    if all(sbp is B for sbp in x.sbp):
        return _rows_of(x._local, counts)
    shape, layout = tuple(x.shape), (S(0),) * x.mesh.ndim
    held = boxes_of(shape, S(0), x.mesh)
    return recut(shard_of(x, layout, x.mesh), held, row_boxes(shape, counts), layout, x.mesh).clone()


class _Cut(torch.autograd.Function):
    """Outputs without a cut, such as the model's loss, pass whole, so that ranks can compare their gradients."""

    @staticmethod
    def forward(ctx: Any, cuts: list[Counts | None], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.cuts, ctx.meshes = cuts, [x.mesh if isinstance(x, GlobalTensor) else None for x in outputs]
        ctx.set_materialize_grads(False)
        results = [x.clone() if cut is None else _rows_of(x, cut) for x, cut in zip(outputs, cuts, strict=True)]
        ctx.mark_non_differentiable(*(new for new, old in zip(results, outputs, strict=True) if not old.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            local_backward.refuse("a backward with create_graph=True")
        wholes = [gather(grad) for grad, cut in zip(grads, ctx.cuts, strict=True) if grad is not None and cut is None]
        local_backward.enter_model([grad is not None for grad in grads], wholes)
        results = []
        for grad, cut, mesh in zip(grads, ctx.cuts, ctx.meshes, strict=True):
            if grad is not None and cut is not None:
                grad = from_rows(grad, cut, mesh or Mesh(world.size()))
                grad = grad if mesh else gather(grad)
            results.append(grad)
        return None, *results
