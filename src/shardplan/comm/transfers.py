"""Running the steps of a route on this rank's shards."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardplan.caches import size_cache
from shardplan.comm.by_collectives import start_collective
from shardplan.comm.by_messages import start_all_reduce, start_exchange
from shardplan.comm.job import JobMesh
from shardplan.comm.transfer import Finish, Transfer, rounds_on_the_way
from shardplan.layout.mesh import Coordinate, Mesh
from shardplan.layout.routes import StepKind, route
from shardplan.layout.sbp import Layout, P
from shardplan.layout.shards import Shape

_SUMMED_BY_BACKENDS = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
# Below this many bytes, one round in which everyone sends everything beats the 2(n − 1) rounds of gloo's ring.
_RING_BYTES = 1 << 18


def run(job_mesh: JobMesh, transfer: Transfer, shard: Tensor) -> Tensor:
    if shard.is_meta:  # Forward-mode differentiation works out shapes there.
        return transfer.result(transfer.new_box(shard))
    if P in transfer.step.source:
        for keeper in job_mesh.job.keepers:
            keeper.notice_sending(shard)
    return start(job_mesh, [transfer], [shard])()[0] if transfer.kind.communicates else transfer.run_locally(shard)


def start(job_mesh: JobMesh, transfers: Sequence[Transfer], shards: Sequence[Tensor], donate: bool = False) -> Finish:
    """Start steps on one axis, for shards of one dtype, as one collective. Call the result to wait for their results.

    All-reduces merge only with each other. With `donate`, the shards are not needed again, and may be overwritten.
    """
    first, dtype = transfers[0], shards[0].dtype
    group = job_mesh.group(first.step.axis, shards[0].device, first.step.span)
    boxes = [transfer.box(shard) for transfer, shard in zip(transfers, shards, strict=True)]
    if dtype.is_complex:
        boxes = [box.resolve_conj() for box in boxes]
    if all(each.kind is first.kind for each in transfers) and (dtype in _SUMMED_BY_BACKENDS or not first.sums):
        if group.has_fast_collectives and not first.is_lopsided:
            return start_collective(transfers, boxes, group, donate)
        large = sum(transfer.group_numel for transfer in transfers) * dtype.itemsize > _RING_BYTES
        if first.kind is StepKind.ALL_REDUCE and large and group.size > 2:
            begin = start_all_reduce if rounds_on_the_way(dtype, group.size) else start_collective
            return begin(transfers, boxes, group, donate)
    return start_exchange(transfers, boxes, group)


@size_cache(1 << 12)
def _transfers(
    shape: Shape, itemsize: int, source: Layout, target: Layout, mesh: Mesh, coordinate: Coordinate
) -> tuple[Transfer, ...]:
    """The cheapest route, ready to run. It is empty if the two layouts give the same shards."""
    return tuple(Transfer(step, shape, mesh, coordinate) for step in route(shape, itemsize, source, target, mesh).steps)


def absent(like: Tensor, ndim: int) -> Tensor:
    """The shard of a rank that is outside the mesh. A scalar's value is never read."""
    return like if like.shape == (0,) * ndim else like.new_ones((0,) * ndim)


def convert(shard: Tensor, shape: Shape, source: Layout, target: Layout, job_mesh: JobMesh) -> Tensor:
    """This rank's shard under `target`. It is `shard` itself if nothing has to change."""
    if job_mesh.ranks:
        job_mesh.connect(shard.device)
        if job_mesh.is_outside:
            return absent(shard, len(shape))
    if source != target:
        mesh, coordinate = job_mesh.mesh, job_mesh.coordinate
        try:
            for transfer in _transfers(shape, shard.dtype.itemsize, source, target, mesh, coordinate):
                shard = run(job_mesh, transfer, shard)
        except Exception as error:  # Such as memory that runs out.
            job_mesh.job.report(error)
            raise
    return shard
