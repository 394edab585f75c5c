"""The one test of every rule: run each signature on shards, in one process, and compare with the whole op."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.errors import ShardplanError
from shardplan.ir.graph import Call
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import Layout, P, S, layout_text
from shardplan.layout.shards import Shape
from shardplan.layout.signatures import BoundRule, Choice, Signature, Split
from shardplan.ops.calls import call_of, tensors_in
from shardplan.ops.kernel import Shard, kernel
from shardplan.ops.registry import as_sequence, aten, bind, entry_for, pure_overloads
from shardplan.ops.samples import Sample

_UNREPEATABLE = (aten.empty, aten.rand, aten.randn)


def check_rule(op: Any, samples: Sequence[Sample] | None = None) -> int:
    """Check the rule of `op` on `samples`, or on those that it was registered with. Returns how many signatures ran.

    Every signature runs on simulated ranks, on one axis and on two, with even, uneven and empty shards and with random
    terms for P. Raises a `ShardplanError` that names the first signature whose result is not the whole op's.
    """
    checked = 0
    for each in pure_overloads(op):
        entry = entry_for(each)
        if entry is None:
            raise ShardplanError(f"{each} has no rule to check. Give it one with @shardplan.rule.")
        chosen = entry.samples if samples is None else samples
        if not chosen:
            raise ShardplanError(
                f"There are no samples for {each}. Pass samples=[sample(...)] here or to @shardplan.rule."
            )
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            checked += sum(_check_sample(each, *sample.build()) for sample in chosen)
    return checked


def _check_sample(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    result = op(*args, **kwargs)
    call, operands = call_of(op, args, kwargs, result), list(tensors_in((*args, *kwargs.values())))
    bound = bind(call)
    wholes = [each for each, spec in zip(as_sequence(result), call.outputs, strict=True) if spec]
    cases = list(_cases(bound))
    for mesh, signature in cases:
        try:
            shards = [_scatter(x, layout, mesh) for x, layout in zip(operands, signature.inputs, strict=True)]
            results = _run_ranks(call, bound, signature, mesh, shards)
            for index, (whole, layout) in enumerate(zip(wholes, signature.outputs, strict=True)):
                _compare([each[index] for each in results], whole, layout, mesh, op.overloadpacket not in _UNREPEATABLE)
        except Exception as error:
            before, after = (", ".join(map(layout_text, side)) for side in (signature.inputs, signature.outputs))
            raise ShardplanError(
                f"The rule for {op} ({bound.rule}) is wrong on {mesh} for {before} -> {after}, "
                f"with shapes {[spec.shape for spec in bound.inputs]}: {error}"
            ) from error
    return len(cases)


def _cases(bound: BoundRule) -> Iterator[tuple[Mesh, Signature]]:
    plain: list[Choice] = [*bound.splits, *bound.declared_linear]
    cases = [(Mesh(n), (choice,)) for choice in plain for n in (2, 3)]
    for split in bound.splits:
        size = bound.sizes[split.factor]
        cases.append((Mesh(min(size + 1, 16)), (split,)))
        for piece in [piece for piece in range(2, size) if size % piece == 0][:2]:
            cases.append((Mesh(3), (Split(split.factor, inner=piece),)))
            if split.factor not in bound.contiguous:
                cases.append((Mesh(2), (Split(split.factor, outer=piece),)))
    for mesh, choices in [*cases, *((Mesh((2, 2)), pair) for pair in itertools.product(plain, repeat=2))]:
        if signature := bound.signature(choices, mesh):
            yield mesh, signature


def _positions(shape: Shape, layout: Layout, mesh: Mesh, rank: int) -> list[Tensor]:
    """For each dim, the positions that `rank` holds. This shares no code with the conversions."""
    held = [torch.ones(size, dtype=torch.bool) for size in shape]
    for split in {sbp for sbp in layout if isinstance(sbp, S)}:
        size = shape[split.dim] // (split.outer * split.inner)
        part = torch.arange(size)
        for sbp, n, index in zip(layout, mesh.shape, mesh.coordinate(rank), strict=True):
            part = part.tensor_split(n)[index] if sbp is split else part
        held[split.dim] &= torch.isin(torch.arange(shape[split.dim]) // split.inner % size, part)
    return [mask.nonzero()[:, 0] for mask in held]


def _take(whole: Tensor, layout: Layout, mesh: Mesh, rank: int) -> Tensor:
    for dim, positions in enumerate(_positions(whole.shape, layout, mesh, rank)):
        whole = whole.index_select(dim, positions)
    return whole.clone()


def _term(layout: Layout, mesh: Mesh, rank: int) -> tuple[int, ...]:
    return tuple(index for sbp, index in zip(layout, mesh.coordinate(rank), strict=True) if sbp is P)


def _scatter(whole: Tensor, layout: Layout, mesh: Mesh) -> list[Tensor]:
    first, *others = dict.fromkeys(_term(layout, mesh, rank) for rank in range(mesh.size))
    terms = {term: (torch.randn(whole.shape) * 3 * (whole.dtype != torch.bool)).to(whole.dtype) for term in others}
    terms[first] = whole - sum(terms.values()) if others and whole.dtype != torch.bool else whole
    return [_take(terms[_term(layout, mesh, rank)], layout, mesh, rank) for rank in range(mesh.size)]


def _compare(shards: list[Tensor], whole: Tensor, layout: Layout, mesh: Mesh, values: bool) -> None:
    """Each rank's shard, summed with those of its peers on the P axes, must be its part of the whole."""
    for rank in range(mesh.size):
        peers = [rank]
        for axis in (axis for axis, sbp in enumerate(layout) if sbp is P):
            peers = [each for peer in peers for each in mesh.peers(peer, axis)]
        got, expected = sum((shards[peer] for peer in peers[1:]), shards[peers[0]]), _take(whole, layout, mesh, rank)
        if not values:
            got, expected = torch.zeros_like(got), torch.zeros_like(expected)
        torch.testing.assert_close(got, expected, equal_nan=True)


