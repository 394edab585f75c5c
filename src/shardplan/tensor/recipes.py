"""How to run one pure op on operands of given forms: worked out once from the op's rule, then looked up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.fake import results_of
from shardplan._torch.schema import Op
from shardplan.comm import world
from shardplan.comm.transfers import transfers_between
from shardplan.core.graph import Call
from shardplan.core.machine import NOMINAL
from shardplan.core.mesh import Mesh
from shardplan.core.sbp import B, Layout, replicated
from shardplan.core.shards import effective
from shardplan.core.signatures import BoundRule, Choice, Linear, Signature, Split
from shardplan.ops import registry
from shardplan.ops.calls import call_of, mapped, tensors_in
from shardplan.ops.kernel import Shard, kernel, runs_the_op
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import as_sequence, aten, bind
from shardplan.tensor.form import form_of
from shardplan.tensor.global_tensor import GlobalTensor, wrap
from shardplan.tensor.meshes import MeshChange, common_mesh
from shardplan.tensor.plain import count_as_whole

_RECIPES_PER_OP = 1024
# Only for larger operands is a new split worth more than the collectives that it may cause later.
_WORTH_SPLITTING_BYTES = 1 << 18
_MOST_SIGNATURES = 64
_HALF = (torch.float16, torch.bfloat16)
_SUMS = (aten.mm.default, aten.addmm.default, aten.sum.default, aten.mean.default, aten.linalg_vector_norm.default)


def mesh_of(items: Sequence[Any]) -> Mesh:
    """The mesh of the global tensors among an op's arguments."""
    return common_mesh(list(dict.fromkeys(x.mesh for x in tensors_in(items) if isinstance(x, GlobalTensor))))


def make_shard(bound: BoundRule, signature: Signature, mesh: Mesh, device: torch.device) -> Shard:
    """This rank's part of a call, on the job's real process groups."""
    # All ranks make the groups now: one with nothing to do would not, later.
    peers = {axis: world.group(mesh, axis, device) for axis in bound.exchange_axes(signature)}
    return Shard(bound, signature, mesh, world.coordinate(mesh), peers)


