"""The eager path: each op on a global tensor takes the cheapest signature for the layouts at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan._torch.schema import Op
from shardplan._torch.subclass import same_memory
from shardplan.comm import world
from shardplan.core.sbp import replicated
from shardplan.ops import registry
from shardplan.ops.calls import declared_form, draws, mapped, may_draw, replayed_draw, tensors_in
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import aten, entry_for
from shardplan.tensor import foreach, plain, special, stream
from shardplan.tensor.aliasing import assign, mirror, written
from shardplan.tensor.fallback import resize, run_replicated
from shardplan.tensor.form import form_of
from shardplan.tensor.global_tensor import GlobalTensor, become, wrap_view
from shardplan.tensor.recipes import mesh_of, recipe_book
from shardplan.tensor.shortcuts import Runner, Shortcuts

_runners: dict[int, Runner] = {}
registry.on_change.append(_runners.clear)
_NO_KEYWORDS: Mapping[str, Any] = {}
_last_backward = NO_BACKWARD


def dispatch(cls: type, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = _NO_KEYWORDS) -> Any:
    """`GlobalTensor.__torch_dispatch__`."""
    global _last_backward
    if (backward := backward_number()) != _last_backward:
        _last_backward = backward
        if backward != NO_BACKWARD:
            plain.compare_after(backward)
    try:
        run = _runners[id(op)]
    except KeyError:
        run = _runners[id(op)] = _runner(op)
    return run(args, kwargs)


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
    return _random(op) if may_draw(op) else _pure(op, with_shortcuts=True)


def _pure(op: Op, with_shortcuts: bool = False) -> Runner:
    look_up = recipe_book(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recipe, local_args, local_kwargs = look_up(args, kwargs)
        if recipe is None:
            return run_replicated(op, args, kwargs)
        if recipe.direct and with_shortcuts and not kwargs:
            recipe.direct = False  # Offered once is enough.
            shortcuts.add(args, local_args, recipe.forms)
            _runners[id(op)] = shortcuts.run
        # In a backward the terms stay apart: under autocast they are about to be cast, and then summed in float32.
        if recipe.widens and backward_number() == NO_BACKWARD:
            wide = [x.float() if isinstance(x, Tensor) else x for x in args]
            return op(*wide, **kwargs).to(recipe.forms[0].dtype)
        return recipe.run(local_args, local_kwargs)

    shortcuts = Shortcuts(op, run)
    return run


def _view(op: Op) -> Runner:
    look_up = recipe_book(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recipe, local_args, local_kwargs = look_up(args, kwargs)
        base = args[0]
        if recipe is None:
            base = mirror(base, replicated(base.mesh.ndim))
            op(torch.empty_strided(base.shape, args[0].stride(), dtype=base.dtype, device="meta"), *args[1:], **kwargs)
            views = op(base._local, *local_args[1:], **local_kwargs)
            return mapped(lambda x: wrap_view(x, form_of(x, base.mesh, base.sbp), base), views)
        if recipe.converts:
            base = mirror(base, recipe.signature.inputs[0])
            local_args[0] = base._local
        views = recipe.compute(local_args, local_kwargs)
        if (
            recipe.single
            and not local_args[0].is_contiguous()
            and views.numel()
            and not same_memory(views, local_args[0])
        ):
            # The shard's strides differ from the whole's, and its reshape is a copy. This mirror needs no other rank.
            base = mirror(base, base.sbp)
            views = recipe.compute([base._local, *local_args[1:]], local_kwargs)
        if recipe.single:
            return wrap_view(views, recipe.forms[0], base)
        return [wrap_view(x, form, base) for x, form in zip(registry.as_sequence(views), recipe.forms, strict=True)]

    return run


def _in_place(op: Op, pure: Op) -> Runner:
    look_up, call = recipe_book(pure), schema.entry_point(op)
    straight = is_pointwise(pure) and not may_draw(op)
    whole = _replicated(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target = args[0]
        if not isinstance(target, GlobalTensor):  # It stays this rank's own, and may hold anything.
            return whole(args, kwargs)
        if straight:
            recipe, local_args, local_kwargs = look_up(args, kwargs)
            if recipe is not None and recipe.keeps_first:
                local_args, local_kwargs = recipe.converted(local_args, local_kwargs)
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
        with stream.following_first_rank([generator] if generator else stream.generators_of(device)):
            return run_replicated(op, args, kwargs)

    return run


def _random(op: Op) -> Runner:
    look_up, without_chance, whole = recipe_book(op), _pure(op), _replicated(op)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not draws(op, args, kwargs) and replayed_draw(op, args, kwargs) is None:
            return without_chance(args, kwargs)
        # Fused attention draws its dropout mask again in the backward, which here could be split another way.
        if is_pointwise(op):
            named = schema.named_arguments(op, args, kwargs)
            recipe, local_args, local_kwargs = look_up(*schema.call_form(op, {**named, "generator": None}))
            if recipe is not None and any(recipe.signature.choices):
                number = stream.shard_number(recipe.signature.choices, world.coordinate(mesh_of(args)))
                with stream.seeded(stream.seed_for(stream.next_key(named.get("generator")), *number), args[0].device):
                    return recipe.run(local_args, local_kwargs)
        return whole(args, kwargs)

    return run
