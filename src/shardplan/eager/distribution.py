"""From plain tensors and DTensors to global tensors, and back to DTensors. Every rank must make these calls."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.agreement import all_gather_object, failing_together, require_same
from shardplan.comm.boxes import Box, repartition
from shardplan.comm.default_job import default_job
from shardplan.comm.job import JobMesh
from shardplan.eager.creation import check_shape
from shardplan.eager.global_tensor import FromShard, GlobalTensor, gather, shard_of, wrap
from shardplan.eager.meshes import boxes_of
from shardplan.eager.meta import dense_meta
from shardplan.eager.overrides import overridable
from shardplan.errors import ShardplanError
from shardplan.layout.mesh import Mesh, check_mesh, require_all_ranks
from shardplan.layout.sbp import SBP, B, Layout, P, S
from shardplan.layout.shards import Grid, Range, Shape, check_layout, grid_of, local_shape
from shardplan.layout.strides import dense_strides


def _check_plain(name: str, tensor: object) -> None:
    if isinstance(tensor, GlobalTensor):
        raise ShardplanError(f"{name} is a GlobalTensor already. Change its layout with to_global.")
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        what = f"a tensor of layout {tensor.layout}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ShardplanError(
            f"{name} must be a dense torch.Tensor, not {what}. Convert it with torch.as_tensor or to_dense."
        )


@overridable
def distribute(whole: Tensor, *, mesh: Mesh, sbp: SBP | Sequence[SBP]) -> GlobalTensor:
    """A global copy of rank 0's `whole`. All ranks pass the same shape and dtype. Differentiable."""
    job = default_job()
    with failing_together(job, "distribute"):
        _check_plain("whole", whole)
        job_mesh = job.on(check_mesh(mesh, True))
        layout = check_layout(sbp, tuple(whole.shape), mesh)
    facts = {"the shape of whole": tuple(whole.shape), "the dtype of whole": whole.dtype, "mesh": mesh, "sbp": layout}
    require_same(
        job, facts, "Pass distribute the same arguments on every rank, or join the ranks' parts with from_local."
    )
    return _Distribute.apply(whole, job_mesh, layout)


def first_ranks_shard(whole: Tensor, layout: Layout, job_mesh: JobMesh) -> Tensor:
    """This rank's shard of rank 0's `whole`, in memory of its own."""
    copy = whole.detach().clone(memory_format=torch.contiguous_format)
    job_mesh.job.everyone(whole.device).broadcast(copy, "a broadcast of rank 0's tensor")
    return shard_of(copy, layout, job_mesh)


class _Distribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, job_mesh: JobMesh, layout: Layout) -> GlobalTensor:
        return wrap(first_ranks_shard(whole, layout, job_mesh), dense_meta(whole.shape, whole, job_mesh, layout))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gather(grad), None, None


@overridable
def from_local(
    part: Tensor, *, mesh: Mesh, sbp: SBP | Sequence[SBP], shape: Sequence[int] | None = None
) -> GlobalTensor:
    """The global tensor made of the ranks' parts: joined in rank order under S, summed under P, equal under B.

    Split parts may have any sizes, zero too; they are moved into balanced ones. If they are balanced already, the
    result shares the memory of `part`. `shape`, if given, is checked. Differentiable.

    A rank that is outside the mesh passes any tensor with as many dims, and of the same dtype.
    """
    job = default_job()
    with failing_together(job, "from_local"):
        _check_plain("part", part)
        job_mesh = job.on(check_mesh(mesh, True))
        layout = check_layout(sbp, tuple(part.shape), mesh, whole_shape=False)
        stated = None if shape is None else check_shape(shape)
    facts = {
        "the dtype of part": part.dtype,
        "the number of dims of part": part.ndim,
        "mesh": mesh,
        "sbp": layout,
        "shape": stated,
    }
    require_same(job, facts, "Pass from_local the same on every rank; only the sizes of split dims may differ.")
    everyones, mesh = all_gather_object(job, tuple(part.shape)), job_mesh.mesh
    shapes = [everyones[rank] for rank in job_mesh.members]
    places = [mesh.coordinate(rank) for rank in range(mesh.size)]
    if stated and len(stated) == part.ndim:
        check_layout(layout, stated, mesh)
        if shapes == [local_shape(stated, layout, mesh, place) for place in places]:
            return FromShard.apply(part, dense_meta(stated, part, job_mesh, layout))
    whole, held = _join(shapes, layout, mesh)
    if stated not in (None, whole):
        raise ShardplanError(
            f"shape={stated} was given, but the parts {shapes} join to {whole}. Correct shape, or leave it out."
        )
    grid = grid_of(whole, check_layout(layout, whole, mesh))
    wanted = [grid.ranges(layout, mesh, place) for place in places]
    local = _Repartition.apply(
        part, _on_grid(held, grid), wanted, layout, job_mesh, job_mesh.local_shape(whole, layout)
    )
    return FromShard.apply(local, dense_meta(whole, part, job_mesh, layout))


