"""Running the steps of a route on this rank's shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.group import Group, Wait
from shardplan.comm.job import JobMesh
from shardplan.host.memory import new_buffer
from shardplan.layout.mesh import Coordinate, Mesh
from shardplan.layout.routes import RouteStep, StepKind, route
from shardplan.layout.sbp import B, Layout, P, S, layout_text
from shardplan.layout.shards import Range, Shape, balanced, grid_of, local_shape

Finish = Callable[[], list[Tensor]]

_SUMMED_BY_BACKENDS = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
_HALF = (torch.float16, torch.bfloat16)
_SUMMED_AS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
# Below this many bytes, one round in which everyone sends everything beats the 2(n − 1) rounds of gloo's ring.
_RING_BYTES = 1 << 18


class Transfer:
    """One step, for one tensor, as seen by one rank. The result never shares memory with the shard it came from.

    Shards are read as boxes on the grid of both layouts, with dims in `order`, which all ranks must agree on. Results
    are dense in that order: given the order that a tensor already has in memory, nothing is ever transposed.
    """

    def __init__(
        self, step: RouteStep, shape: Shape, mesh: Mesh, coordinate: Coordinate, order: Shape | None = None
    ) -> None:
        self.step, self.kind = step, step.kind
        self.what = f"the {step.kind.value} of a {shape} tensor from {layout_text(step.source)}"
        self._index = coordinate[step.axis]
        dims = order or tuple(range(len(shape)))
        self._order = None if dims == tuple(sorted(dims)) else dims
        self._inverse = [dims.index(dim) for dim in range(len(dims))]
        source, target = (
            tuple(S(dims.index(sbp.dim), sbp.outer, sbp.inner) if isinstance(sbp, S) else sbp for sbp in layout)
            for layout in (step.source, step.target)
        )
        shape = tuple(shape[dim] for dim in dims)
        grid = grid_of(shape, (*source, *target))
        self._before, self._after = (
            tuple(held.size for held in grid.ranges(layout, mesh, coordinate)) for layout in (source, target)
        )
        self._shape = local_shape(shape, target, mesh, coordinate)
        old, new = source[step.axis], target[step.axis]
        self.sums = old is P
        self._joined = grid.cell_of[old] if isinstance(old, S) else None
        self._parted = grid.cell_of[new] if isinstance(new, S) else None
        self._members = mesh.shape[step.axis]
        self.group_numel = math.prod(local_shape(shape, (*source[: step.axis], B, *source[step.axis + 1 :]), mesh))
        """Entries that the largest group holds together. All ranks get the same figure."""

    @cached_property
    def _places(self) -> list[Range]:
        """Like `_parts`, made when first used: the planner makes transfers too, for any number of ranks."""
        return self._ranges(self._after, self._joined)

    @cached_property
    def _parts(self) -> list[Range]:
        return self._ranges(self._before, self._parted)

    def _ranges(self, cells: Shape, cell: int | None) -> list[Range]:
        return [] if cell is None else [balanced(cells[cell], self._members, i) for i in range(self._members)]

    def box(self, shard: Tensor) -> Tensor:
        return (shard.permute(self._order) if self._order else shard).reshape(self._before)

    def new_box(self, like: Tensor) -> Tensor:
        return new_buffer(like, self._after)

    def result(self, box: Tensor) -> Tensor:
        shard = box.view(self._shape)
        return shard.permute(self._inverse) if self._order else shard

    def part(self, box: Tensor, member: int) -> Tensor:
        """What `member` needs of this rank's shard."""
        return _narrow(box, self._parted, self._parts, member)

    def place(self, box: Tensor, member: int) -> Tensor:
        """Where in the result the part from `member` goes."""
        return _narrow(box, self._joined, self._places, member)

    def is_even_and_outermost(self) -> bool:
        """Whether the members' parts are equal, and lie one after another in memory."""
        cell, cells = (self._parted, self._before) if self._joined is None else (self._joined, self._after)
        assert cell is not None
        return math.prod(self._before[:cell]) == 1 and cells[cell] % self._members == 0

    def run_locally(self, shard: Tensor) -> Tensor:
        """A slice or a pad."""
        box = self.box(shard)
        if self.kind is StepKind.SLICE:
            return self.result(self.new_box(box).copy_(self.part(box, self._index)))
        padded = box.new_zeros(self._after)
        if self._joined is not None or self._index == 0:
            self.place(padded, self._index).copy_(box)
        return self.result(padded)

    def run(self, job_mesh: JobMesh, shard: Tensor) -> Tensor:
        if shard.is_meta:  # Forward-mode differentiation works out shapes there.
            return self.result(self.new_box(shard))
        if P in self.step.source:
            for keeper in job_mesh.job.keepers:
                keeper.notice_sending(shard)
        return start(job_mesh, [self], [shard])()[0] if self.kind.communicates else self.run_locally(shard)