class Recipe:
    """A signature for one call, with the conversions that lead to it and the forms of the results."""

    def __init__(self, call: Call, operands: Sequence[Tensor], results: Any, mesh: Mesh) -> None:
        bound, coordinate = bind(call), world.coordinate(mesh)
        layouts = [x.sbp if isinstance(x, GlobalTensor) else replicated(mesh.ndim) for x in operands]
        layouts = [layout if len(layout) == mesh.ndim else layout * mesh.ndim for layout in layouts]
        self.signature = signature = _choose(bound, layouts, mesh)
        self.transfers: list[Sequence[Any]] = [
            transfers_between(spec.shape, spec.dtype.itemsize, source, target, mesh, coordinate)
            for spec, source, target in zip(bound.inputs, layouts, signature.inputs, strict=True)
        ]
        for index, x in enumerate(operands):
            if isinstance(x, GlobalTensor) and x.mesh != mesh:
                self.transfers[index] = [MeshChange(tuple(x.shape), x.sbp[0], x.mesh, mesh), *self.transfers[index]]
        supply, device_of_view = iter(signature.outputs), operands[0].device if schema.is_view(call.op) else None
        self.forms: list[Any] = [
            spec and form_of(x, mesh, next(supply), device_of_view)
            for x, spec in zip(as_sequence(results), call.outputs, strict=True)
        ]
        self.single = isinstance(results, Tensor)
        self._constants = [None if isinstance(x, Tensor) else x for x in as_sequence(results)]
        device = next(form.device for form in self.forms if form)
        shard = make_shard(bound, signature, mesh, device)
        self._op = schema.entry_point(call.op)
        self._kernel = (
            None
            if runs_the_op(bound, signature) and not shard.has_nothing_to_do()
            else kernel(call, bound, signature, shard, device)
        )
        self.converts = any(self.transfers)
        self.keeps_first = bool(
            self.single
            and runs_the_op(bound, signature)
            and not self.transfers[0]
            and bound.inputs[0].shape == bound.outputs[0].shape
            and effective(bound.inputs[0].shape, layouts[0], mesh)
            == effective(bound.inputs[0].shape, signature.outputs[0], mesh)
        )
        """Whether the op's in-place form can run on the first operand's shard."""
        self.widens = _rounds_twice(call, bound, signature, device)
        """Whether the op should run in float32, and its result be rounded afterwards."""
        self.direct = all(self.forms) and not self.converts and not self.widens and self._kernel is None
        """Whether there is nothing to do but run the op on the shards."""

    def converted(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The arguments, with each shard taken to the signature's layout."""
        routes = iter(self.transfers)

        def convert(item: Any) -> Any:
            for transfer in next(routes) if isinstance(item, Tensor) else ():
                item = transfer.run(item)
            return item

        return mapped(convert, (args, kwargs)) if self.converts else (args, kwargs)

    def compute(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """This rank's results, from arguments that are in the signature's layouts."""
        if self._kernel is None:
            return self._op(*args, **kwargs)
        return self._kernel(*tensors_in((*args, *kwargs.values())))

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self.compute(*self.converted(args, kwargs)) if self.converts else self.compute(args, kwargs)
        if self.single:
            return wrap(result, self.forms[0])
        return [
            wrap(x, form) if form else other
            for x, form, other in zip(as_sequence(result), self.forms, self._constants, strict=True)
        ]


def _rounds_twice(call: Call, bound: BoundRule, signature: Signature, device: torch.device) -> bool:
    """Whether ranks would round their terms of a half-precision sum, where it is cheap not to.

    One process sums in float32 and rounds once. Muon's iteration magnifies the difference several hundred times.
    """
    if call.op not in _SUMS or call.kwargs.get("dtype") or bound.outputs[0].dtype not in _HALF:
        return False
    operands = sum(spec.numel for spec in bound.inputs)
    cheap = bound.rule.kind != "matmul" or (device.type == "cpu" and operands <= 32 * bound.outputs[0].numel)
    return cheap and any(isinstance(c, Split) and c.factor in bound.summed | bound.exchanged for c in signature.choices)


def _choose(bound: BoundRule, layouts: Sequence[Layout], mesh: Mesh) -> Signature:
    # A term of a sum times an infinite entry is NaN where the sum is not, so P meets no other floating-point operand.
    floats = {i for i, spec in enumerate(bound.inputs) if spec.dtype.is_floating_point or spec.dtype.is_complex}
    options: list[list[Choice]] = [
        [
            *(
                c
                for c in bound.choices_at_hand(layouts, axis)
                if not isinstance(c, Linear) or floats <= set(c.operands)
            ),
            None,
        ]
        for axis in range(mesh.ndim)
    ]
    if any(spec.numel * spec.dtype.itemsize > _WORTH_SPLITTING_BYTES for spec in bound.inputs):
        wider = [
            each if all(layout[axis] is B for layout in layouts) else [*each, *bound.splits]
            for axis, each in enumerate(options)
        ]
        options = wider if math.prod(map(len, wider)) <= _MOST_SIGNATURES else options
    return bound.cheapest(layouts, options, mesh, NOMINAL)


def _work_out(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recipe | None:
    """None if only running the op can tell what it returns, if it refuses these arguments, or if one is sparse."""
    items = (*args, *kwargs.values())
    mesh = mesh_of(items)
    if any(x.layout != torch.strided for x in tensors_in(items)):
        return None
    try:
        results = results_of(op, args, kwargs, mapped, schema.is_view(op))
    except Exception:
        return None
    if next(tensors_in([results]), None) is None:
        return None
    return Recipe(call_of(op, args, kwargs, results), list(tensors_in(items)), results, mesh)


Lookup = Callable[[Sequence[Any], Mapping[str, Any]], tuple[Recipe | None, list[Any], Any]]


def recipe_book(op: Op) -> Lookup:
    """A function from arguments of `op` to their recipe, and to the same arguments with shards for global tensors.

    This is the path that every eager op takes, so it is written for speed.
    """
    recipes: dict[tuple[Any, ...], Recipe | None] = {}
    registry.on_change.append(recipes.clear)
    # An optimizer passes new scalars at every step. A pointwise rule asks only whether one is zero or infinite.
    any_scalar = is_pointwise(op)
    default_dtype = torch.get_default_dtype

    def unpack(items: Any, key: list[Any]) -> list[Any]:
        local = []
        for item in items:
            kind = type(item)
            if kind is GlobalTensor:
                key.append(item._form)
                item = item._local
            elif kind is int or item is None:
                key.append(item)
            elif kind is list or kind is tuple:
                key.append((list, len(item)))
                item = unpack(item, key)
            elif isinstance(item, Tensor):
                count_as_whole(item, op)
                dense = item.layout is torch.strided
                key.append(
                    (item.shape, item.stride(), item.storage_offset(), item.dtype, item.device) if dense else "sparse"
                )
            elif any_scalar and kind is float and item and math.isfinite(item):
                key.append(float)
            else:
                key.append(repr(item))
            local.append(item)
        return local

    def look_up(args: Sequence[Any], kwargs: Any) -> tuple[Recipe | None, list[Any], Any]:
        parts: list[Any] = [default_dtype()]
        local_args, local_kwargs = unpack(args, parts), kwargs
        if kwargs:
            parts += kwargs
            local_kwargs = dict(zip(kwargs, unpack(kwargs.values(), parts), strict=True))
        key = tuple(parts)
        try:
            return recipes[key], local_args, local_kwargs
        except KeyError:
            pass
        if len(recipes) >= _RECIPES_PER_OP:
            del recipes[next(iter(recipes))]
        recipe = recipes[key] = _work_out(op, args, kwargs)
        return recipe, local_args, local_kwargs

    return look_up
