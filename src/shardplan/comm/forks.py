"""Keeping a rank's connections out of the processes that it forks.

A peer learns that a rank has died when its sockets close. A loader's worker or a process pool would hold them open.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from functools import cache

_private: dict[int, int] = {}
"""The inode of each descriptor, by which to tell that its number has not been used again."""


@contextlib.contextmanager
def private_sockets() -> Iterator[None]:
    """No child process inherits the sockets that the block opens. gloo does not tell which are its own."""
    before = _sockets()
    yield
    for descriptor, inode in _sockets().items() - before.items():
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, False)
            _private[descriptor] = inode
            _register()


def _sockets() -> dict[int, int]:
    try:
        descriptors = map(int, os.listdir("/dev/fd"))
    except OSError:
        return {}
    return {each: inode for each in descriptors if (inode := _inode(each))}


def _inode(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
            return status.st_ino
    return None


@cache
def _register() -> None:
    os.register_at_fork(after_in_child=_let_go)


def _let_go() -> None:
    """The numbers stay taken, as the child's copies of their owners may still close them."""
    with open(os.devnull, "rb") as nothing:
        for descriptor, inode in _private.items():
            if _inode(descriptor) == inode:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _private.clear()