def _narrow(box: Tensor, cell: int | None, ranges: Sequence[Range], member: int) -> Tensor:
    return box if cell is None else box.narrow(cell, *ranges[member])


def start(job_mesh: JobMesh, transfers: Sequence[Transfer], shards: Sequence[Tensor], donate: bool = False) -> Finish:
    """Start steps on one axis, for shards of one dtype, as one collective. Call the result to wait for their results.

    All-reduces merge only with each other. With `donate`, the shards are not needed again, and may be overwritten.
    """
    first, dtype = transfers[0], shards[0].dtype
    group = job_mesh.group(first.step.axis, shards[0].device)
    boxes = [transfer.box(shard) for transfer, shard in zip(transfers, shards, strict=True)]
    if dtype.is_complex:
        boxes = [box.resolve_conj() for box in boxes]
    if first.kind is StepKind.ALL_REDUCE and dtype in _SUMMED_BY_BACKENDS:
        large = sum(transfer.group_numel for transfer in transfers) * dtype.itemsize > _RING_BYTES
        if group.has_fast_collectives or (large and group.size > 2):
            return _all_reduce(transfers, boxes, group, donate)
    elif group.has_fast_collectives and len(transfers) == 1 and first.kind is not StepKind.ALL_TO_ALL:
        summed_well = dtype in _SUMMED_BY_BACKENDS and not _rounds_on_the_way(dtype, group)
        if (summed_well or not first.sums) and first.is_even_and_outermost():
            return _gather_or_scatter(first, boxes[0].contiguous(), group)
    return _exchange(transfers, boxes, group)


def _gather_or_scatter(transfer: Transfer, box: Tensor, group: Group) -> Finish:
    collective, result = group.reduce_scatter if transfer.sums else group.all_gather, transfer.new_box(box)
    wait = collective(result, box, _what([transfer], box.dtype))

    def finish() -> list[Tensor]:
        wait()
        return [transfer.result(result)]

    return finish


def _rounds_on_the_way(dtype: torch.dtype, group: Group) -> bool:
    """A backend's ring rounds the running total to `dtype` at every rank that it passes."""
    return dtype in _HALF and group.size > 2


def _what(transfers: Sequence[Transfer], dtype: torch.dtype) -> str:
    more = f", with {len(transfers) - 1} more" if len(transfers) > 1 else ""
    return f"{transfers[0].what} ({dtype}{more})"


def _all_reduce(transfers: Sequence[Transfer], boxes: list[Tensor], group: Group, donate: bool) -> Finish:
    in_place = donate and len(boxes) == 1 and boxes[0].is_contiguous()
    flat = boxes[0].view(-1) if in_place else _joined(boxes)
    what, sizes = _what(transfers, flat.dtype), [box.numel() for box in boxes]
    wait = (
        _all_reduce_wide(flat, group, what) if _rounds_on_the_way(flat.dtype, group) else group.all_reduce(flat, what)
    )

    def finish() -> list[Tensor]:
        wait()
        sums = [flat] if len(sizes) == 1 else [part.clone() for part in flat.split(sizes)]
        return [transfer.result(total) for transfer, total in zip(transfers, sums, strict=True)]

    return finish


def _all_reduce_wide(flat: Tensor, group: Group, what: str) -> Wait:
    """Each member sums one part in float32, and hands it round. That sends as many bytes as a ring does."""
    parts = flat.tensor_split(group.size)
    own = parts[group.index]
    terms = [own if member == group.index else new_buffer(own, own.shape) for member in range(group.size)]
    wait = group.exchange(parts, terms, what)

    def finish() -> None:
        wait()
        _sum_into(own, terms)
        terms.clear()
        group.exchange([own] * group.size, parts, what)()

    return finish


