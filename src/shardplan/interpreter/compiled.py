"""The functions that `compile=True` hands to Inductor."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardplan._torch import inductor
from shardplan.comm import rng
from shardplan.comm.job import Job
from shardplan.comm.progress import showing
from shardplan.errors import ShardplanWarning


def interpret(steps: Sequence[Any], gives: Sequence[int], *tensors: Tensor) -> Any:
    """Run the steps of a `Fused`, with kernels in place of their actions."""
    held: list[Any] = list(tensors)
    last_use = {number: step for step in steps for number in step[1] if number not in gives}
    for step in steps:
        kernel, reads, count = step
        results = kernel(*[held[number] for number in reads])
        held += [results] if count == 1 else results
        for number in reads:
            if last_use.get(number) is step:
                held[number] = None
    return held[gives[0]] if len(gives) == 1 else [held[number] for number in gives]


class Compiled:
    """It is compiled by its first call, which shows the strides."""

    def __init__(self, job: Job, function: Callable[..., Any]) -> None:
        self._job, self._function = job, function
        self._by_strides: dict[object, Callable[..., Any]] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        if (strides := tuple(map(Tensor.stride, tensors))) not in self._by_strides:
            self._by_strides[strides] = self._compile(tensors)
        results = self._by_strides[strides](*tensors)
        return results[0] if len(results) == 1 else results

    def _as_list(self, *tensors: Tensor) -> list[Tensor]:
        results = self._function(*tensors)
        return [results] if isinstance(results, Tensor) else results

    def _compile(self, tensors: Sequence[Tensor]) -> Callable[..., Any]:
        generators = rng.generators_of(tensors[0].device) if tensors else []
        geometries = tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        try:
            with showing(self._job, "compiling"), rng.restoring(generators, python=True):
                return inductor.compiled(self._as_list, geometries)
        except inductor.CantCompile as error:
            text = f"On rank {self._job.rank}, some ops can't be compiled ({error}), so they run uncompiled."
            warnings.warn(text, ShardplanWarning, stacklevel=1)
            return self._as_list
