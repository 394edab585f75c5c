"""Saying what takes long, on rank 0, if its standard error is a terminal."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from shardplan.comm.job import Job

_TICK_SECONDS = 0.5


@contextlib.contextmanager
def showing(job: Job, work: str, stages: int | None = None) -> Iterator[Any]:
    """A line that names the work and counts its seconds, and is gone after it. With `stages`, it has a bar."""
    layout = "shardplan: {desc} " + ("|{bar:20}| {n_fmt}/{total_fmt} " if stages else "") + "[{elapsed}]"
    done = threading.Event()
    with tqdm(desc=work, total=stages, bar_format=layout, leave=False, disable=bool(job.rank) or None) as line:

        def tick() -> None:
            while not done.wait(_TICK_SECONDS):
                line.refresh()

        if not line.disable:
            threading.Thread(target=tick, name="shardplan progress", daemon=True).start()
        try:
            yield line
        finally:
            done.set()
