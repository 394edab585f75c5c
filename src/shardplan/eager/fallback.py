"""Running an op without a rule: bring the operands to a common layout, run it there, and write changes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.comm.job import Job
from shardplan.eager.aliasing import assign_shard, written
from shardplan.eager.global_tensor import GlobalTensor, become, job_mesh_of, shard_of, whole_of, wrap
from shardplan.eager.meta import global_meta_of
from shardplan.eager.plain import count_as_whole
from shardplan.errors import ShardplanError
from shardplan.layout.sbp import Layout, replicated
from shardplan.ops.calls import mapped, tensors_in
from shardplan.ops.registry import as_sequence


def written_arguments(op: Op, named: Mapping[str, Any]) -> list[Tensor]:
    return list(tensors_in(named[argument.name] for argument in schema.arguments(op) if argument.written))


def count_plain_operands(job: Job, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Those that the op writes to stay this rank's own. A fused optimizer's many step counts follow its calls."""
    if job.size == 1:
        return
    named = schema.named_arguments(op, args, kwargs)
    read = (named[each.name] for each in schema.arguments(op) if not each.written and each.name != "state_steps")
    for x in tensors_in(read):
        if not isinstance(x, GlobalTensor):
            count_as_whole(job, x, op)


def write_back(tensor: GlobalTensor, local: Tensor, layout: Layout) -> None:
    """Let `tensor` take the changes to `local`, which `shard_of` gave for it."""
    if local is tensor._local:
        written(tensor)
    else:
        assign_shard(tensor, local, layout[: tensor.mesh.ndim])  # If it came from the mesh of one axis, it is whole.


def run_replicated(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Every rank runs `op` on whole tensors. That is right for any op, and its results are B."""
    job_mesh = job_mesh_of((*args, *kwargs.values()))
    layout = replicated(job_mesh.mesh.ndim)
    wholes: dict[int, Tensor] = {}
    count_plain_operands(job_mesh.job, op, args, kwargs)

    def whole(x: Any) -> Any:
        if isinstance(x, GlobalTensor) and id(x) not in wholes:
            wholes[id(x)] = whole_of(x) if job_mesh.names_ranks else shard_of(x, layout, job_mesh)
        return wholes.get(id(x), x)

    def global_result(x: Any) -> Any:
        dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_quantized and not x.is_nested
        if not dense:
            return x
        x = x.resolve_conj().resolve_neg()
        return wrap(x, global_meta_of(x, job_mesh, layout))

    result = op(*mapped(whole, args), **mapped(whole, kwargs))
    if not schema.is_mutable(op):
        return mapped(global_result, result)

    named = schema.named_arguments(op, args, kwargs)
    for tensor in written_arguments(op, named):
        if isinstance(tensor, GlobalTensor):
            new = wholes[id(tensor)]
            if new.shape == tensor.shape:
                write_back(tensor, new, layout)
            else:
                resize(tensor, global_result(new), op)
    names = schema.returned_arguments(op)
    if len(names) == 1:
        return named[names[0]] if names[0] else mapped(global_result, result)
    return (
        tuple(named[name] if name else global_result(x) for name, x in zip(names, as_sequence(result), strict=False))
        or None
    )


def resize(tensor: GlobalTensor, new: GlobalTensor, op: Op) -> None:
    if tensor._writes is not None and tensor.numel():
        raise ShardplanError(
            f"{op} would resize a GlobalTensor from {tuple(tensor.shape)} to {tuple(new.shape)}, and its views could "
            "not follow. Pass a tensor of the right shape, or use the op's form that returns a new tensor."
        )
    become(tensor, new)
