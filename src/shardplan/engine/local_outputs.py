"""`inputs="local"`: cutting a call's outputs into each rank's rows, and joining the gradients that come back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan.comm.boxes import repartition
from shardplan.comm.job import Job
from shardplan.eager.distribution import from_rows, row_boxes
from shardplan.eager.global_tensor import GlobalTensor, gather, shard_of
from shardplan.eager.meshes import boxes_of
from shardplan.engine import local_backward
from shardplan.engine.leaves import leaves, with_leaves
from shardplan.engine.outlines import Counts
from shardplan.engine.row_rules import Rows
from shardplan.engine.tracking import tracked
from shardplan.layout.sbp import B, S


def own_rows(job: Job, returned: Any, counts: Counts | None, repeats: bool = False) -> Any:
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
    nodes = [x.grad_fn for x in outputs.values()]
    results = {key: _Cut.apply(x, job, cuts[key], at, nodes) for at, (key, x) in enumerate(outputs.items())}
    if torch.is_grad_enabled() and len(counts) > 1:
        results.update(
            {key: tracked(job, results[key], Rows(job, cut)) for key, cut in cuts.items() if cut is not None}
        )
    return with_leaves(lambda _, x: results.get(id(x), x), returned)


def _cut_of(x: Tensor, counts: Counts, repeats: bool) -> Counts | None:
    total = sum(counts)
    if x.ndim and len(x) == total:
        return counts
    if repeats and x.ndim and total and len(x) % total == 0:
        return tuple(count * len(x) // total for count in counts)
    return None


def _rows_of(job: Job, x: Tensor, counts: Counts) -> Tensor:
    if not isinstance(x, GlobalTensor):
        return x.split(counts)[job.rank].clone()
    if all(sbp is B for sbp in x.sbp):
        return _rows_of(job, x._local, counts)
    shape, layout = tuple(x.shape), (S(0),) * x.mesh.ndim
    held = boxes_of(shape, S(0), x.mesh)
    return repartition(shard_of(x, layout, x._job_mesh), held, row_boxes(shape, counts), layout, x._job_mesh).clone()


class _Cut(torch.autograd.Function):
    """An output without a cut, such as the model's loss, passes whole, so that ranks can compare its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, job: Job, cut: Counts | None, position: int, outputs: list[Any]) -> Tensor:
        ctx.job, ctx.cut, ctx.position = job, cut, position
        ctx.job_mesh = x._job_mesh if isinstance(x, GlobalTensor) else None
        ctx.model_outputs = outputs
        """The autograd node of each of the call's outputs."""
        ctx.set_materialize_grads(False)
        return x.clone() if cut is None else _rows_of(job, x, cut)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None, None]:
        if torch.is_grad_enabled():
            local_backward.refuse(ctx.job, "a backward with create_graph=True")
        whole = gather(grad) if grad is not None and ctx.cut is None else None
        local_backward.enter_model(ctx.job, ctx.position if grad is not None else None, whole)
        if grad is not None and ctx.cut is not None:
            grad = from_rows(grad, ctx.cut, ctx.job_mesh or ctx.job.all_ranks)
            grad = grad if ctx.job_mesh else gather(grad)
        return grad, None, None, None, None
