"""What one rank runs for an op under a signature."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any, Protocol

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan.ir.graph import Call, specs_in
from shardplan.layout.mesh import Coordinate, Mesh
from shardplan.layout.rule import LocalSizes, TensorSpec
from shardplan.layout.sbp import On, S
from shardplan.layout.shards import Range, Shape, grid_of, local_shape
from shardplan.layout.signatures import BoundRule, Signature, Split
from shardplan.layout.strides import dense_strides
from shardplan.ops.calls import mapped, may_draw
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import aten, kernel_overrides, tensor_arguments


class Peers(Protocol):
    """The ranks on one axis."""

    def stack(self, tensor: Tensor) -> Tensor:
        """Their tensors, along a new first dim."""

    def swap_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[i]` rows to member i, in order, and get `received[i]` from it."""


class Shard:
    """One rank's part of one call, as a rule's local form sees it."""

    is_limited = False
    """Whether the user has given a memory limit, so that it must not keep more than its rule says."""

    def __init__(
        self, bound: BoundRule, signature: Signature, mesh: Mesh, coordinate: Coordinate, peers: Mapping[int, Peers]
    ) -> None:
        self._bound, self._signature, self._mesh, self.coordinate = bound, signature, mesh, coordinate
        self.peers = peers
        """For each axis over which the local form communicates, in order."""
        self.signature_key = signature.choices, mesh
        """Equal for calls that are split alike."""
        self.sizes = bound.local_sizes(signature, mesh, coordinate)
        """The local size of each factor, as in `shard.sizes.m`."""
        self.shapes = [
            local_shape(s.shape, layout, mesh, coordinate)
            for s, layout in zip(bound.outputs, signature.outputs, strict=True)
        ]
        """The local shape of each result."""
        self.factors = bound.split_factors(signature.choices)
        """The factors that are split."""
        places = zip(signature.choices, coordinate, strict=True)
        self._is_elsewhere = any(isinstance(choice, On) and choice.index != index for choice, index in places)
        self.empty = self._is_elsewhere or any(getattr(self.sizes, factor) == 0 for factor in self.factors)
        """Whether this rank holds nothing of some factor."""
        self.exchanges = bool(self.factors & bound.exchanged)
        """Whether an exchanged factor is split."""
        self._holders_of: dict[str, dict[int, list[int]]] = {}

    def start(self, factor: str) -> int:
        """Where this rank's run of a contiguous factor starts."""
        return self._run(factor, self.coordinate).start

    def _run(self, factor: str, coordinate: Coordinate) -> Range:
        layout = self._bound.factor_layout(factor, self._signature.choices)
        grid = grid_of((self.whole(factor),), layout)
        start, length = 0, 1
        for size, held in zip(grid.cells, grid.ranges(layout, self._mesh, coordinate), strict=True):
            start, length = start * size + held.start, length * held.size
        return Range(start, length)

    @cached_property
    def largest(self) -> LocalSizes:
        """As `sizes`, on the rank that has the most, which all ranks can go by."""
        return self._bound.local_sizes(self._signature, self._mesh)

    @property
    def geometry(self) -> tuple[Any, ...]:
        """Equal for shards on which a kernel does the same."""
        starts = map(self.start, sorted(self.factors & self._bound.contiguous))
        return *self.shapes, *self.sizes.inputs, *starts

    def whole(self, factor: str) -> int:
        """A factor's global size."""
        return self._bound.sizes[factor]

    def holders(self, factor: str) -> dict[int, list[int]]:
        """For each axis that splits a contiguous factor: where on that axis each of its positions lies."""
        if factor not in self._holders_of:
            layout = self._bound.factor_layout(factor, self._signature.choices)
            axes = [axis for axis, sbp in enumerate(layout) if isinstance(sbp, S)]
            places = [place for place in self._places(axes) for _ in range(self._run(factor, place).size)]
            self._holders_of[factor] = {axis: [place[axis] for place in places] for axis in axes}
        return self._holders_of[factor]

    def _places(self, axes: Collection[int]) -> Iterator[Coordinate]:
        """The ranks that differ from this one on `axes` alone."""
        sizes = enumerate(self._mesh.shape)
        return itertools.product(*(range(n) if axis in axes else [self.coordinate[axis]] for axis, n in sizes))

    def gather(self, tensor: Tensor) -> Tensor:
        """The tensors of the ranks that share out the exchanged factors, along a new first dim.

        Every rank must call this with the same shape. What an empty rank passes is left out.
        """
        stacked = tensor.unsqueeze(0)
        for peers in reversed(list(self.peers.values())):
            stacked = peers.stack(stacked).flatten(0, 1)
        return stacked if self._not_empty is None else stacked[self._not_empty]

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of what `gather` gives."""
        return self.gather(tensor).sum(0, dtype=tensor.dtype)

    @cached_property
    def _not_empty(self) -> list[int] | None:
        sizes = [self._bound.local_sizes(self._signature, self._mesh, place) for place in self._places(self.peers)]
        holders = [
            i for i, local in enumerate(sizes) if all(getattr(local, f) for f in self.factors & self._bound.exchanged)
        ]
        return None if len(holders) == len(sizes) else holders

    def has_nothing_to_do(self) -> bool:
        """Whether every result is known to be empty or zero. Many kernels refuse empty operands."""
        if self._is_elsewhere:
            return True
        bound = self._bound
        travelling = {factor for name in self.factors for factor in bound.paired.get(name, ())}
        for factor in self.factors - bound.exchanged - travelling:
            if getattr(self.sizes, factor) == 0:
                results = zip(bound.outputs, bound.dims[len(bound.inputs) :], strict=True)
                in_all = all(not spec.numel or any(factor in dim for dim in dims) for spec, dims in results)
                if in_all or (factor in bound.summed and not bound.addends):
                    return True
        return False


def runs_the_op(bound: BoundRule, signature: Signature) -> bool:
    """Whether ranks run the op itself, not the rule's local form."""
    splits = any(isinstance(choice, Split) for choice in signature.choices)
    # A view's local form also serves when nothing is split: it copes with strides that differ from one process's.
    return bound.rule.local is None or not (splits or bound.rule.kind == "view")


