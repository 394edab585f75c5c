"""Getting memory from the system, keeping it between steps, and giving it back. No setting of the allocator changes."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21
FRESH_FROM_THE_SYSTEM = 1 << 25
"""glibc maps a block of this size anew, unless its heap has room for it, and unmaps it when it is freed."""
RETURNED_EVERY = 1 << 20
"""Under a memory limit, a program gives back what it has freed whenever that comes to so many bytes."""
_MOST_ROOM = 4
"""Times what a loop needs. Its blocks would not spread over more."""


def new_buffer(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Memory that is about to be written whole. It gets huge pages: faulting in small ones outlasts a copy."""
    buffer = like.new_empty(shape, dtype=dtype)
    if (
        buffer.nbytes >= FRESH_FROM_THE_SYSTEM
        and buffer.is_cpu
        and type(buffer) is Tensor
        and hasattr(mmap, "MADV_HUGEPAGE")
    ):
        skipped = -buffer.data_ptr() % _HUGE_PAGE
        start, length = ctypes.c_void_p(buffer.data_ptr() + skipped), ctypes.c_size_t(buffer.nbytes - skipped)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)
    return buffer


class Spare:
    """A block that is needed now and then. In between, the system may take its pages; the rest are reused."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None

    def take(self, size: int) -> Tensor:
        """Bytes that are about to be written whole."""
        if self._block is None or len(self._block) < size:
            self._block = None
            self._block = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
            self._advise("MADV_HUGEPAGE")
        return torch.frombuffer(self._block, dtype=torch.uint8)[:size]

    def release(self) -> None:
        self._advise("MADV_FREE")

    def _advise(self, name: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Not every system knows each.
            self._block.madvise(getattr(mmap, name))  # type: ignore[union-attr]


class Workspace:
    """Room in the heap for a model's steps, so that each reuses the pages of the last. It goes when this object does.

    Faulting pages in afresh can take a third of a step. Most of torch's kernels allocate their own results, so the room
    can't be a buffer that is handed to them. It is a free stretch of the heap below a block that stays allocated: glibc
    serves blocks of any size from there, and shrinks a heap only from its top. Pages that no step touches cost nothing.
    """

    def __init__(self, size: int) -> None:
        if not _is_glibc():
            return
        libc, piece = _libc(), FRESH_FROM_THE_SYSTEM // 2
        libc.free(libc.malloc(piece))  # glibc takes a block from the heap once it has unmapped one as large.
        blocks = [0] * (size // piece + 2)
        for index in range(len(blocks)):
            blocks[index] = libc.malloc(piece - mmap.PAGESIZE) or 0
        blocks.sort()
        weakref.finalize(self, libc.free, blocks.pop())
        for block in blocks:
            libc.free(block)


def return_freed_memory() -> None:
    """Take what has been freed out of resident memory. Left alone, glibc keeps all that lies below a block in use."""
    if _is_glibc():
        _libc().malloc_trim(0)


class Ceiling(threading.local):
    """Inside `raised`, freed memory stays for reuse as long as the process holds no more than the ceiling."""

    _bytes: int | None = None
    _credit = 0
    """What can be allocated before it is worth looking again."""

    @contextlib.contextmanager
    def raised(self, needed: int, most: int) -> Iterator[None]:
        """To `most` bytes, but at least by what is `needed`. Inside another such block, that one's ceiling stays."""
        if self._bytes is not None:
            yield
            return
        return_freed_memory()
        held = resident_bytes()
        room = min(max(needed, most - held), _MOST_ROOM * needed + FRESH_FROM_THE_SYSTEM)
        self._bytes, self._credit, workspace = held + room, room, Workspace(2 * room)
        try:
            yield
        finally:
            self._bytes = None
            del workspace
            return_freed_memory()

    def note_allocation(self, size: int) -> None:
        self._credit -= size

    def is_passed(self) -> bool:
        if self._bytes is not None and self._credit <= 0:
            self._credit = self._bytes - resident_bytes()
        return self._bytes is None or self._credit <= 0


ceiling = Ceiling()


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


_process = cache(psutil.Process)


def return_library_pages(name: str) -> None:
    """Take a library's unchanged pages out of resident memory. Any that it needs again are read back from its file."""
    if not psutil.LINUX:
        return
    for each in psutil.Process().memory_maps(grouped=False):
        if name in os.path.basename(each.path).lower() and "w" not in each.perms and not (each.anonymous or each.swap):
            start, end = (int(address, 16) for address in each.addr.split("-"))
            _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    return libc