class _Waiting(Exception):
    """A simulated rank has reached a collective that its peers have yet to reach."""


class _Peers(NamedTuple):
    posted: dict[tuple[int, int], Any]
    turns: Iterator[int]
    rank: int
    ranks: tuple[int, ...]

    def _from_all(self, item: Any) -> list[Any]:
        self.posted[self.rank, turn := next(self.turns)] = item
        if any((peer, turn) not in self.posted for peer in self.ranks):
            raise _Waiting
        return [self.posted[peer, turn] for peer in self.ranks]

    def stack(self, tensor: Tensor) -> Tensor:
        return torch.stack(self._from_all(tensor.clone()))

    def swap_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        parts = [each[self.ranks.index(self.rank)] for each in self._from_all(rows.clone().split(list(sent)))]
        if list(map(len, parts)) != list(received):
            raise ShardplanError("ranks disagree on how many rows they swap")
        return torch.cat(parts)


def _run_ranks(
    call: Call, bound: BoundRule, signature: Signature, mesh: Mesh, shards: list[list[Tensor]]
) -> list[list[Tensor]]:
    """Run the ranks in turn. One that must wait is run again, from its start, once the others have had their turn."""
    posted: dict[tuple[int, int], Any] = {}
    results: dict[int, list[Tensor]] = {}

    def run(rank: int) -> None:
        turns = itertools.count()
        peers = {axis: _Peers(posted, turns, rank, mesh.peers(rank, axis)) for axis in bound.exchange_axes(signature)}
        shard = Shard(bound, signature, mesh, mesh.coordinate(rank), peers)
        operands = [each[rank].clone() for each in shards]
        result = kernel(call, bound, signature, shard, torch.device("cpu"))(*operands)
        for operand, each in zip(operands, shards, strict=True):
            torch.testing.assert_close(operand, each[rank], equal_nan=True, msg="it changes an operand")
        results[rank] = [each for each, spec in zip(as_sequence(result), call.outputs, strict=True) if spec]

    while len(results) < mesh.size:
        progress = len(posted) + len(results)
        for rank in set(range(mesh.size)) - set(results):
            with contextlib.suppress(_Waiting):
                run(rank)
        if progress == len(posted) + len(results):
            raise ShardplanError("some ranks skip a collective that others wait in")
    return [results[rank] for rank in range(mesh.size)]
