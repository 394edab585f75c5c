"""Foreach and fused optimizer ops: lists of tensors that lie alike are unwrapped and run in one call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.comm.job import Job, JobMesh
from shardplan.eager.aliasing import written
from shardplan.eager.fallback import count_plain_operands, run_replicated, write_back, written_arguments
from shardplan.eager.global_tensor import GlobalTensor, job_mesh_of, job_meshes_of, shard_of, wrap
from shardplan.eager.meshes import common_mesh
from shardplan.eager.meta import dense_meta, global_meta_of
from shardplan.eager.plain import count_as_whole
from shardplan.interpreter.kernels import in_memory_order
from shardplan.layout.sbp import Layout, P, S, replicated, without_partial
from shardplan.layout.shards import Shape
from shardplan.layout.strides import is_dense, memory_order
from shardplan.ops.calls import mapped
from shardplan.ops.reductions import join_norms
from shardplan.ops.registry import aten

_FUSED = ("_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach")
_NOT_POINTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


def is_pointwise_on_lists(op: Op) -> bool:
    name = schema.base_name(op)
    if op.namespace != "aten" or any(argument.is_out for argument in schema.arguments(op)):
        return False
    return (name.startswith("_foreach_") and name not in _NOT_POINTWISE) or (
        name.startswith(_FUSED) and name.endswith("_")
    )


def run_on_lists(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    meshes = job_meshes_of(args)
    lists = {
        at: items for at, items in enumerate(args) if isinstance(items, list) and items and isinstance(items[0], Tensor)
    }
    if len({len(items) for items in lists.values()}) != 1:
        return run_replicated(op, args, kwargs)
    names_ranks = any(each.names_ranks for each in meshes)
    is_scattered = names_ranks and len(meshes) > 1 and len(args[0]) > 1
    if (is_scattered or (schema.is_mutable(op) and _share_memory(args[0]))) and not any(
        getattr(x, "ndim", 0) for x in args
    ):
        rows = ([x[at : at + 1] if isinstance(x, list) else x for x in args] for at in range(len(args[0])))
        return [x for row in rows for x in run_on_lists(op, row, kwargs) or ()] or None
    job_mesh = common_mesh(meshes)
    if names_ranks and not _needs_only_members(op, lists):
        return run_replicated(op, args, kwargs)
    job, whole = job_mesh.job, replicated(job_mesh.mesh.ndim)
    count_plain_operands(job, op, args, kwargs)
    if schema.is_mutable(op) and _run_where_they_lie(op, args, kwargs, lists, job_mesh):
        return None
    apart = _left_as_terms(job, op, args)
    layouts = [
        row[0].sbp if id(row[0]) in apart else _common_layout(row, whole) for row in zip(*lists.values(), strict=True)
    ]
    shards: dict[int, tuple[Tensor, Layout]] = {}

    def shard(x: Any, layout: Layout = whole, order: Shape | None = None) -> Any:
        if not isinstance(x, Tensor):
            return x
        local = shard_of(x, layout := layout if x.ndim or id(x) in apart else whole, job_mesh)
        shards[id(x)] = (local := in_memory_order(local, order) if order and x.ndim else local), layout
        return local

    # A fused kernel walks the memory of a parameter, its gradient and its state in step, whatever their strides.
    firsts, fused = next(iter(lists.values())), schema.base_name(op).startswith("_fused")
    orders = [memory_order(x.shape, x.stride()) if fused else None for x in firsts]
    local_args: list[Any] = [
        list(map(shard, item, layouts, orders)) if at in lists else shard(item) for at, item in enumerate(args)
    ]
    if fused:  # CUDA's kernels compare the strides even of empty shards, which may be anything.
        for at in lists:
            local_args[at] = [x if x.numel() else x.new_empty(0) for x in local_args[at]]
    results = op(*local_args, **mapped(shard, kwargs))
    if schema.is_mutable(op):
        if schema.base_name(op).startswith("_amp"):  # A non-finite gradient on any rank must skip the step on all.
            local_args[1].copy_(job.everyone(local_args[1].device).stack(local_args[1]).amax(0))
        changed = written_arguments(op, schema.named_arguments(op, args, kwargs))
        # Autograd must see the change. Kernels on lists see only the shards, and fused ones tell it nothing.
        torch.autograd.graph.increment_version(changed)
        for tensor in changed:
            local, layout = shards[id(tensor)]
            if isinstance(tensor, GlobalTensor):
                write_back(tensor, local, layout)
            elif local is not tensor:
                tensor.copy_(shard_of(wrap(local, dense_meta(tensor.shape, local, job_mesh, layout)), whole, job_mesh))
        return None
    return [
        wrap(
            x,
            global_meta_of(x, job_mesh, whole)
            if layout == whole and not names_ranks
            else dense_meta(like.shape, x, job_mesh, layout, memory_order(like.shape, like.stride())),
        )
        for x, like, layout in zip(results, firsts, layouts, strict=True)
    ]


def _needs_only_members(op: Op, lists: Mapping[int, list[Any]]) -> bool:
    """Whether the results are global tensors with the shapes of the first list's."""
    rows = zip(*lists.values(), strict=True)
    return not schema.base_name(op).startswith("_amp") and all(
        isinstance(row[0], GlobalTensor) and {x.shape for x in row} <= {row[0].shape, torch.Size()} for row in rows
    )