def from_rows(part: Tensor, counts: Sequence[int], job_mesh: JobMesh) -> GlobalTensor:
    """`from_local` with S(0) on every axis, for ranks that know each other's numbers of rows."""
    shape, layout = (sum(counts), *part.shape[1:]), (S(0),) * job_mesh.mesh.ndim
    wanted = boxes_of(shape, S(0), job_mesh.mesh)
    sizes = [each.size for each in wanted[job_mesh.job.rank]]
    local = _Repartition.apply(part.contiguous(), row_boxes(shape, counts), wanted, layout, job_mesh, sizes)
    return FromShard.apply(local, dense_meta(shape, part, job_mesh, layout))


def row_boxes(shape: Shape, counts: Sequence[int]) -> list[Box]:
    """What each rank holds when it has `counts[rank]` whole rows."""
    starts = itertools.accumulate(counts, initial=0)
    return [[Range(*rows), *(Range(0, size) for size in shape[1:])] for rows in zip(starts, counts, strict=False)]


def _join(shapes: Sequence[Shape], layout: Layout, mesh: Mesh) -> tuple[Shape, list[list[Range]]]:
    """The shape that parts of `shapes` make, and the range of each dim that each rank holds."""
    whole, held = [], [list[Range]() for _ in shapes]
    for dim in range(len(shapes[0])):
        splits = {axis: sbp for axis, sbp in enumerate(layout) if isinstance(sbp, S) and sbp.dim == dim}
        if len(set(splits.values())) > 1:
            raise ShardplanError(
                f"sbp={layout} splits two pieces of dim {dim}. Pass balanced parts, and the whole shape as shape."
            )
        unit = max((sbp.outer * sbp.inner for sbp in splits.values()), default=1)
        places = [tuple(mesh.coordinate(rank)[axis] for axis in splits) for rank in range(mesh.size)]
        sizes = dict(sorted(zip(places, (shape[dim] for shape in shapes), strict=True)))
        if any(shape[dim] != sizes[place] or shape[dim] % unit for place, shape in zip(places, shapes, strict=True)):
            raise ShardplanError(
                f"The shapes of part, by rank, are {list(shapes)}, which sbp={layout} can't join on dim {dim}. Sizes "
                "may differ only between ranks that split the dim, and only by multiples of outer × inner: pad the "
                "parts, or change sbp."
            )
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        whole.append(sum(sizes.values()))
        for ranges, place in zip(held, places, strict=True):
            ranges.append(Range(starts[place] // unit, sizes[place] // unit))
    return tuple(whole), held


def _on_grid(held: list[list[Range]], grid: Grid) -> list[Box]:
    split_cells = set(grid.cell_of.values())
    cells = list(enumerate(zip(grid.cells, grid.dims, strict=True)))
    return [[ranges[dim] if cell in split_cells else Range(0, size) for cell, (size, dim) in cells] for ranges in held]


class _Repartition(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: Tensor, held: list[Box], wanted: list[Box], layout: Layout, job_mesh: JobMesh, shape: Shape
    ) -> Tensor:
        ctx.back = (wanted, held, layout, job_mesh, part.shape)
        local = repartition(part.detach(), held, wanted, layout, job_mesh)
        return local.new_zeros(shape) if job_mesh.is_outside else local.reshape(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Repartition.apply(grad, *ctx.back), *[None] * 5


def to_dtensor(x: GlobalTensor, device_mesh: Any = None) -> Tensor:
    """`x` as a DTensor, on `device_mesh` or on one like its own mesh. Differentiable.

    DTensor splits as `torch.chunk` does, so uneven parts move. A split with `outer` or `inner` becomes a plain one.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, GlobalTensor):
        raise ShardplanError(f"x must be a GlobalTensor, not {type(x).__name__}. Make one with distribute.")
    job_mesh, mesh, shape = x._job_mesh, x.mesh, tuple(x.shape)
    job = job_mesh.job
    require_all_ranks(mesh, "For to_dtensor, x")
    job.network.start(x.device)
    if device_mesh is None:
        device_mesh = _device_mesh(mesh, x.device.type, torch.distributed.group.WORLD)
    elif _mesh_of(device_mesh) != mesh:
        raise ShardplanError(
            f"device_mesh has shape {device_mesh.shape}, but x lies on {mesh}. Pass one of that shape, or none."
        )
    layout = tuple(S(sbp.dim) if isinstance(sbp, S) else sbp for sbp in x.sbp)
    held = [grid_of(shape, layout).ranges(layout, mesh, mesh.coordinate(rank)) for rank in range(mesh.size)]
    wanted = [_chunks(shape, layout, mesh, rank) for rank in range(mesh.size)]
    sizes = [each.size for each in wanted[job.rank]]
    local = _Repartition.apply(x.to_global(layout).to_local(), held, wanted, layout, job_mesh, sizes)
    placements = [Shard(sbp.dim) if isinstance(sbp, S) else Partial() if sbp is P else Replicate() for sbp in layout]
    return DTensor.from_local(local, device_mesh, placements, shape=x.shape, stride=dense_strides(shape))


def from_dtensor(x: Any) -> GlobalTensor:
    """A DTensor as a global tensor. Placements with no SBP, such as a partial maximum, become B. Differentiable."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, DTensor):
        raise ShardplanError(f"x must be a DTensor, not {type(x).__name__}. For a plain tensor, use distribute.")
    mesh = _mesh_of(x.device_mesh)
    layout = tuple(
        S(p.dim % x.ndim) if type(p) is Shard else P if type(p) is Partial and p == Partial() else B
        for p in x.placements
    )
    kept = [Replicate() if sbp is B else placement for sbp, placement in zip(layout, x.placements, strict=True)]
    # The gradient of a partial sum is whole on every rank.
    whole_gradient = [Replicate() if placement.is_partial() else placement for placement in kept]
    part = x.redistribute(placements=kept).to_local(grad_placements=whole_gradient)
    return from_local(getattr(part, "wait", lambda: part)(), mesh=mesh, sbp=layout, shape=x.shape)


def _chunks(shape: Shape, layout: Layout, mesh: Mesh, rank: int) -> list[Range]:
    held = [Range(0, size) for size in shape]
    for sbp, parts, index in zip(layout, mesh.shape, mesh.coordinate(rank), strict=True):
        if isinstance(sbp, S):
            start, size = held[sbp.dim]
            first, end = (min(size, -(-size // parts) * each) for each in (index, index + 1))
            held[sbp.dim] = Range(start + first, end - first)
    return held


def _mesh_of(device_mesh: Any) -> Mesh:
    if device_mesh.mesh.flatten().tolist() != list(range(default_job().size)):
        raise ShardplanError(
            f"The device mesh holds ranks {device_mesh.mesh.tolist()}, but from_dtensor takes all ranks, in order. "
            "Use a device mesh from init_device_mesh, not a slice of one."
        )
    return Mesh(tuple(device_mesh.shape))


@cache
def _device_mesh(mesh: Mesh, device_type: str, job: object) -> Any:
    return torch.distributed.init_device_mesh(device_type, mesh.shape)
