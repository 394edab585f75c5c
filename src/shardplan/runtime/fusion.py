"""`compile=True`: each run of memory-bound ops between matmuls and collectives becomes one of Inductor's functions.

Runs are small, and those of repeated blocks are equal, so the time to compile does not grow with the layers.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from shardplan._torch import inductor
from shardplan.comm import world
from shardplan.core.errors import ShardplanWarning
from shardplan.runtime.lowering import Instruction, Register, needed_for
from shardplan.tensor import stream


def fused(instructions: Sequence[Instruction], outputs: Collection[Register]) -> list[Instruction]:
    """Instructions that give the same `outputs`. Views stay outside a run too, so that aliases are still known."""
    last_use = {register: time for time, each in enumerate(instructions) for register in each.inputs}
    last_use.update(dict.fromkeys(outputs, len(instructions)))
    result: list[Instruction] = []
    end = 0
    for run in _runs(instructions):
        end += len(run)
        ops = [each for each in run if not each.view]
        if run[0].fusion is None or len(ops) < 2:
            result += run
            continue
        wanted = [register for each in run for register in each.outputs if last_use.get(register, -1) >= end]
        computed = {register for each in ops for register in each.outputs}
        views = needed_for(run, wanted, computed)
        gives = [r for r in dict.fromkeys([*wanted, *(r for each in views for r in each.inputs)]) if r in computed]
        body = needed_for(run, gives, ())
        made = {register for each in body for register in each.outputs}
        takes = list(dict.fromkeys(register for each in body for register in each.inputs if register not in made))
        result += [Instruction(_Function(body, takes, gives), tuple(takes), tuple(gives)), *views]
    return result


def _runs(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    for _, run in itertools.groupby(instructions, lambda each: each.fusion):
        yield list(run)


class _Function:
    """It is compiled by its first call, which shows the strides."""

    def __init__(self, body: Sequence[Instruction], takes: Sequence[Register], gives: Sequence[Register]) -> None:
        self._body, self._takes, self._gives = body, takes, gives
        self._forms: dict[object, Callable[..., Any]] = {}

    def _interpret(self, *tensors: Tensor) -> list[Tensor]:
        held = dict(zip(self._takes, tensors, strict=True))
        for each in self._body:
            results = each.run(*map(held.__getitem__, each.inputs))
            held.update(zip(each.outputs, [results] if len(each.outputs) == 1 else results, strict=True))
        return [held[register] for register in self._gives]

    def _compile(self, tensors: Sequence[Tensor]) -> Callable[..., Any]:
        try:
            with stream.restoring(stream.generators_of(tensors[0].device) if tensors else [], python=True):
                return inductor.compiled(
                    self._interpret, tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
                )
        except Exception as error:
            cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
            where = f"On rank {world.rank()}, some ops of `{self._body[0].module or 'the model'}`"
            warnings.warn(
                f"{where} can't be compiled ({cause}), so they run uncompiled.", ShardplanWarning, stacklevel=1
            )
            return self._interpret

    def __call__(self, *tensors: Tensor) -> Any:
        if (strides := tuple(map(Tensor.stride, tensors))) not in self._forms:
            self._forms[strides] = self._compile(tensors)
        results = self._forms[strides](*tensors)
        return results[0] if len(results) == 1 else results