def _run_where_they_lie(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], lists: Mapping[int, list[Any]], job_mesh: JobMesh
) -> bool:
    """An optimizer's usual call, in which nothing has to move, with the least work for each tensor. False otherwise."""
    firsts, name = next(iter(lists.values())), schema.base_name(op)
    if name.startswith("_amp") or set(map(type, firsts)) != {GlobalTensor}:
        return False
    placements = [x._meta.placement for x in firsts]
    if any(each.job_mesh is not job_mesh or P in each.layout for each in {x._meta for x in firsts}):
        return False
    local_args, arguments = list(args), schema.arguments(op)
    for at, items in lists.items():
        kinds = set(map(type, items))
        if arguments[at].name == "state_steps" and kinds == {Tensor}:
            continue
        if kinds != {GlobalTensor} or [x._alias or x._meta.placement for x in items] != placements:
            return False
        local_args[at] = [x._local for x in items]
    unwrapped = [local_args[at] for at, items in lists.items() if local_args[at] is not items]
    if name.startswith("_fused") and not all(map(_lie_alike, *unwrapped)):
        return False
    whole = replicated(job_mesh.mesh.ndim)

    def shard(x: Any) -> Any:
        return shard_of(x, whole, job_mesh) if isinstance(x, GlobalTensor) else x

    if any(isinstance(x, Tensor) and x.ndim for x in (*args, *kwargs.values())):
        return False
    op(*map(shard, local_args), **{keyword: shard(x) for keyword, x in kwargs.items()})
    for at, items in lists.items():
        if arguments[at].written:
            torch.autograd.graph.increment_version(items)
            for x in items:
                written(x)
    return True


def _lie_alike(*row: Tensor) -> bool:
    """Whether a kernel may walk the memory of all in step."""
    if all(map(Tensor.is_contiguous, row)):
        return row[0].numel() > 0
    return len(set(map(Tensor.stride, row))) == 1 and is_dense(row[0].shape, row[0].stride())


def _share_memory(tensors: Sequence[Tensor]) -> bool:
    """If so, each must be written before the next is read, as a shard that is worked on may be a copy."""
    memories = [id(x._writes) for x in tensors if isinstance(x, GlobalTensor) and x._writes is not None]
    return len(set(memories)) < len(memories)


def _left_as_terms(job: Job, op: Op, args: Sequence[Any]) -> set[int]:
    """The ids of the partial sums that `op` only scales, and so need not add up."""
    by_number = op in (aten._foreach_mul_.Scalar, aten._foreach_div_.Scalar) and 0 < abs(args[1]) < math.inf
    if by_number or op is aten._foreach_zero_.default:
        return {id(x) for x in args[0] if isinstance(x, GlobalTensor)}
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        # Finite terms can have a sum that is not. Only their keeper is known to unscale them before it adds them.
        kept = {id(term) for keeper in job.keepers for term in keeper.terms()}
        return {id(x) for x in args[0] if isinstance(x, GlobalTensor) and id(x._local) in kept}
    return set()


def _common_layout(row: Sequence[Tensor], whole: Layout) -> Layout:
    """Where the tensors at one index of the lists meet: as the first global one lies, unless they broadcast."""
    shape = row[0].shape
    if any(x.ndim and x.shape != shape for x in row):
        return whole
    if any(isinstance(x, GlobalTensor) and x.mesh.ndim != len(whole) for x in row):
        return whole
    return next((without_partial(x.sbp) for x in row if isinstance(x, GlobalTensor) and x.ndim), whole)


def norms(tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """`_foreach_norm`, which gradient clipping calls, with one collective for all tensors that are split alike."""
    job_mesh = job_mesh_of(tensors)
    # An empty shard's norm would not be neutral.
    if order <= 0 or job_mesh.names_ranks or not all(x.numel() for x in tensors):
        return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]
    for x in tensors:
        if not isinstance(x, GlobalTensor):
            count_as_whole(job_mesh.job, x, aten._foreach_norm)
    whole = replicated(job_mesh.mesh.ndim)
    layouts = [
        without_partial(x.sbp) if isinstance(x, GlobalTensor) and x._job_mesh is job_mesh else whole for x in tensors
    ]
    shards = [shard_of(x, layout, job_mesh) for x, layout in zip(tensors, layouts, strict=True)]
    parts = list(aten._foreach_norm([x if x.numel() else x.new_zeros(1) for x in shards], order, dtype))
    for axis in range(len(whole)):
        _join_on_axis(
            parts, [i for i, layout in enumerate(layouts) if isinstance(layout[axis], S)], order, job_mesh, axis
        )
    metas = {kind: global_meta_of(x, job_mesh, whole) for kind, x in {(x.dtype, x.device): x for x in parts}.items()}
    return [wrap(x, metas[x.dtype, x.device]) for x in parts]


def _join_on_axis(parts: list[Tensor], split: list[int], order: float, job_mesh: JobMesh, axis: int) -> None:
    if split:
        own = torch.stack([parts[i] for i in split]).double()
        for i, norm in zip(split, join_norms(job_mesh.group(axis, own.device).stack(own), order), strict=True):
            parts[i] = norm.to(parts[i].dtype, copy=True)
