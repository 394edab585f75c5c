"""The eager path: each op on a global tensor takes the cheapest signature for the layouts at hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import dynamo, schema
from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan._torch.schema import Op
from shardplan._torch.subclass import same_memory
from shardplan.comm import rng
from shardplan.comm.job import Job
from shardplan.comm.replicas import take_from_first
from shardplan.eager import foreach, plain, special
from shardplan.eager.aliasing import assign, converted_alias, written
from shardplan.eager.entries import lookup_for
from shardplan.eager.fallback import resize, run_replicated
from shardplan.eager.global_tensor import GlobalTensor, become, job_mesh_of, wrap_view
from shardplan.eager.meta import global_meta_of
from shardplan.errors import ShardplanError
from shardplan.layout.mesh import require_all_ranks
from shardplan.layout.sbp import replicated
from shardplan.ops import registry, unsteady
from shardplan.ops.calls import declared_form, draws, mapped, may_draw, replayed_draw, tensors_in
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import aten, entry_for

Runner = Callable[[Sequence[Any], Mapping[str, Any]], Any]

_runners: dict[tuple[int, int], Runner] = {}
"""By the op's id and the version of the rules. They hold nothing of a job."""
_NO_KEYWORDS: Mapping[str, Any] = {}


@dynamo.never_traced
def dispatch(cls: type, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = _NO_KEYWORDS) -> Any:
    """`GlobalTensor.__torch_dispatch__`."""
    if (backward := backward_number()) != NO_BACKWARD:
        plain.compare_after(_job_of(args, kwargs), backward)
    try:
        run = _runners[id(op), registry.version]
    except KeyError:
        dynamo.keep_out()
        run = _runners[id(op), registry.version] = _steadied(_runner(op)) if unsteady.is_unsteady(op) else _runner(op)
    try:
        return run(args, kwargs)
    except Exception as error:  # Its cause may lie in this rank's shards alone.
        for x in tensors_in((*args, *kwargs.values())):
            if isinstance(x, GlobalTensor):
                x._job_mesh.job.report(error)
        raise


def _job_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
    first = args[0] if args else None
    return (first._job_mesh if isinstance(first, GlobalTensor) else job_mesh_of((*args, *kwargs.values()))).job


def _runner(op: Op) -> Runner:
    if op in special.handlers:
        return partial(special.handlers[op], op)
    if foreach.is_pointwise_on_lists(op):
        return partial(foreach.run_on_lists, op)
    pure = schema.pure_form(op) if schema.is_mutable(op) else op
    has_rule = pure is not None and entry_for(pure) is not None
    if schema.is_composite(op) and not (has_rule and not schema.is_view(op)):
        define = schema.decomposition(op)
        return lambda args, kwargs: define(*args, **kwargs)
    if schema.is_view(op):
        return _view(op)
    if torch.Tag.inplace_view in op.tags and pure is not None:
        return lambda args, kwargs: become(args[0], pure(*args, **kwargs))
    if schema.is_mutable(op):
        if not has_rule or pure is None:
            return _replicated(op)
        return _with_out(op, pure) if any(argument.is_out for argument in schema.arguments(op)) else _in_place(op, pure)
    if not has_rule:
        return _replicated(op)
    if op is aten.native_batch_norm.default:
        return _updating_statistics(op, _pure(op))
    return _random(op) if may_draw(op) else _pure(op)


def _steadied(inner: Runner) -> Runner:
    """Only on the way to a gradient, as one rank alone may compute a metric from whole tensors."""

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        returned = inner(args, kwargs)
        is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
        for x in registry.as_sequence(returned) if is_trained or backward_number() != NO_BACKWARD else ():
            if isinstance(x, GlobalTensor) and x.device.type == unsteady.DEVICE and unsteady.rounds(x.dtype):
                groups = [x._job_mesh.group(axis, x.device) for axis in unsteady.replica_axes(x.sbp, x.mesh)]
                take_from_first(groups, x._local)
        return returned

    return run


