"""Moving between two ways of cutting a tensor into boxes, for parts that are not balanced, and meshes that differ."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from shardplan.comm.job import JobMesh
from shardplan.layout.sbp import Layout, S
from shardplan.layout.shards import Range

Box = Sequence[Range]


def repartition(part: Tensor, held: Sequence[Box], wanted: Sequence[Box], layout: Layout, job_mesh: JobMesh) -> Tensor:
    """This rank's box of `wanted`, when each rank has its box of `held`. Data moves only along split axes."""
    if not job_mesh.names_ranks and list(map(list, held)) == list(map(list, wanted)):
        return part.reshape([each.size for each in held[job_mesh.job.rank]])
    return move(part, held, layout, job_mesh, wanted, job_mesh)


def move(
    part: Tensor, held: Sequence[Box], layout: Layout, source: JobMesh, wanted: Sequence[Box], target: JobMesh
) -> Tensor:
    """The boxes are by place on their meshes. Of a box's replicas, a rank takes the nearest, or else one in turn."""
    job, mesh, nothing = source.job, source.mesh, [Range(0, 0)] * len(held[0])
    places = {rank: place for place, rank in enumerate(source.members)}
    has, needs = dict(zip(source.members, held, strict=True)), dict(zip(target.members, wanted, strict=True))
    part = part.reshape([each.size for each in has[job.rank]]) if job.rank in has else part
    result = part.new_empty([each.size for each in needs.get(job.rank, nothing)])

    def overlap(tensor: Tensor, own: Box, sender: int, receiver: int) -> Tensor:
        if sender not in has or receiver not in needs:
            return tensor.new_empty(0)
        ends = mesh.coordinate(places[sender]), mesh.coordinate(places.get(receiver, receiver % mesh.size))
        if any(mine != theirs and not isinstance(sbp, S) for sbp, mine, theirs in zip(layout, *ends, strict=True)):
            return tensor.new_empty(0)
        for dim, (a, b, at) in enumerate(zip(has[sender], needs[receiver], own, strict=True)):
            start, end = max(a.start, b.start), min(a.start + a.size, b.start + b.size)
            tensor = tensor.narrow(dim, start - at.start, end - start) if end > start else tensor.narrow(dim, 0, 0)
        return tensor

    me, ranks = job.rank, range(job.size)
    outgoing = [overlap(part, has.get(me, nothing), me, rank).contiguous() for rank in ranks]
    slots = [overlap(result, needs.get(me, nothing), rank, me) for rank in ranks]
    incoming = [outgoing[me] if rank == me else part.new_empty(slots[rank].shape) for rank in ranks]
    job.everyone(part.device).exchange(outgoing, incoming, "a move between uneven parts, or between meshes")()
    for slot, arrived in zip(slots, incoming, strict=True):
        slot.copy_(arrived)
    return result
