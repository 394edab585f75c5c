"""Cutting a step's instructions into a forward and a backward, and deciding what is kept between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from shardplan.core.graph import Graph
from shardplan.program.lowering import KEYS, Instruction, Lowering, Register, needed_for
from shardplan.program.program import Program, owners

Run = tuple[str, ...]
"""Modules that are recomputed together."""


class Phases:
    def __init__(
        self, graph: Graph, lowering: Lowering, regathered: Collection[str], recomputed: Sequence[Run]
    ) -> None:
        self.inputs = {*lowering.inputs.values(), KEYS}
        self.results = [*lowering.outputs, *lowering.checks]
        self.instructions = needed_for(lowering.instructions, self.results, self.inputs)
        """Of the forward."""
        self.owner = owners(self.instructions)
        self.dropped: dict[Register, str | Run] = self._copies(graph, lowering, regathered)
        """The registers that are not kept for the backward, with the parameter or the run that is the reason."""
        self.dropped = self._checkpointed() | self._recomputed(recomputed) | self.dropped
        kept = {register for each in self.instructions for register in each.outputs if register not in self.dropped}
        self.backward = backward_program(lowering, self.inputs | kept)
        self.saved = [register for register in self.backward.inputs if register in kept]
        self.forward = Program(self.instructions, [*self.results, *self.saved], lowering.compiled)

    def _copies(self, graph: Graph, lowering: Lowering, names: Collection[str]) -> dict[Register, str | Run]:
        """What is computed from one of these parameters alone."""
        found: dict[Register, str | Run] = {
            lowering.inputs[graph.parameters[n]]: n for n in names if n in graph.parameters
        }
        for each in self.instructions if found else ():
            if len(sources := {found.get(register) for register in each.inputs}) == 1 and (name := sources.pop()):
                found.update(dict.fromkeys(each.outputs, name))
        return found

    def _checkpointed(self) -> dict[Register, str | Run]:
        return self._inside(lambda each: None if each.region is None else (f"checkpoint {each.region}",))

    def _recomputed(self, runs: Sequence[Run]) -> dict[Register, str | Run]:
        run_of: dict[str, Run | None] = {"": None} | {name: run for run in runs for name in run}

        def around(module: str) -> Run | None:
            if module not in run_of:
                run_of[module] = around(module.rpartition(".")[0])
            return run_of[module]

        return self._inside(lambda each: around(each.module))

    def _inside(self, run_of: Callable[[Instruction], Run | None]) -> dict[Register, str | Run]:
        """What is computed in a run, and used nowhere else in the forward."""
        if not any(map(run_of, self.instructions)):
            return {}
        made_in = {register: run_of(each) for each in self.instructions for register in each.outputs}
        uses = [(register, run_of(each)) for each in self.instructions if not each.view for register in each.inputs]
        memory = self.owner.get
        leaving = {
            memory(r, r) for r, run in (*uses, *((r, None) for r in self.results)) if made_in.get(memory(r, r)) != run
        }
        return {r: run for r in made_in if memory(r, r) not in leaving and (run := made_in.get(memory(r, r)))}


def backward_program(lowering: Lowering, at_hand: Collection[Register]) -> Program:
    """Whatever it needs of the forward and is not at hand is computed again, as late as can be."""
    needed = needed_for(lowering.instructions, lowering.gradients.values(), {*at_hand, *lowering.tangents.values()})
    position = {each: index for index, each in enumerate(needed)}
    waiting = {register: each for each in needed if each.forward for register in each.outputs}
    ordered: list[Instruction] = []

    def bring(registers: Collection[Register]) -> None:
        missing, found = list(registers), set()
        while missing:
            if (each := waiting.pop(missing.pop(), None)) and each in position and each not in found:
                found.add(each)
                missing += each.inputs
        ordered.extend(sorted(found, key=position.pop))

    for each in [each for each in needed if not each.forward]:
        bring(each.inputs)
        ordered.append(each)
    bring(list(lowering.gradients.values()))
    return Program(ordered, list(lowering.gradients.values()), lowering.compiled)
