"""Locks and look-ups that also work on the file systems of clusters.

The locks are `flock`'s, which end with their process. Where a file system has none, the caller goes on without: the
`filelock` package would fall back to a file that a kill leaves locked, and has no shared `flock` for readers.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from weakref import WeakSet

_REMEMBERED_SECONDS = 70
"""NFS remembers for up to a minute that a name was absent."""
_LAG_SECONDS = 5
"""How long another machine's new file may take to be listed."""
_locked: WeakSet[FileIO] = WeakSet()


class Locked(Exception):
    """Another holds the lock."""


def _close_locked() -> None:
    for file in _locked:
        file.close()


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_close_locked)  # Or a loader's worker would hold the lock of a killed rank.


def _lock(file: FileIO, shared: bool = False) -> None:
    """Until the file is closed."""
    if sys.platform != "win32":
        _locked.add(file)
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise Locked from None


@contextlib.contextmanager
def writer_lock(path: Path) -> Iterator[None]:
    """Lock an empty file that exists only for the block, or raise `Locked`."""
    for attempts_left in reversed(range(3)):
        with FileIO(path, "a") as file:
            _lock(file)
            if attempts_left and not _is_at(file, path):  # Its last holder has just deleted it.
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if not os.fstat(file.fileno()).st_size:
                        path.unlink()
            return


def _is_at(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


@contextlib.contextmanager
def reader_lock(path: Path) -> Iterator[None]:
    """Share a lock on a file, if that can be done."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, Locked):
            if stat.S_ISREG(path.stat().st_mode):
                _lock(stack.enter_context(FileIO(path, "r")), shared=True)
        yield


@contextlib.contextmanager
def without_readers(path: Path) -> Iterator[None]:
    """Raise `Locked` if the file has a `reader_lock`, and let none begin during the block."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            _lock(stack.enter_context(FileIO(path, "r+")))  # NFS locks for writing only what is open for it.
        yield


def refresh(folder: Path) -> list[str]:
    """The names in a folder, if any. Listing it makes an NFS client drop what it remembers of them."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def appears(path: Path, expected: bool = False) -> bool:
    """Whether `path` exists, whatever this machine remembers. It is `expected` if another rank has seen it."""
    start = time.monotonic()
    while not os.path.exists(path):
        is_stale = _is_listed_but_absent(path)
        if os.path.exists(path):
            break
        if time.monotonic() - start >= (_REMEMBERED_SECONDS if is_stale else _LAG_SECONDS if expected else 0):
            return False
        time.sleep(0.1)
    return True


def _is_listed_but_absent(path: Path) -> bool:
    """Of the first folder or file on the way to `path` that stays absent after a `refresh`."""
    for each in (*reversed(path.parents), path):
        if _is_absent(each):
            if each.name not in refresh(each.parent):
                return False
            if _is_absent(each):
                return True
    return False


def _is_absent(path: Path) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESTALE)
    return False
