"""Under a plan, a script that reads a compressed gradient sums it densely. That is counted, and must not replace it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from shardplan._torch.subclass import same_memory
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.layout.sbp import P


class DenseReads:
    def __init__(self, job: Job, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._read: set[int] = set()
        self._bytes = 0
        job.keepers.add(self)

    def _terms(self) -> Iterator[tuple[Tensor, Tensor]]:
        for group in self._optimizer.param_groups:
            for p in group["params"]:
                if isinstance(p.grad, GlobalTensor) and P in p.grad.sbp:
                    yield p, p.grad._local

    def terms(self) -> list[Tensor]:
        return [term for _, term in self._terms()]

    def notice_sending(self, shard: Tensor) -> None:
        for p, term in self._terms():
            if same_memory(term, shard):
                self._read.add(id(p))
                self._bytes += shard.nbytes

    def notice_overwriting(self, shard: Tensor) -> None:
        if any(id(p) in self._read and same_memory(term, shard) for p, term in self._terms()):
            raise ShardplanError(
                "This sums a compressed gradient densely and then overwrites it, as clip_grad_norm_ and "
                f"clip_grad_value_ do, which undoes the compression. To clip, pass {self._optimizer.__class__.__name__}"
                " clip_norm instead. To scale a gradient, multiply it by a Python number."
            )

    def take_bytes(self) -> int:
        """What has been sent since the last call."""
        sent, self._bytes = self._bytes, 0
        self._read.clear()
        return sent
