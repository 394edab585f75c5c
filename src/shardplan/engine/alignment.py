"""When ranks make the same calls in different orders, as a loop over a set of strings does, all run rank 0's tape."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardplan.capture.tape import Entry, Output, Tape
from shardplan.comm.agreement import digest


class Summary(NamedTuple):
    """A tape, as it can be sent to other ranks."""

    sources: list[tuple[int, int]]
    """Each one's value, and a number that tells which tensor it is."""
    entries: list[tuple[int, tuple[int, ...], int, int, str, int | None, int | None]]
    """The call's digest, its operands, its first result and how many there are, and the rest of an `Entry`."""
    outputs: list[tuple[int, str, bool, int | None, bool]]
    constants: frozenset[int]
    """The positions of the plain sources without a gradient. Of those with one number, any can stand for another."""


class Alignment(NamedTuple):
    tape: Tape
    sources: list[int]
    """For each of its sources, the position of this rank's."""
    outputs: list[int | None]
    """Likewise. None is for one that only other ranks hold."""


def summary_of(tape: Tape, fingerprints: Sequence[int]) -> Summary:
    pairs = zip(tape.sources, fingerprints, strict=True)
    return Summary(
        [(source.value, digest(repr((source[1:], number)))) for source, number in pairs],
        [(each.traced.digest, each.operands, each.first, len(each.results), *each[3:]) for each in tape.entries],
        [(output.value, repr(output.meta), *output[2:]) for output in tape.outputs],  # type: ignore[misc]
        frozenset(at for at, each in enumerate(tape.sources) if not (each.layout or each.meta.requires_grad)),
    )


def aligned(tape: Tape, summaries: Sequence[Summary], rank: int) -> Alignment | None:
    """Rank 0's tape, made of this rank's calls and tensors; or None on all ranks, if they differ in more than order."""
    first = summaries[0]
    matches = [_match(first, each) for each in summaries]
    if any(each is None for each in matches):
        return None
    sources, own_values = matches[rank]  # type: ignore[misc]
    calls = {entry.traced.digest: entry.traced for entry in tape.entries}
    entries = tuple(Entry(calls[call], operands, at, *rest) for call, operands, at, _, *rest in first.entries)  # type: ignore[arg-type]
    metas = {value: result.meta for e in entries for value, result in zip(e.results, e.traced.results, strict=True)}
    kinds = {value: rest for value, _, *rest in first.outputs}
    for each, match in zip(summaries, matches, strict=True):
        for value, (_, _, *rest) in zip(match[1], each.outputs, strict=True):  # type: ignore[index]
            kinds.setdefault(value, rest)
    own = {value: position for position, value in enumerate(own_values)}
    outputs = tuple(Output(value, metas[value], *kinds[value]) for value in sorted(kinds))  # type: ignore[arg-type]
    new_sources = tuple(tape.sources[at]._replace(value=v) for at, (v, _) in zip(sources, first.sources, strict=True))
    return Alignment(Tape(new_sources, entries, outputs), sources, [own.get(output.value) for output in outputs])


def _match(first: Summary, other: Summary) -> tuple[list[int], list[int]] | None:
    """For each source of `first`, its position in `other`; and for each output of `other`, its value in `first`."""
    if Counter(each[0] for each in first.entries) != Counter(each[0] for each in other.entries):
        return None
    if Counter(number for _, number in first.sources) != Counter(number for _, number in other.sources):
        return None
    positions: dict[int, deque[int]] = defaultdict(deque)
    for position, (_, number) in enumerate(other.sources):
        positions[number].append(position)
    sources = [positions[number].popleft() for _, number in first.sources]
    renumbered = {own: position for position, own in enumerate(sources)}
    alike: dict[int, int] = {}
    numbers = [alike.setdefault(n, at) if at in first.constants else at for at, (_, n) in enumerate(first.sources)]
    ours, theirs = _histories(first, numbers), _histories(other, [numbers[renumbered[i]] for i in range(len(sources))])

    def key(output: Sequence[Hashable], history: Hashable, target: int | None) -> Hashable:
        return history, output[1], output[2], target, output[4]

    wanted = {at: None if each[3] is None else renumbered[each[3]] for at, each in enumerate(other.outputs)}
    free = dict(enumerate(first.outputs))
    found: dict[int, int] = {}
    for kind in (0, 1):  # First those that are computed alike; then those that come from the same sources.
        candidates: dict[Hashable, deque[int]] = defaultdict(deque)
        for at, output in free.items():
            candidates[key(output, ours[output[0]][kind], output[3])].append(at)
        for at, output in enumerate(other.outputs):
            if at not in found and (same := candidates[key(output, theirs[output[0]][kind], wanted[at])]):
                found[at] = free.pop(same.popleft())[0]
    by_history = {history[0]: value for value, history in ours.items()}
    for at, (value, _, _, target, is_view) in enumerate(other.outputs):
        if at not in found:  # Only this rank holds it.
            if target is not None or is_view or by_history.get(theirs[value][0]) in (None, *found.values()):
                return None
            found[at] = by_history[theirs[value][0]]
    if any(target is not None or is_view for _, _, _, target, is_view in free.values()):
        return None
    return sources, [found[at] for at in range(len(other.outputs))]


def _histories(summary: Summary, numbers: Sequence[int]) -> dict[int, tuple[int, int]]:
    """For each value, a hash of how it is computed, and the set of the sources that it comes from."""
    found = {value: (number, 1 << number) for (value, _), number in zip(summary.sources, numbers, strict=True)}
    for call, operands, first, count, *_ in summary.entries:
        sources = 0
        for value in operands:
            sources |= found[value][1]
        how = (call, *(found[value][0] for value in operands))
        for index in range(count):
            found.setdefault(first + index, (hash((*how, index)), sources))
    return found
