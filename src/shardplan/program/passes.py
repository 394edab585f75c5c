"""The passes, in order, from a lowered program to the one that is run, timed and counted."""

from __future__ import annotations

from shardplan.layout.mesh import Mesh
from shardplan.program.fusion import fuse
from shardplan.program.instructions import Program
from shardplan.program.liveness import with_donation, with_frees
from shardplan.program.schedule import schedule


def finalize(program: Program, mesh: Mesh, fused_for: str | None = None) -> Program:
    """With `fused_for`, which is a type of device, runs of ops are fused."""
    program = schedule(program, mesh)
    if fused_for is not None:
        program = fuse(program, mesh, fused_for)
    return with_frees(with_donation(program))
