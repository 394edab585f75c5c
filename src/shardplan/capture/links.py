"""Which of a tape's outputs pass gradients to which others, and to which sources. Sets are bits of integers."""

from __future__ import annotations

from collections.abc import Iterator

from shardplan.capture.stitch import Backward
from shardplan.capture.tape import Tape


def members(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits).bit_length() - 1
        bits ^= lowest


class Links:
    def __init__(self, tape: Tape) -> None:
        count = len(tape.outputs)
        self._all_outputs = outputs_bits = (1 << count) - 1
        self.views = frozenset(position for position, output in enumerate(tape.outputs) if output.is_view)
        self.points = [p for p, output in enumerate(tape.outputs) if output.differentiable and not output.is_view]
        """The outputs that get a node in autograd's graph."""
        direct = self._direct(tape)
        self._reach = [0] * count
        """For each output: the outputs, and then the sources, that its gradient reaches inside the segment."""
        nearest = {}
        for position in self.points:
            further = 0
            for other in members(direct[position] & outputs_bits):
                further |= self._reach[other]
            self._reach[position], nearest[position] = direct[position] | further, direct[position] & ~further

        readers: dict[int, int] = {}
        for position in self.points:
            for source in members(self._reach[position] >> count):
                readers[source] = readers.get(source, 0) | 1 << position
        groups: dict[int, list[int]] = {}
        for source, outputs in sorted(readers.items()):
            groups.setdefault(outputs, []).append(source)
        self.groups = list(groups.values())
        """Sources that get a gradient from the same outputs."""
        group_of = {source: number for number, group in enumerate(self.groups) for source in group}
        self.parents = {position: list(members(bits & outputs_bits)) for position, bits in nearest.items()}
        """For each point, the outputs that it reaches, and through no other output."""
        self.children: dict[int, list[int]] = {}
        for position, parents in self.parents.items():
            for parent in parents:
                self.children.setdefault(parent, []).append(position)
        self.parent_groups = {
            position: sorted({group_of[source] for source in members(bits >> count)})
            for position, bits in nearest.items()
        }
        self._is_scalar = [not output.meta.shape for output in tape.outputs]

    @staticmethod
    def _direct(tape: Tape) -> list[int]:
        count = len(tape.outputs)
        positions = {output.value: position for position, output in enumerate(tape.outputs) if output.differentiable}
        bits = {source.value: 1 << count + at for at, source in enumerate(tape.sources) if source.meta.requires_grad}
        direct = [0] * count
        for entry in tape.entries:
            for value, result in zip(entry.results, entry.traced.results, strict=True):
                if value not in bits:
                    reached = 0
                    for slot in result.depends:
                        reached |= bits.get(entry.operands[slot], 0)
                    if value in positions:
                        direct[positions[value]], reached = reached, 1 << positions[value]
                    bits[value] = reached
        return direct

    def reaches(self, position: int, other: int) -> bool:
        return bool(self._reach[position] >> other & 1)

    def reached_from(self, starts: frozenset[int]) -> set[int]:
        """These outputs, and those that their gradients pass."""
        return {*starts, *(other for start in starts for other in members(self._reach[start] & self._all_outputs))}

    def likely_backward(self) -> Backward:
        """It starts from the scalars, and then, last first, from each output that reaches a further source."""
        starts, covered = set[int](), 0
        for position in sorted(self.points, key=lambda position: (not self._is_scalar[position], -position)):
            if self._reach[position] & ~self._all_outputs & ~covered or (self._reach[position] and not starts):
                starts.add(position)
                covered |= self._reach[position]
        return Backward(frozenset(starts), self.views)
