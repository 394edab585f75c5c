"""The kernel of a `Send`, on either of its two stages."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.group import Group, Wait, as_bytes
from shardplan.comm.job import JobMesh
from shardplan.interpreter.loop import Kernel
from shardplan.layout.shards import Shape, local_shape
from shardplan.program.instructions import Send


def message_kernel(action: Send, job_mesh: JobMesh, device: torch.device) -> Kernel:
    """The sender's takes the shard, and gives a wait. The receiver's gives the shard and a wait."""
    group = job_mesh.pair(action.pair, device)
    assert group is not None
    what = f"the message of a {action.spec.shape} tensor from stage {action.source} to stage {action.target}"
    if job_mesh.coordinate[0] == action.source:
        return partial(_send, group, action.order, what)
    shape = local_shape(action.spec.shape, action.layout, job_mesh.mesh, job_mesh.coordinate)
    return partial(_receive, group, shape, action.order, action.spec.dtype, device, what)


def _send(group: Group, order: Shape, what: str, shard: Tensor) -> Wait:
    return group.one_way(as_bytes(shard.permute(order).resolve_conj().resolve_neg().contiguous()), True, what)


def _receive(
    group: Group, shape: Shape, order: Shape, dtype: Any, device: torch.device, what: str
) -> tuple[Tensor, Wait]:
    shard = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return shard, group.one_way(as_bytes(shard), False, what)
