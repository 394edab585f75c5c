"""The transport between CPU ranks.

gloo's all-gather and reduce-scatter take two to three times as long as sending the same bytes point to point, and its
all-gather refuses uneven parts. So everything but a large all-reduce is an `exchange`.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.backend import BackendGroup
from shardplan.comm.group import Wait
from shardplan.comm.watchdog import Watchdog

_Way = Callable[[Tensor, int, int], Wait]
_FEW_MEMBERS, _SHORT_BYTES = 8, 1 << 10
"""More members than that pass on what they have of such short rows, in place of each writing to each."""


class GlooGroup(BackendGroup):
    """A message's tag is made from what it is for. Ranks that have gone different ways never take each other's data."""

    def __init__(self, ranks: Sequence[int], rank: int, handle: Any, watchdog: Watchdog) -> None:
        super().__init__(ranks, rank, handle, watchdog)
        self._under_way: dict[int, list[tuple[int, Wait]]] = {}
        """gloo loses the thread of a connection if a message is dropped half way, as an error would do."""

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        return self._post(self._of_peers(outgoing), self._of_peers(incoming), what)

    def _of_peers(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        peers = ((self.index + step) % self.size for step in range(1, self.size))
        return {each: tensors[each] for each in peers}

    def all_gather(self, whole: Tensor, part: Tensor, what: str) -> Wait:
        """Bruck's algorithm: in each of log n rounds, a member doubles the rows that it has, counted from its own."""
        if self.size <= _FEW_MEMBERS or part.nbytes > _SHORT_BYTES:
            return super().all_gather(whole, part, what)
        rows = torch.empty_like(whole)
        rows[0] = part
        for held in (1 << power for power in range((self.size - 1).bit_length())):
            new = rows[held : 2 * held]
            before, after = (self.index - held) % self.size, (self.index + held) % self.size
            self._post({before: rows[: len(new)]}, {after: new}, what)()
        return lambda: whole.copy_(rows.roll(self.index, 0))

    def one_way(self, data: Tensor, sends: bool, what: str) -> Wait:
        """A stage waits for its messages late, and in any order, which only gloo's own allow."""
        message = {1 - self.index: data}
        ways = partial(GlooGroup.send, self), partial(GlooGroup.receive, self)
        return self._post(message if sends else {}, {} if sends else message, what, *ways)

    def _post(
        self,
        outgoing: Mapping[int, Tensor],
        incoming: Mapping[int, Tensor],
        what: str,
        send: _Way | None = None,
        receive: _Way | None = None,
    ) -> Wait:
        """Both are by member."""
        self._begin()
        number, under_way = self.started, self._under_way
        tag = zlib.crc32(what.encode(), number) >> 1
        awaited: list[int] = []  # The watchdog reads this when a message fails or is late.

        waits: list[tuple[int, Wait]] = []

        def post() -> None:
            under_way[number] = waits
            for start, tensors in ((receive or self.receive, incoming), (send or self.send, outgoing)):
                for member, tensor in tensors.items():
                    if tensor.nbytes:
                        awaited[:] = [self.ranks[member]]
                        waits.append((self.ranks[member], start(tensor, member, tag)))

        def finish() -> None:
            for rank, wait in waits:
                awaited[:] = [rank]
                wait()
            under_way.pop(number, None)

        if self.size > 1:
            self.watchdog.during(what, awaited, post, (self, number))
        return lambda: self.watchdog.during(what, awaited, finish, (self, number))

    def send(self, tensor: Tensor, member: int, tag: int) -> Wait:
        return partial(self.handle.send([tensor], member, tag).wait, self.watchdog.limit)

    def receive(self, tensor: Tensor, member: int, tag: int) -> Wait:
        return partial(self.handle.recv([tensor], member, tag).wait, self.watchdog.limit)

    def cut(self) -> None:
        """When a wait times out, gloo closes all of the group's connections on the interface that its tag selects."""
        self.is_cut, handle = True, self.handle
        for tag in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
            for member in range(self.size):
                if member != self.index and handle is not None:
                    with contextlib.suppress(RuntimeError):
                        handle.recv([torch.empty(1, device="cpu")], member, tag).wait(timedelta(milliseconds=1))

    def drain(self) -> None:
        for waits in self._under_way.values():
            for rank, wait in waits:
                self.watchdog.during("a collective from before an error", [rank], wait, None)
            waits.clear()
        self._under_way.clear()

    def detach(self) -> None:
        if self._under_way:
            self.cut()
        self._under_way = {}
        super().detach()

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        self.stack(torch.zeros(1), what)  # gloo's own collectives have no tags, and sum whatever they are given.
        return super().all_reduce(tensor, what)
