"""Running a program as a CUDA graph, which launches all its kernels and collectives in one call.

A graph reads and writes the addresses that it was captured with. So it is replayed only while the weights and the saved
activations are where they were, and nothing else holds a result of its last replay. Any other run takes the loop.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.subclass import memory_number, memory_users
from shardplan.comm.agreement import all_gather_ints
from shardplan.comm.job import Job
from shardplan.errors import ShardplanError
from shardplan.kernels.cross_entropy.op import LOGITS_GRADIENT
from shardplan.ops.registry import bind
from shardplan.program.instructions import Action, Compute, Program, Sliced

_log = logging.getLogger(__name__)

Run = Callable[[list[Any]], list[Any]]


def capture(run: Run, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
    """The function that replays what `run` launches, and the tensors that it then fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL and data loaders have threads too.
        results = run(inputs)
    return graph.replay, results


def is_replayable(program: Program) -> bool:
    """Whether its ops are known to do nothing on the host: draw no seed, read no value and run no user's code."""
    return all(_only_launches(each.effect) for each in program.instructions)


def _only_launches(action: Action) -> bool:
    if not isinstance(action, Compute):
        return not isinstance(action, Sliced)
    bound, op = bind(action.call), action.call.op
    is_known = (op.namespace == "aten" or op is LOGITS_GRADIENT) and (
        bool(bound.rule.pattern) or not bound.inputs or not bound.outputs
    )
    return is_known and action.draw is None and "linalg" not in str(op).replace("linalg_vector_norm", "")


class Replay:
    """Stands in for `run`. The inputs at the `fixed` positions are read where they lie, and the others are copied.

    The first `handed` results are copies, as a script may keep those.
    """

    def __init__(self, run: Run, job: Job, device: torch.device, fixed: Collection[int], handed: int) -> None:
        self._run, self._job, self._device, self._fixed, self._handed = run, job, device, fixed, handed
        self._places: list[Any] | None = None
        """Of the inputs of the graph; until there is one, of the last run."""
        self._replay: Callable[[], None] | None = None
        self._has_failed = False
        self._copies: dict[int, Tensor] = {}
        self._results: list[Any] = []
        self._users: list[tuple[Tensor, int]] = []
        """Each result that lies in the graph's own memory, and how many use that when it is free."""

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._has_failed:
            return self._run(inputs)
        places = [(x.shape, x.stride(), at in self._fixed and x.data_ptr()) for at, x in enumerate(inputs)]
        is_free = all(memory_users(x) <= count for x, count in self._users)
        is_on_device = all(x.device == self._device for x in inputs)
        fits = self._on_all_ranks(places == self._places and is_free and is_on_device)
        if self._replay is None:
            self._places = places
        if not fits or not (self._replay or self._capture(inputs)):
            return self._run(inputs)
        assert self._replay is not None
        for at, copy in self._copies.items():
            copy.copy_(inputs[at])
        self._replay()
        return [
            (x.clone() if at < self._handed else x.detach()) if isinstance(x, Tensor) else x
            for at, x in enumerate(self._results)
        ]

    def _on_all_ranks(self, holds: bool) -> bool:
        """NCCL needs all ranks or none to capture a collective, and to replay it."""
        return all(each for (each,) in all_gather_ints(self._job, [holds], "the replay of a CUDA graph"))

    def _capture(self, inputs: Sequence[Tensor]) -> bool:
        copies = {at: x.clone() for at, x in enumerate(inputs) if at not in self._fixed}
        replay, results = None, list[Tensor]()
        try:
            replay, results = capture(self._run, [copies.get(at, x) for at, x in enumerate(inputs)])
        except ShardplanError:
            raise
        except RuntimeError as error:  # The loop has run it, so the cause is a wait for the GPU, or a lack of room.
            _log.info("a program can't be a CUDA graph: %s", error)
        self._has_failed = not self._on_all_ranks(replay is not None)
        if not self._has_failed:
            self._replay, self._copies, self._results = replay, copies, results
            given = {memory_number(inputs[at]) for at in self._fixed}
            own = [x for x in results if isinstance(x, Tensor) and memory_number(x) not in given]
            self._users = [(x, memory_users(x)) for x in own]
            _log.info("captured a CUDA graph")
        return not self._has_failed
