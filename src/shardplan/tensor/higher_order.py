"""`flex_attention` on global tensors. It takes functions, so it has no rule: every rank runs it on whole tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardplan.core.sbp import replicated
from shardplan.ops.calls import mapped
from shardplan.tensor.form import form_of
from shardplan.tensor.global_tensor import GlobalTensor, shard_of, wrap
from shardplan.tensor.recipes import mesh_of


def run_whole(op: Any, *args: Any, **kwargs: Any) -> Any:
    mesh = mesh_of((*args, *kwargs.values()))
    layout = replicated(mesh.ndim)
    args, kwargs = mapped(lambda x: shard_of(x, layout, mesh) if isinstance(x, GlobalTensor) else x, (args, kwargs))
    return mapped(lambda x: wrap(x, form_of(x, mesh, layout)) if type(x) is Tensor else x, op(*args, **kwargs))
