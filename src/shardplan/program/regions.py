"""Which instructions are sliced together, and how. A cut spreads from a seed along the program, through the ops' rules.

Any answer is right, as `loops` collects a tensor wherever its two ends are cut differently. A poor one only saves less.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from shardplan.ir.graph import Graph
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import B, Layout, P, S
from shardplan.layout.shards import Shape
from shardplan.layout.signatures import Split
from shardplan.ops.pointwise import is_pointwise
from shardplan.ops.registry import bind
from shardplan.program.instructions import KEYS, Compute, Convert, Instruction, Register
from shardplan.program.time_axis import Cut, cut_for, cut_for_terms, ports, shard_bytes

Cuts = dict[Instruction, Cut]
MICROBATCH = "a microbatch"
"""Stands for a module's name."""
_WIDER = 1.5
"""A tensor is wide if it has so many times the entries of the one that a product makes it from."""


@dataclass(eq=False)
class Region:
    """Instructions that run in `count` turns."""

    name: str
    count: int
    cuts: Cuts
    share: float = 1.0
    """Of the forward's products."""
    meeting: Instruction | None = None
    """The first in the forward that needs all slices at once."""

    @property
    def is_useful(self) -> bool:
        return self.share > 0.5


@dataclass
class Body:
    """A forward and its backward as one list, in which each register is made once."""

    instructions: Sequence[Instruction]
    late: Collection[Instruction]
    """Those of the backward, with what it recomputes."""
    graph: Graph
    mesh: Mesh
    light: Collection[int]
    """The values that depend on no weight and have no gradient, such as masks. They are made wherever they are used."""
    made_by: dict[Register, Instruction] = field(init=False)
    readers: dict[Register, list[tuple[Instruction, int]]] = field(init=False)

    def __post_init__(self) -> None:
        self.made_by = {register: each for each in self.instructions for register in each.outputs}
        self.readers = defaultdict(list)
        for each in self.instructions:
            for position, register in enumerate(each.inputs):
                self.readers[register].append((each, position))

    def is_light(self, instruction: Instruction) -> bool:
        return all(register.layout and register.value in self.light for register in instruction.outputs)

    def shape(self, register: Register) -> Shape:
        return self.graph.values[register.value].shape if register.layout else ()


def light_values(graph: Graph) -> set[int]:
    heavy = {*graph.parameters.values(), *graph.gradients, *graph.tangents.values()}
    for _, node in graph.live_nodes():
        if not heavy.isdisjoint(node.inputs):
            heavy.update(node.outputs)
    return set(range(len(graph.values))) - heavy


def is_product(instruction: Instruction) -> bool:
    return isinstance(action := instruction.action, Compute) and bind(action.call).rule.kind in ("matmul", "conv")


class _Spread:
    """`admits` says which instructions may be cut, and `carries` along which registers a cut may spread."""

    def __init__(
        self, body: Body, admits: Callable[[Instruction, Cut], bool], carries: Callable[[Register], bool]
    ) -> None:
        self.body, self.admits, self.carries = body, admits, carries
        self.cuts: Cuts = {}
        self.failures = 0

    def to_readers(self, register: Register, sbp: S) -> None:
        self.run((reader, position, sbp) for reader, position in self.body.readers[register])

    def run(self, seeds: Iterable[tuple[Instruction, int, S]]) -> None:
        body, queue = self.body, deque(seeds)
        while queue:
            each, position, sbp = queue.popleft()
            if each in self.cuts:
                continue
            cut, is_light = cut_for(each.action, position, sbp, body.mesh), body.is_light(each)
            if cut is None or not self.admits(each, cut):
                self.failures += cut is None and not is_light
                continue
            self.cuts[each] = cut
            for register, taken in zip(each.inputs, cut.takes, strict=True):
                maker = body.made_by.get(register)
                if maker and isinstance(taken, S) and (body.is_light(maker) or self.carries(register)):
                    operands = len(maker.inputs) - (KEYS in maker.inputs)
                    queue.append((maker, operands + maker.outputs.index(register), taken))
            for register, given in zip(each.outputs, cut.gives, strict=True):
                if isinstance(given, S) and not is_light and self.carries(register):
                    queue.extend((reader, at, given) for reader, at in body.readers[register])

    def members(self) -> Iterator[tuple[Instruction, Cut]]:
        return ((each, cut) for each, cut in self.cuts.items() if not self.body.is_light(each))

    def most_turns(self) -> int:
        return min((cut.most for _, cut in self.members()), default=1)


def _pieces(shape: Shape, dim: int, mesh: Mesh) -> Iterator[int]:
    """Into how many blocks a dim may be seen, so that the ranks share out the blocks, and the turns each block."""
    axes = [size for size in mesh.shape if size > 1]
    products = {math.prod(some) for count in range(len(axes) + 1) for some in itertools.combinations(axes, count)}
    return (blocks for blocks in sorted(products) if shape[dim] % blocks == 0 and shape[dim] > blocks)


