"""Moving a shard between meshes. From the mesh of one axis to another of the same ranks, an op does it by itself.

An SBP on one axis says what the same SBP on every axis of another mesh says. Only uneven splits cut at other places.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardplan.comm.boxes import Box, move, repartition
from shardplan.comm.job import JobMesh
from shardplan.comm.transfers import convert
from shardplan.errors import ShardplanError
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import SBP, B, Layout, On, S
from shardplan.layout.shards import Shape, grid_of, local_shape


def common_mesh(meshes: Sequence[JobMesh]) -> JobMesh:
    """Where tensors on these distinct meshes meet. The mesh of one axis gives way to any other."""
    may_give_way = not any(each.names_ranks for each in meshes)
    first, *others = [each for each in meshes if each.mesh.ndim > 1 or not may_give_way] or meshes
    if others:
        one, other = (each.ranks or each.mesh for each in (first, others[0]))
        raise ShardplanError(
            f"The tensors of one op must share a mesh, but these lie on {one} and {other}. "
            f"Move one with x.to_global(sbp, mesh={other})."
        )
    return first


def moved(local: Tensor, shape: Shape, old: Layout, source: JobMesh, new: Layout, target: JobMesh) -> Tensor:
    """Between any two meshes, in memory of its own. Each rank is sent its own part alone, and by one rank."""
    before, after = (tuple(S(x.dim) if isinstance(x, S) else B for x in layout) for layout in (old, new))
    held, wanted = (
        [grid_of(shape, layout).ranges(layout, mesh, mesh.coordinate(place)) for place in range(mesh.size)]
        for layout, mesh in ((before, source.mesh), (after, target.mesh))
    )
    local = move(convert(local, shape, old, before, source), held, before, source, wanted, target)
    return convert(local, shape, after, new, target)


def boxes_of(shape: Shape, sbp: S, mesh: Mesh) -> list[Box]:
    """What each rank holds when every axis of `mesh` has `sbp`."""
    layout = (sbp,) * mesh.ndim
    grid = grid_of(shape, layout)
    return [grid.ranges(layout, mesh, mesh.coordinate(rank)) for rank in range(mesh.size)]


class MeshChange(NamedTuple):
    """From `sbp` on every axis of `source` to `sbp` on every axis of `target`."""

    shape: Shape
    sbp: SBP
    source: Mesh
    target: JobMesh

    def run(self, local: Tensor) -> Tensor:
        if not isinstance(self.sbp, S):
            return local
        held, wanted = boxes_of(self.shape, self.sbp, self.source), boxes_of(self.shape, self.sbp, self.target.mesh)
        if held == wanted:
            return local
        if isinstance(self.sbp, On):
            raise ShardplanError(
                f"A tensor that is {self.sbp} can't meet one on another mesh. Call to_global(B) first."
            )
        layout = (self.sbp,) * self.target.mesh.ndim
        moved = repartition(local, held, wanted, layout, self.target)
        return moved.reshape(local_shape(self.shape, layout, self.target.mesh, self.target.coordinate))