def _exchange(transfers: Sequence[Transfer], boxes: list[Tensor], group: Group) -> Finish:
    """Every member sends each other one the parts that it needs, packed into one message."""
    me, members = group.index, range(group.size)
    results = [transfer.new_box(box) for transfer, box in zip(transfers, boxes, strict=True)]
    parts = [[t.part(box, member) for t, box in zip(transfers, boxes, strict=True)] for member in members]
    places = [[t.place(box, member) for t, box in zip(transfers, results, strict=True)] for member in members]
    # A lone part lands straight in the result, unless it is one of several terms of a sum.
    direct = len(transfers) == 1 and not (transfers[0].sums and group.size > 2)
    same_for_all = all(transfer.step.target[transfer.step.axis] is B for transfer in transfers)
    packed = _pack(parts[me]) if same_for_all else boxes[0]
    outgoing = [packed if same_for_all or member == me else _pack(parts[member]) for member in members]
    incoming = [
        each[0]
        if member == me or (direct and each[0].is_contiguous())
        else new_buffer(each[0], [sum(map(Tensor.numel, each))])
        for member, each in enumerate(places)
    ]
    wait = group.exchange(outgoing, incoming, _what(transfers, boxes[0].dtype))
    for transfer, place, part in zip(transfers, places[me], parts[me], strict=True):
        if not transfer.sums:
            place.copy_(part)
    own: list[Any] = [part if transfer.sums else None for transfer, part in zip(transfers, parts[me], strict=True)]
    del parts

    def finish() -> list[Tensor]:
        wait()
        outgoing.clear()
        received = [own if member == me else _unpack(incoming[member], places[member]) for member in members]
        for index, transfer in enumerate(transfers):
            if transfer.sums:
                _sum_into(results[index], [each[index] for each in received])
                continue
            for member in members:
                if member != me and received[member][index] is not places[member][index]:
                    places[member][index].copy_(received[member][index])
        return [transfer.result(box) for transfer, box in zip(transfers, results, strict=True)]

    return finish


def _pack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].resolve_neg() if len(parts) == 1 and parts[0].is_contiguous() else _joined(parts)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return new_buffer(parts[0], parts[0].shape).copy_(parts[0]).view(-1)
    return torch.cat([part.reshape(-1) for part in parts])


def _unpack(message: Tensor, places: Sequence[Tensor]) -> Sequence[Tensor]:
    if message is places[0]:
        return places
    pieces = message.split([place.numel() for place in places])
    return [piece.view(place.shape) for piece, place in zip(pieces, places, strict=True)]


def _sum_into(total: Tensor, terms: Sequence[Tensor]) -> None:
    """Add in the members' order, so that every rank gets the same bits. Narrow floats are rounded only once."""
    if total.dtype in _SUMMED_AS:
        total, *terms = (each.view(_SUMMED_AS[each.dtype]) for each in (total, *terms))
    is_float8 = total.dtype.is_floating_point and total.dtype.itemsize == 1  # It has no arithmetic.
    if is_float8 or (total.dtype in _HALF and len(terms) > 2):
        wide = terms[0].float()
        for term in terms[1:]:
            wide.add_(term.float() if is_float8 else term)
        total.copy_(wide)
        return
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total.add_(term)


@lru_cache(maxsize=1 << 12)
def _transfers(
    shape: Shape, itemsize: int, source: Layout, target: Layout, mesh: Mesh, coordinate: Coordinate
) -> tuple[Transfer, ...]:
    """The cheapest route, ready to run. It is empty if the two layouts give the same shards."""
    return tuple(Transfer(step, shape, mesh, coordinate) for step in route(shape, itemsize, source, target, mesh).steps)


def convert(shard: Tensor, shape: Shape, source: Layout, target: Layout, job_mesh: JobMesh) -> Tensor:
    """This rank's shard under `target`. It is `shard` itself if nothing has to change."""
    if source != target:
        mesh, coordinate = job_mesh.mesh, job_mesh.coordinate
        try:
            for transfer in _transfers(shape, shard.dtype.itemsize, source, target, mesh, coordinate):
                shard = transfer.run(job_mesh, shard)
        except Exception as error:  # Such as memory that runs out.
            job_mesh.job.report(error)
            raise
    return shard