def batch_region(body: Body, count: int, scattered: Collection[Register]) -> Region | None:
    """The rows of the batch, from the arguments up to where rows meet, and all the way back.

    The gradients in `scattered` are summed over the ranks in each turn, so that no rank holds their terms whole.
    """
    best: Region | None = None
    shapes = (body.graph.values[value].shape for value in body.graph.arguments)
    for rows in list(dict.fromkeys(shape[0] for shape in shapes if shape))[:3]:
        for blocks in _pieces((rows,), 0, body.mesh):
            region, failures = _rows(body, rows, S(0, blocks), count)
            is_better = best and (region.share, len(region.cuts)) > (best.share, len(best.cuts))
            if best is None or (is_better and region.is_useful):
                best = region
            if not failures:
                break
        if best and best.is_useful:
            break
    if best is not None:
        _add_sums(body, best.cuts, scattered)
    return best


def _rows(body: Body, rows: int, sbp: S, count: int) -> tuple[Region, int]:
    early = [each for each in body.instructions if each not in body.late]
    spread = _Spread(body, lambda each, _: each not in body.late, lambda _: True)
    for reader, position in _batch_readers(body, early, rows):
        if reader not in spread.cuts:
            before = dict(spread.cuts)
            spread.run([(reader, position, sbp)])
            if any(_is_taken_otherwise(body, each, spread.cuts, before) for each in spread.cuts.keys() - before):
                spread.cuts = before  # It is as long as the batch by chance.

    cuts, after_meeting, read_whole, meeting = spread.cuts, set[Register](), set[Register](), None
    for each in early:
        cut = cuts.get(each)
        takes = cut.takes if cut else (None,) * len(each.inputs)
        given = [_given(body, cuts, register) for register in each.inputs]
        meets = any(x is not None and x is not taken for x, taken in zip(given, takes, strict=True))
        if meets or not after_meeting.isdisjoint(each.inputs):
            meeting = meeting or each
            cuts.pop(each, None)
            after_meeting.update(each.outputs)
            read_whole.update(each.inputs)

    def admits(each: Instruction, cut: Cut) -> bool:
        sliced = (register for register, taken in zip(each.inputs, cut.takes, strict=True) if taken is not B)
        return (each in body.late or body.is_light(each)) and after_meeting.isdisjoint(sliced)

    spread.admits = admits
    for each, cut in list(spread.members()):
        for register, given_as in zip(each.outputs, cut.gives, strict=True):
            if isinstance(given_as, S) and register not in read_whole:
                spread.to_readers(register, given_as)
    products = [each for each in early if is_product(each)] or [each for each in early if not body.is_light(each)]
    work = {each: sum(math.prod(body.shape(register)) for register in each.outputs) for each in products}
    share = sum(size for each, size in work.items() if each in cuts) / max(sum(work.values()), 1)
    return Region(MICROBATCH, min(count, spread.most_turns()), cuts, share, meeting), spread.failures


def _batch_readers(body: Body, early: Sequence[Instruction], rows: int) -> Iterator[tuple[Instruction, int]]:
    """Where an argument with so many rows, or a light tensor that is made from one, first meets the weights."""
    from_batch = {value for value in body.graph.arguments if body.graph.values[value].shape[:1] == (rows,)}
    for each in early:
        positions = [at for at, register in enumerate(each.inputs) if register.layout and register.value in from_batch]
        if not body.is_light(each):
            yield from ((each, at) for at in positions if body.shape(each.inputs[at])[:1] == (rows,))
        elif positions:
            from_batch.update(register.value for register in each.outputs)


def _is_taken_otherwise(body: Body, maker: Instruction, cuts: Cuts, earlier: Cuts) -> bool:
    return not body.is_light(maker) and any(
        reader in earlier and earlier[reader].takes[position] is not given and not is_product(reader)
        for register, given in zip(maker.outputs, cuts[maker].gives, strict=True)
        for reader, position in body.readers[register]
    )


def _given(body: Body, cuts: Cuts, register: Register) -> object:
    """How the turns give a register, if they alone make it."""
    maker = body.made_by.get(register)
    if maker is None or maker not in cuts or body.is_light(maker):
        return None
    return cuts[maker].gives[maker.outputs.index(register)]