def implementation(op: schema.Op) -> Callable[..., Any]:
    """What a rank calls to run the op itself."""
    return kernel_overrides.get(op) or schema.entry_point(op)


def kernel(
    call: Call, bound: BoundRule, signature: Signature, shard: Shard, device: torch.device
) -> Callable[..., Any]:
    """A function from the operands' shards to the op's results on this rank."""
    if shard.has_nothing_to_do():
        if bound.rule.kind == "view" and _are_empty_and_alike(bound, shard):  # All ranks see the same aliases.
            return lambda x, *_: _empty_views(x, shard.shapes)
        return lambda *_: zero_results(call.outputs, shard, device)
    if runs_the_op(bound, signature) and not (shard.is_limited and bound.rule.paired):  # Experts heed a limit.
        return _cast(call) or with_arguments(implementation(call.op), call)
    local = bound.rule.local
    assert local is not None
    given = [item for _, item in tensor_arguments(call.op, schema.named_arguments(call.op, call.args, call.kwargs))]
    if all(isinstance(item, TensorSpec) for item in given):
        return lambda *tensors: local(shard, *tensors)
    return lambda *tensors: local(shard, *with_tensors(given, iter(tensors)))


def _cast(call: Call) -> Callable[..., Any] | None:
    """Under autocast a third of the ops are casts, and this way to one takes half the time."""
    if call.op is aten._to_copy.default and call.kwargs.keys() == {"dtype"} and call.args != call.outputs:
        return methodcaller("to", dtype=call.kwargs["dtype"])
    return None


def _are_empty_and_alike(bound: BoundRule, shard: Shard) -> bool:
    return all(0 in shape for shape in shard.shapes) and all(x.dtype == bound.inputs[0].dtype for x in bound.outputs)


def _empty_views(x: Tensor, shapes: Sequence[Shape]) -> Any:
    views = [x.as_strided(shape, dense_strides(shape)) for shape in shapes]
    return views[0] if len(views) == 1 else views


def may_overwrite(call: Call) -> bool:
    """Whether the result could take the memory of the first operand."""
    pointwise = is_pointwise(call.op) and call.args[:1] == call.outputs and not may_draw(call.op)
    return pointwise and any(schema.overwriting_forms(call.op))


def overwriting_kernel(call: Call, shard: Shard) -> Callable[..., Any] | None:
    """For a pointwise op, a kernel that writes the result over the first operand, which must be dense."""
    if shard.empty or not may_overwrite(call):
        return None
    in_place, with_out = schema.overwriting_forms(call.op)
    if in_place is not None:
        return with_arguments(schema.entry_point(in_place), call)
    if with_out is not None:
        function, name = schema.entry_point(with_out), schema.arguments(with_out)[-1].name
        return with_arguments(lambda *args, **kwargs: function(*args, **kwargs, **{name: args[0]}), call)
    return None


def is_memory_bound(call: Call, bound: BoundRule) -> bool:
    """Whether it is one of torch's ops that gain by fusion. Those that take indices must raise torch's errors."""
    indexed = any(not spec.dtype.is_floating_point and spec.dtype != torch.bool for spec in bound.inputs)
    kind = bound.rule.kind
    plain = kind == "view" or is_pointwise(call.op) or (kind == "memory" and not indexed)
    known = call.op.namespace == "aten" and bool(bound.rule.pattern)
    return known and plain and not any(spec.dtype.is_complex for spec in bound.tensors)


def zero_results(outputs: tuple[TensorSpec | None, ...], shard: Shard, device: torch.device) -> Any:
    shapes = iter(shard.shapes)
    results = [spec and torch.zeros(next(shapes), dtype=spec.dtype, device=device) for spec in outputs]
    return results[0] if len(results) == 1 else results


def with_arguments(function: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """`function` of the tensors alone, with the other arguments of `call`."""
    args, kwargs = call.args, call.kwargs
    leading = len(list(itertools.takewhile(lambda item: isinstance(item, TensorSpec), args)))
    rest = args[leading:]
    if next(specs_in((*rest, *kwargs.values())), None) is None:
        return (lambda *tensors: function(*tensors, *rest, **kwargs)) if rest or kwargs else function
    if not leading and args and list(specs_in((*args, *kwargs.values()))) == args[0]:
        return lambda *tensors: function(tensors, *args[1:], **kwargs)

    def run(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        return function(
            *with_tensors(args, supply), **dict(zip(kwargs, with_tensors(kwargs.values(), supply), strict=True))
        )

    return run


def with_tensors(items: Any, tensors: Iterator[Any]) -> list[Any]:
    """`items` with the next tensor in place of each spec."""
    return mapped(lambda item: next(tensors) if isinstance(item, TensorSpec) else item, list(items))