def _pure(op: Op) -> Runner:
    look_up = lookup_for(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        entry, local_args, local_kwargs = look_up(args, kwargs)
        if entry is None:
            return run_replicated(op, args, kwargs)
        # In a backward the terms stay apart: under autocast they are about to be cast, and then summed in float32.
        if entry.widens and backward_number() == NO_BACKWARD:
            wide = [x.float() if isinstance(x, Tensor) else x for x in args]
            return op(*wide, **kwargs).to(entry.metas[0].dtype)
        return entry.run(local_args, local_kwargs)

    return run


def _view(op: Op) -> Runner:
    look_up = lookup_for(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        entry, local_args, local_kwargs = look_up(args, kwargs)
        base = args[0]
        if entry is None:
            base = converted_alias(base, replicated(base.mesh.ndim))
            op(torch.empty_strided(base.shape, args[0].stride(), dtype=base.dtype, device="meta"), *args[1:], **kwargs)
            require_all_ranks(base.mesh, f"For {op}, a tensor")
            views = op(base._local, *local_args[1:], **local_kwargs)
            return mapped(lambda x: wrap_view(x, global_meta_of(x, base._job_mesh, base.sbp), base), views)
        if entry.converts:
            base = converted_alias(base, entry.signature.inputs[0])
            local_args[0] = base._local
        views = entry.compute(local_args, local_kwargs)
        if (
            entry.single
            and not local_args[0].is_contiguous()
            and views.numel()
            and not same_memory(views, local_args[0])
        ):
            # The shard's strides differ from the whole's, and its reshape is a copy. This alias needs no other rank.
            base = converted_alias(base, base.sbp)
            views = entry.compute([base._local, *local_args[1:]], local_kwargs)
        if entry.single:
            return wrap_view(views, entry.metas[0], base)
        return [wrap_view(x, meta, base) for x, meta in zip(registry.as_sequence(views), entry.metas, strict=True)]

    return run


def _in_place(op: Op, pure: Op) -> Runner:
    look_up, call = lookup_for(pure), schema.entry_point(op)
    straight = is_pointwise(pure) and not may_draw(op)
    whole = _replicated(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target = args[0]
        if not isinstance(target, GlobalTensor):  # It stays this rank's own, and may hold anything.
            return whole(args, kwargs)
        if straight:
            entry, local_args, local_kwargs = look_up(args, kwargs)
            if entry is not None and entry.keeps_first:
                local_args, local_kwargs = entry.converted(local_args, local_kwargs)
                call(*local_args, **local_kwargs)
                written(target)
                return target
        every, keywords = schema.call_form(pure, schema.named_arguments(op, args, kwargs))  # Their defaults may differ.
        result = pure(*every, **keywords)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            return run_replicated(op, args, kwargs)  # which raises torch's own error
        return assign(target, result.to(target.dtype))

    return run


def _with_out(op: Op, pure: Op) -> Runner:
    names = [argument.name for argument in schema.arguments(op) if argument.is_out]
    otherwise = _replicated(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        targets, rest = [kwargs[name] for name in names], {k: v for k, v in kwargs.items() if k not in names}
        if not any(isinstance(x, GlobalTensor) for x in tensors_in(args)) or not all(
            isinstance(x, Tensor) for x in targets
        ):
            return otherwise(args, kwargs)
        results = registry.as_sequence(pure(*args, **rest))
        # The dtype of `out` can change how an op computes, or make it refuse.
        if len(results) != len(targets) or any(
            x is None or x.dtype != t.dtype for x, t in zip(results, targets, strict=True)
        ):
            return otherwise(args, kwargs)
        for result, target in zip(results, targets, strict=True):
            if result.shape != target.shape and isinstance(target, GlobalTensor):
                resize(target, result, op)
            else:
                assign(target.resize_(result.shape) if result.shape != target.shape else target, result)
        return targets[0] if len(targets) == 1 else tuple(targets)

    return run


def _updating_statistics(op: Op, otherwise: Runner) -> Runner:
    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        declared = declared_form(op, args)
        if declared is None:
            return otherwise(args, kwargs)
        *results, mean, variance = declared(*args, **kwargs)
        assign(args[3], mean)
        assign(args[4], variance)
        return tuple(results)

    return run


def _replicated(op: Op) -> Runner:
    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not draws(op, args, kwargs):
            return run_replicated(op, args, kwargs)
        generator = schema.named_arguments(op, args, kwargs).get("generator")
        device = next(tensors_in((*args, *kwargs.values()))).device
        with rng.following_first_rank(_job_of(args, kwargs), [generator] if generator else rng.generators_of(device)):
            return run_replicated(op, args, kwargs)

    return run


def _random(op: Op) -> Runner:
    look_up, without_chance, whole = lookup_for(op, draws=True), _pure(op), _replicated(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (seed := replayed_draw(op, args, kwargs)) is not None:
            entry, local_args, local_kwargs = look_up(args, kwargs)
            if entry is None or entry.job_mesh is not getattr(seed, "_job_mesh", entry.job_mesh):
                raise ShardplanError(
                    f"{op} can't draw its forward's dropout mask again, as its gradient lies on another mesh. Give "
                    "attention its operands on the mesh on which its result is used."
                )
            return entry.run(local_args, local_kwargs, [0])
        if not draws(op, args, kwargs):
            return without_chance(args, kwargs)
        named = schema.named_arguments(op, args, kwargs)
        if is_pointwise(op) or "dropout_p" in named:
            entry, local_args, local_kwargs = look_up(*schema.call_form(op, {**named, "generator": None}))
            if entry is not None and any(entry.signature.choices):
                return entry.run(local_args, local_kwargs, [rng.next_key(entry.job_mesh.job, named.get("generator"))])
        return whole(args, kwargs)

    return run