def _add_sums(body: Body, cuts: Cuts, scattered: Collection[Register]) -> None:
    """A turn takes its term of a gradient through views, casts and sums, so that one total is kept for a weight."""
    wanted = set(scattered)
    for each in reversed(body.instructions):
        if not each.origin.forward and each not in cuts and not wanted.isdisjoint(each.outputs):
            wanted.update(each.inputs)
    for each in body.instructions:
        if each.origin.forward or each in cuts:
            continue
        action = each.action
        is_cheap = isinstance(action, Compute) and (action.is_view or is_pointwise(action.call.op))
        if is_cheap or (isinstance(action, Convert) and each.outputs[0] in wanted):
            given = [_given(body, cuts, register) for register in each.inputs]
            terms = [position for position, sbp in enumerate(given) if sbp is P]
            if terms and all(sbp in (P, None) for sbp in given) and (cut := cut_for_terms(action, terms, body.mesh)):
                cuts[each] = cut


def wide_regions(body: Body, most_bytes: int) -> list[Region]:
    """Around each tensor of a product that is larger than that: an output head, a wide MLP, attention with a mask."""
    regions, taken = list[Region](), set[Instruction]()
    seeds, blocks_for = cache(partial(_seed, mesh=body.mesh, most_bytes=most_bytes)), dict[object, S]()
    for each in body.instructions:
        if each in taken or not isinstance(each.action, Compute) or not (seed := seeds(each.action)):
            continue
        position, dim, size = seed
        narrow = body.shape(each.inputs[position])
        is_attention = len(each.outputs) > 1
        if body.is_light(each) or not (each.origin.forward or is_attention):
            continue
        best: tuple[tuple[int, int], S, _Spread] | None = None
        known = blocks_for.get(each.action)
        for sbp in [known] if known else _token_splits(body, each, narrow, dim):
            spread = _Spread(body, lambda other, _: other not in taken, partial(_is_wide, body, narrow, is_attention))
            spread.run([(each, position, sbp)])
            made = (x for member, _ in spread.members() for x in _sliced_results(member, spread.cuts[member]))
            count = -(-max([size, *(shard_bytes(*x, body.mesh) for x in made)]) // most_bytes)
            score = -spread.failures, min(count, spread.most_turns())
            if each in spread.cuts and (best is None or score > best[0]):
                best = score, sbp, spread
            if score == (0, count):
                break
        if best is not None and best[0][1] > 1:
            (_, count), blocks_for[each.action], spread = best
            taken.update(member for member, _ in spread.members())
            regions.append(Region(each.origin.module, count, spread.cuts))
    return regions


def _sliced_results(instruction: Instruction, cut: Cut) -> Iterator[tuple[TensorSpec, Layout]]:
    """Such as logits in float32, which are larger than those that the product gives."""
    results = () if instruction.is_view else ports(instruction.action)[1]
    return (each for each, sbp in zip(results, cut.gives, strict=False) if isinstance(sbp, S))


def _is_wide(body: Body, narrow: Shape, is_attention: bool, register: Register) -> bool:
    return not is_attention and math.prod(body.shape(register)) >= _WIDER * math.prod(narrow)


def _seed(action: Compute, mesh: Mesh, most_bytes: int) -> tuple[int, int, int] | None:
    """For a product with a large result, or attention with a large mask: an operand, its dim of rows, and the bytes."""
    bound, (operands, results) = bind(action.call), ports(action)
    if bound.rule.kind != "matmul":
        return None
    is_attention = Split("q") in bound.splits
    rows = "q" if is_attention else "m"
    having = [at for at, dims in enumerate(bound.dims[: len(operands)]) if any(rows in names for names in dims)]
    if not having:
        return None
    position = having[0] if is_attention else having[-1]  # A bias comes first, and a mask after the queries.
    spec, layout = max((operands[at] for at in having), key=lambda x: x[0].numel) if is_attention else results[0]
    size = shard_bytes(spec, layout, mesh)
    if size * max(1, 4 // spec.dtype.itemsize) <= most_bytes or not (
        is_attention or spec.numel >= _WIDER * operands[position][0].numel
    ):
        return None
    if is_attention and spec.numel <= operands[position][0].numel:
        return None
    return position, next(dim for dim, names in enumerate(bound.dims[position]) if rows in names), size


def _token_splits(body: Body, product: Instruction, narrow: Shape, dim: int) -> Iterator[S]:
    """A linear layer's rows are those of several dims. Only a slice of one of those passes the view that parts them."""
    sizes, result = narrow[dim : dim + 1], body.shape(product.outputs[0])
    for reader, _ in body.readers[product.outputs[0]]:
        if len(narrow) == 2 and reader.is_view and (parted := body.shape(reader.outputs[0]))[-1:] == result[-1:]:
            sizes = parted[:-1] if math.prod(parted) == math.prod(result) else sizes
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        for blocks in _pieces(sizes, at, body.mesh):
            yield S(dim, math.prod(sizes[:at]) * blocks, math.prod(sizes[at + 1 :]))
