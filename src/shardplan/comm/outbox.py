"""Memory that two ranks of a machine share, where one leaves messages for the other.

Each message lies behind a flag, which the sender sets and the reader clears when it is done. The lowest gap is taken,
so that few pages are ever touched, and those stay in the cache.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from weakref import WeakSet

import torch
from torch import Tensor

from shardplan.host import residence

_LINE = 64
_TIGHT_BYTES = 1 << 20
_sending: WeakSet[Outbox] = WeakSet()
"""Not those that this rank reads: only the sender knows which pages hold unread messages."""


class Outbox:
    def __init__(self, memory: mmap.mmap, start: int, size: int, is_sender: bool) -> None:
        if is_sender:
            _sending.add(self)
        self._memory, self._start = memory, start
        self._flags, self.size = memoryview(memory)[start : start + size], size
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._flags)) + _LINE
        self._messages: list[tuple[int, int]] = []
        """For the sender, where those that may be unread start and end."""

    def at(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(self._flags, dtype=dtype, count=count, offset=offset + _LINE)

    def gap(self, nbytes: int) -> int | None:
        self._messages = [each for each in self._messages if self._flags[each[0]]]
        offset, end = 0, _TIGHT_BYTES if residence.is_tight else self.size
        for start, stop in [*self._messages, (self.size, self.size)]:
            if offset + _LINE + nbytes <= min(start, end):
                return offset
            offset = stop
        return None

    def put(self, tensor: Tensor) -> int | None:
        """The offset, or None if there is no room. A tensor that lies in a gap already is left there."""
        offset = tensor.data_ptr() - self._address
        if not 0 <= offset < self.size:
            if (found := self.gap(tensor.nbytes)) is None:
                return None
            ctypes.memmove(self._address + (offset := found), tensor.data_ptr(), tensor.nbytes)
        self._flags[offset] = 1
        self._messages = sorted([*self._messages, (offset, offset + _LINE + tensor.nbytes + -tensor.nbytes % _LINE)])
        return offset

    def clear(self, offset: int) -> None:
        self._flags[offset] = 0

    def return_pages(self) -> None:
        """For the sender. Those above its unread messages leave both ranks' resident memory."""
        used = max((stop for start, stop in self._messages if self._flags[start]), default=0)
        if (used := used + -used % mmap.PAGESIZE) < self.size:
            with contextlib.suppress(OSError):  # Some sandboxes lack it.
                self._memory.madvise(mmap.MADV_REMOVE, self._start + used, self.size - used)


def return_outbox_pages() -> None:
    for outbox in _sending:
        outbox.return_pages()


class Loan:
    """A message, where it lies. The sender may write over it as soon as this object is gone."""

    def __init__(self, outbox: Outbox, offset: int, like: Tensor) -> None:
        self._outbox, self._offset = outbox, offset
        self.entries = outbox.at(offset, like.numel(), like.dtype)

    def __del__(self) -> None:
        self._outbox.clear(self._offset)
