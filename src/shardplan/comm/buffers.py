"""Telling the system how memory will be used."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21
FRESH_FROM_THE_SYSTEM = 1 << 25
"""glibc maps every block of this size anew, and unmaps it when it is freed."""
FRESH_UNDER_A_LIMIT = 1 << 18
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_limited = False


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


def return_freed_memory() -> None:
    """From now on, let resident memory follow the tensors that are alive. Left alone, glibc keeps many freed blocks."""
    global _limited
    _limited = True
    if platform.libc_ver()[0] == "glibc":
        _libc().mallopt(_M_MMAP_MAX, 1 << 16)
        _libc().mallopt(_M_MMAP_THRESHOLD, FRESH_UNDER_A_LIMIT)
        _libc().mallopt(_M_TRIM_THRESHOLD, FRESH_UNDER_A_LIMIT // 2)
        _libc().malloc_trim(0)


def keep_freed_memory() -> None:
    """From now on, let each step reuse the memory of the last. Left alone, glibc has large blocks faulted in afresh."""
    chosen = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not _limited and not chosen:
        _libc().malloc_trim(0)
        _libc().mallopt(_M_MMAP_MAX, 0)
        _libc().mallopt(_M_TRIM_THRESHOLD, -1)


def return_library_pages(name: str) -> None:
    """Take a library's unchanged pages out of resident memory. Any that it needs again are read back from its file."""
    for each in psutil.Process().memory_maps(grouped=False) if psutil.LINUX else ():
        if name in os.path.basename(each.path).lower() and "w" not in each.perms and not (each.anonymous or each.swap):
            start, end = (int(address, 16) for address in each.addr.split("-"))
            _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
