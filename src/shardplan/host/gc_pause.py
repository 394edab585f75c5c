"""Keeping Python's cycle collector out of work that makes millions of objects and few cycles."""

import contextlib
import gc
from collections.abc import Iterator

_MANY = 15_000


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Each full collection walks everything that torch has imported, and finds next to nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if gc.get_count()[0] > _MANY:
                gc.collect(1)  # Left alone, it would walk the new objects twice: once for each young generation.
            gc.enable()
