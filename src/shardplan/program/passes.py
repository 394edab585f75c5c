"""The passes, in order, from a lowered program to the one that is run, timed and counted."""

from __future__ import annotations

from shardplan.layout.mesh import Mesh
from shardplan.program.fusion import fuse
from shardplan.program.instructions import Program
from shardplan.program.liveness import with_donation, with_frees
from shardplan.program.schedule import schedule


def finalize(program: Program, mesh: Mesh, device_type: str, fused: bool = False) -> Program:
    program = schedule(program, mesh, device_type)
    if fused:
        program = fuse(program, mesh, device_type)
    return with_frees(with_donation(program))
