"""The region of a step that can run a few rows of the batch at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from shardplan.layout.sbp import B, P, S
from shardplan.ops.pointwise import is_pointwise
from shardplan.program.instructions import Compute, Convert, Instruction, Register
from shardplan.program.regions import MICROBATCH, Body, Cuts, Region, Spread, block_counts, is_product
from shardplan.program.stages import StageModules, stage_finder
from shardplan.program.time_axis import Cut, cut_for_terms


def batch_region(body: Body, count: int, scattered: Collection[Register], stages: StageModules) -> Region | None:
    """The rows of the batch, from the arguments up to where rows meet, and all the way back.

    The gradients in `scattered` are summed over the ranks in each turn, so that no rank holds their terms whole.
    """
    best: Region | None = None
    shapes = (body.graph.values[value].shape for value in body.graph.arguments)
    for rows in list(dict.fromkeys(shape[0] for shape in shapes if shape and shape[0]))[:3]:
        for blocks in block_counts((rows,), 0, body.mesh):
            region, failures = _rows(body, rows, S(0, blocks), count)
            is_better = best and (region.share, len(region.cuts)) > (best.share, len(best.cuts))
            if best is None or (is_better and region.is_useful):
                best = region
            if not failures:
                break
        if best and best.is_useful:
            break
    if best is not None:
        _add_sums(body, best.cuts, scattered, stages)
    return best


def _rows(body: Body, rows: int, sbp: S, count: int) -> tuple[Region, int]:
    early = [each for each in body.instructions if each not in body.late]
    spread = Spread(body, lambda each, _: each not in body.late, lambda _: True)
    for reader, position, inner in _batch_readers(body, early, rows):
        if reader not in spread.cuts:
            before = dict(spread.cuts)
            spread.run([(reader, position, S(0, sbp.outer, inner))])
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


def _batch_readers(body: Body, early: Sequence[Instruction], rows: int) -> Iterator[tuple[Instruction, int, int]]:
    """Where an argument with so many rows, or a light tensor that is made from one, first meets the weights.

    With the entries that a row has in its first dim: a linear layer flattens its input.
    """
    from_batch = {value for value in body.graph.arguments if body.graph.values[value].shape[:1] == (rows,)}
    for each in early:
        positions = [at for at, register in enumerate(each.inputs) if register.layout and register.value in from_batch]
        if not body.is_light(each):
            lengths = {at: shape[0] for at in positions if (shape := body.shape(each.inputs[at])) and shape[0]}
            yield from ((each, at, length // rows) for at, length in lengths.items() if length % rows == 0)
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


def _add_sums(body: Body, cuts: Cuts, scattered: Collection[Register], stages: StageModules) -> None:
    """A turn takes its term of a gradient through views, casts and sums, so that one total is kept for a weight.

    But each stage that uses a weight keeps its own, which is then sent once.
    """
    wanted, stage_of = set(scattered), stage_finder(stages)
    users: dict[Register, int | None] = {}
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
            makers = [(x, body.made_by[x].origin.module) for x in map(each.inputs.__getitem__, terms)]
            found = {users.get(register, stage_of(module)) for register, module in makers}
            if (
                len(found) == 1
                and all(sbp in (P, None) for sbp in given)
                and (cut := cut_for_terms(action, terms, body.mesh))
            ):
                cuts[each], users[each.outputs[0]] = cut, found.pop()
