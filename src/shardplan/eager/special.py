"""Ops that concern a tensor's memory or read only its shape, and so have no rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.comm.transfers import absent
from shardplan.eager import creation, foreach
from shardplan.eager.aliasing import assign, converted_alias
from shardplan.eager.fallback import resize, run_replicated
from shardplan.eager.global_tensor import GlobalTensor, as_global, job_mesh_of, shard_of, wrap, wrap_view
from shardplan.eager.meta import global_meta_of
from shardplan.eager.offload import has_likes_on_host
from shardplan.errors import ShardplanError
from shardplan.layout.sbp import replicated, without_partial
from shardplan.layout.strides import extent, is_dense, memory_order
from shardplan.ops.registry import aten

Handler = Callable[[Op, Sequence[Any], Mapping[str, Any]], Any]
handlers: dict[Op, Handler] = {}


def _handles(*ops: Op) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        handlers.update(dict.fromkeys(ops, handler))
        return handler

    return register


@_handles(aten.detach.default, aten.alias.default)
def _alias(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return wrap_view(args[0]._local, args[0]._meta, args[0])


@_handles(aten.is_same_size.default)
def _is_same_size(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return args[0].shape == args[1].shape


@_handles(aten._conj.default, aten._neg_view.default)
def _lazy_sign(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """torch marks these views with a bit that ops on shards would not see, so the sign is applied at once."""
    return converted_alias(args[0], args[0].sbp, Tensor.conj_physical_ if op is aten._conj.default else Tensor.neg_)


@_handles(aten.copy_.default)
def _copy(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    target, value = args[:2]
    job_mesh = job_mesh_of(args)
    if not isinstance(value, Tensor):
        return creation.fill(target, value)
    if value.ndim > target.ndim or value.is_sparse:
        return run_replicated(op, args, kwargs)
    # Cast first: the terms of a partial sum can't be cast one by one.
    return assign(target, as_global(value.to(target.device, target.dtype).expand(target.shape), job_mesh))


@_handles(aten.zero_.default, aten.fill_.Scalar)
def _fill(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return creation.fill(args[0], args[1] if len(args) > 1 else 0)


@_handles(aten.uniform_.default, aten.normal_.default)
def _initialise(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    x, a, b, generator = schema.named_arguments(op, args, kwargs).values()
    normal = op is aten.normal_.default
    if (scale := b if normal else b - a) < 0:
        raise ShardplanError(
            f"{op} got {a} and {b}: " + ("std can't be negative." if normal else "to can't be less than from.")
        )
    return creation.fill_randomly(x, normal=normal, shift=a, scale=scale, generator=generator)


_FILLS: dict[str, Callable[[GlobalTensor, Mapping[str, Any]], Tensor]] = {
    "empty": lambda x, named: x,
    "zeros": lambda x, named: creation.fill(x, 0),
    "ones": lambda x, named: creation.fill(x, 1),
    "full": lambda x, named: creation.fill(x, named["fill_value"]),
    "rand": lambda x, named: creation.fill_randomly(x, normal=False),
    "randn": lambda x, named: creation.fill_randomly(x, normal=True),
}


@_handles(*(getattr(aten, f"{name}_like").default for name in _FILLS), aten.new_empty_strided.default)
@_handles(*(getattr(aten, f"new_{name}").default for name in ("empty", "zeros", "ones", "full")))
def _like(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """A tensor of the same shape lies as its model does; one of another shape is B. Only blank ones stay P."""
    x, named = args[0], schema.named_arguments(op, args, kwargs)
    if named["layout"] not in (None, torch.strided):
        return run_replicated(op, args, kwargs)
    name = schema.base_name(op).removeprefix("new_").split("_")[0]
    model = op(
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
        *args[1:],
        **{**kwargs, "device": "meta", "pin_memory": None},
    )
    shape, order = tuple(model.shape), memory_order(model.shape, model.stride())
    layout = (
        replicated(x.mesh.ndim) if shape != x.shape else x.sbp if name in ("empty", "zeros") else without_partial(x.sbp)
    )
    if not is_dense(shape, model.stride()):
        return run_replicated(op, args, kwargs)
    device, shard = named["device"] or x.device, vars(x).get("_local")
    on_host = shape == x.shape and device == x.device and shard is not None and has_likes_on_host(shard)
    return _FILLS[name](creation.allocate(shape, layout, x._job_mesh, model.dtype, device, order, on_host), named)


def _flat_memory(
    op: Op, x: GlobalTensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> tuple[Any, int]:
    """`x` as the vector that it is in memory, and the offset into that vector."""
    start = 0 if offset is None else offset - int(x.storage_offset())
    if not is_dense(x.shape, x.stride()) or start < 0 or start + extent(shape, strides) > x.numel():
        raise ShardplanError(
            f"{op} reaches memory outside the entries of this GlobalTensor, which other ranks may hold. "
            "Call it on the tensor that owns the memory, or on shardplan.gather of that."
        )
    return x.permute(memory_order(x.shape, x.stride())).view(-1), start


@_handles(aten.as_strided.default, aten.as_strided_copy.default)
def _as_strided(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    x, shape, strides, offset = schema.named_arguments(op, args, kwargs).values()
    flat, start = _flat_memory(op, x, shape, strides, offset)
    base = converted_alias(flat, replicated(x.mesh.ndim))
    model = torch.empty(x.storage_offset() + x.numel(), dtype=x.dtype, device="meta").as_strided(
        shape, strides, x.storage_offset() + start
    )
    local = absent(base._local, len(shape)) if x._meta.is_outside else base._local.as_strided(shape, strides, start)
    view = wrap_view(local, global_meta_of(model, x._job_mesh, base.sbp, x.device), base)
    return view if op is aten.as_strided.default else view.clone(memory_format=torch.contiguous_format)


@_handles(aten.as_strided_scatter.default)
def _as_strided_scatter(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    x, source, shape, strides, offset = schema.named_arguments(op, args, kwargs).values()
    x = as_global(x, job_mesh_of(args))
    start = _flat_memory(op, x, shape, strides, offset)[1]
    result = x.clone()
    aten.as_strided(result, shape, strides, start).copy_(source)
    return result


@_handles(aten.resize_.default, aten.resize_as_.default)
def _resize(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    x, shape = args[0], args[1].shape if isinstance(args[1], Tensor) else tuple(args[1])
    if not isinstance(x, GlobalTensor):
        return x.resize_(shape, **kwargs)
    if x.shape != shape:
        if x.numel() and (x.storage_offset() or not x.is_contiguous()):
            _refuse(op, args, kwargs)
        new = (
            shard_of(x, whole := replicated(x.mesh.ndim), x._job_mesh)
            .clone(memory_format=torch.contiguous_format)
            .resize_(shape, **kwargs)
        )
        resize(x, wrap(new, global_meta_of(new, x._job_mesh, whole)), op)
    return x


@_handles(*(getattr(aten.set_, name) for name in aten.set_.overloads()), aten.is_set_to.default)
def _refuse(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NoReturn:
    raise ShardplanError(
        f"{op} works on a tensor's raw memory, which for a GlobalTensor lies on many ranks. Use to_local or gather "
        "first."
    )


@_handles(aten.cudnn_batch_norm.default)
def _batch_norm(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """cuDNN's can't share statistics between ranks. torch's own gives the same, and keeps no workspace."""
    return *aten.native_batch_norm(*args, **kwargs), args[0].new_empty(0, dtype=torch.uint8)


@_handles(aten.cudnn_batch_norm_backward.default)
def _batch_norm_backward(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    x, grad, *statistics, epsilon, _ = schema.named_arguments(op, args, kwargs).values()
    return aten.native_batch_norm_backward(grad, x, *statistics, True, epsilon, [True] * 3)


@_handles(aten._foreach_norm.Scalar)
def _norms(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return foreach.norms(*args, **kwargs)
