"""The transport that leaves everything to the backend's own collectives, which is how NCCL is fastest."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.comm.backend import BackendGroup
from shardplan.comm.group import Wait, as_bytes

# torch 2.14 renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class NativeGroup(BackendGroup):
    has_fast_collectives = True

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        nothing = incoming[self.index].new_empty(0, dtype=torch.uint8)
        sent, received = (
            [nothing if member == self.index else as_bytes(x) for member, x in enumerate(tensors)]
            for tensors in (outgoing, incoming)
        )
        sizes = list(map(len, received))
        buffer = nothing.new_empty(sum(sizes))
        wait = self.all_to_all(buffer, torch.cat(sent), sizes, list(map(len, sent)), what)

        def finish() -> None:
            wait()
            for place, part in zip(received, buffer.split(sizes), strict=True):
                if len(part):
                    place.copy_(part)

        return finish

    def all_to_all(self, result: Tensor, rows: Tensor, received: Sequence[int], sent: Sequence[int], what: str) -> Wait:
        if self.size == 1:
            return lambda: result.copy_(rows)
        self._begin()
        row = rows.itemsize * rows.shape[1:].numel()
        incoming, outgoing = ([count * row for count in counts] for counts in (received, sent))
        work = dist.all_to_all_single(as_bytes(result), as_bytes(rows), incoming, outgoing, self.handle, async_op=True)
        return self._waiter(work, what)

    def all_gather(self, whole: Tensor, part: Tensor, what: str) -> Wait:
        self._begin()
        return self._waiter(_all_gather(as_bytes(whole), as_bytes(part), group=self.handle, async_op=True), what)

    def reduce_scatter(self, part: Tensor, whole: Tensor, what: str) -> Wait:
        self._begin()
        return self._waiter(_reduce_scatter(part.view(-1), whole.view(-1), group=self.handle, async_op=True), what)


class NcclGroup(NativeGroup):
    """Its collectives run on a stream of their own. Waiting makes the current stream wait for that, not the host."""

    device_type = "cuda"
    _timeout: float | None = None

    def _begin(self) -> None:
        super()._begin()
        if self.handle is not None and not self.is_adopted and self._timeout != self.watchdog.timeout:
            self._timeout = self.watchdog.timeout  # NCCL's own watchdog ends a lost wait, and keeps its own limit.
            self.handle.set_timeout(timedelta(seconds=self._timeout))

    def broadcast(self, tensor: Tensor, what: str) -> None:
        if self.size > 1 and tensor.numel():
            self._begin()
            self._waiter(dist.broadcast(as_bytes(tensor), self.ranks[0], self.handle, async_op=True), what)()

    def _waiter(self, work: Any, what: str) -> Wait:
        return lambda: self.watchdog.during(what, self.ranks, work.wait, None)
