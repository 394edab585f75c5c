"""Which instructions are sliced together, and how. A cut spreads from a seed along the program, through the ops' rules.

Any answer is right, as `loops` collects a tensor wherever its two ends are cut differently. A poor one only saves less.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shardplan.ir.graph import Graph
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import S
from shardplan.layout.shards import Shape
from shardplan.ops.registry import bind
from shardplan.program.instructions import KEYS, Compute, Convert, Instruction, Register
from shardplan.program.time_axis import Cut, cut_for

Cuts = dict[Instruction, Cut]
MICROBATCH = "a microbatch"
"""Stands for a module's name."""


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
    def is_blocked_by_layouts(self) -> bool:
        """Rows that the ranks can't share evenly are not sliced across a change of how they are split."""
        return not self.is_useful and self.meeting is not None and isinstance(self.meeting.action, Convert)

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


def is_product(instruction: Instruction) -> bool:
    return isinstance(action := instruction.action, Compute) and bind(action.call).is_product


class Spread:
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


def block_counts(shape: Shape, dim: int, mesh: Mesh) -> Iterator[int]:
    """Into how many blocks a dim may be seen, so that the ranks share out the blocks, and the turns each block."""
    axes = [size for size in mesh.shape if size > 1]
    products = {math.prod(some) for count in range(len(axes) + 1) for some in itertools.combinations(axes, count)}
    return (blocks for blocks in sorted(products) if shape[dim] % blocks == 0 and shape[dim] > blocks)
