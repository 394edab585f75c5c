"""`flex_attention` on global tensors. It takes functions, so it has no rule: every rank runs it on whole tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardplan.eager.global_tensor import GlobalTensor, job_mesh_of, shard_of, wrap
from shardplan.eager.meta import global_meta_of
from shardplan.layout.sbp import replicated
from shardplan.ops.calls import mapped


def run_whole(op: Any, *args: Any, **kwargs: Any) -> Any:
    job_mesh = job_mesh_of((*args, *kwargs.values()))
    layout = replicated(job_mesh.mesh.ndim)
    args, kwargs = mapped(lambda x: shard_of(x, layout, job_mesh) if isinstance(x, GlobalTensor) else x, (args, kwargs))
    return mapped(
        lambda x: wrap(x, global_meta_of(x, job_mesh, layout)) if type(x) is Tensor else x, op(*args, **kwargs)
    )
