"""How much memory this process may use, and with whom it shares that."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> dict[int, int]:
    """Bytes, by a number that is the same for the processes of a machine that share them. 0 is the machine's memory.

    Every cgroup above this process's counts: Slurm limits a job, and puts each task some levels below.
    """
    limits = {0: psutil.virtual_memory().total}
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # No limit is written "max", or as a huge number.
            size = int(path.read_text())
            limits[os.stat(path.parent).st_ino] = size
    return limits


def _limit_files() -> Iterator[Path]:
    lines = ["0::/"]
    with contextlib.suppress(OSError):
        lines += _MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, file = (_GROUPS / controllers, "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        parts = PurePosixPath(name).parts[1:]
        # A container may see only its own part of the tree, while the name still starts from the machine's root.
        hidden = next(
            count for count in range(len(parts) + 1) if not parts[count:] or top.joinpath(*parts[count:]).exists()
        )
        for depth in range(hidden, len(parts) + 1):
            yield top.joinpath(*parts[hidden:depth], file)
