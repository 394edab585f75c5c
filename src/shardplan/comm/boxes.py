"""Moving between two ways of cutting a tensor into boxes, for parts that are not balanced."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from shardplan.comm.job import JobMesh
from shardplan.layout.sbp import Layout, S
from shardplan.layout.shards import Range

Box = Sequence[Range]


def repartition(part: Tensor, held: Sequence[Box], wanted: Sequence[Box], layout: Layout, job_mesh: JobMesh) -> Tensor:
    """This rank's box of `wanted`, when each rank has its box of `held`. Data moves only along split axes."""
    me, mesh = job_mesh.job.rank, job_mesh.mesh
    part = part.reshape([each.size for each in held[me]])
    if list(map(list, held)) == list(map(list, wanted)):
        return part
    result = part.new_empty([each.size for each in wanted[me]])

    def overlap(tensor: Tensor, own: Box, other: Box, rank: int) -> Tensor:
        places = zip(layout, mesh.coordinate(me), mesh.coordinate(rank), strict=True)
        if any(mine != theirs and not isinstance(sbp, S) for sbp, mine, theirs in places):
            return tensor.new_empty(0)
        for dim, (a, b) in enumerate(zip(own, other, strict=True)):
            start, end = max(a.start, b.start), min(a.start + a.size, b.start + b.size)
            tensor = tensor.narrow(dim, start - a.start, end - start) if end > start else tensor.narrow(dim, 0, 0)
        return tensor

    ranks = range(mesh.size)
    outgoing = [overlap(part, held[me], wanted[rank], rank).contiguous() for rank in ranks]
    places = [overlap(result, wanted[me], held[rank], rank) for rank in ranks]
    incoming = [outgoing[me] if rank == me else part.new_empty(places[rank].shape) for rank in ranks]
    job_mesh.job.everyone(part.device).exchange(outgoing, incoming, "a move between uneven parts")()
    for place, arrived in zip(places, incoming, strict=True):
        place.copy_(arrived)
    return result
