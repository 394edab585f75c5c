"""Outputs that a sliced forward leaves out. They are computed when the script first reads them, if it ever does.

Logits are made from copies of the head's input and weights, so they can be read at any time. An output that needs the
whole forward again can't have copies of all weights, and is refused once they have changed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import modes
from shardplan.comm.agreement import require_same
from shardplan.comm.job import Job
from shardplan.eager.aliasing import watch
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.units import size_text

Compute = Callable[[dict[Any, Any]], Mapping[int, Tensor]]


@dataclass
class Habits:
    """What a script has been seen to do that takes memory. Under a limit, later steps are fitted to it."""

    accumulates: bool = False
    reads_outputs: bool = False


class Unread:
    """Some outputs of one forward, which one program computes."""

    def __init__(
        self,
        job: Job,
        compute: Compute,
        held: dict[Any, Any],
        watched: Sequence[GlobalTensor],
        excess: float,
        before: Callable[[], None],
    ) -> None:
        """`held` are its inputs, of which the `watched` are no copies. The results pass the limit by `excess` bytes.

        `before` is called when they are about to be computed.
        """
        self._before = before
        self._job, self._compute, self._held, self._excess = job, compute, held, excess
        self._watched = list(map(watch, watched))
        self._shards: dict[int, Tensor] | None = None
        self._is_inference = torch.is_inference_mode_enabled()

    def shard(self, position: int) -> Tensor:
        if self._shards is None:
            self._check()
            self._before()
            with modes.unwatched(), torch.inference_mode(self._is_inference), torch.no_grad():
                self._shards = dict(self._compute(self._held))
            self._held, self._watched, self._before = {}, [], lambda: None
        return self._shards.pop(position)

    def _check(self) -> None:
        if self._excess > 0:
            raise ShardplanError(
                f"This output of the model was left out to keep memory_limit, and would pass it by "
                f"{size_text(self._excess)}. Use only the loss, make a call with fewer rows, or raise the limit."
            )
        is_stale = any(has_changed() for has_changed in self._watched)
        facts = {"the call": "reading an output that the forward left out", "whether weights have changed": is_stale}
        require_same(self._job, facts, "All ranks compute it when it is first read, so every rank must read it.")
        if is_stale:
            raise ShardplanError(
                "This output of the model was left out to save memory, and the weights or arguments that it follows "
                "from have changed since. Read it before the optimizer's step, or pass microbatches=1."
            )
