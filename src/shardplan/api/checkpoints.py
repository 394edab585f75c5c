"""Saving and loading."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from torch import nn

from shardplan.checkpoint import background, loading, saving, whole
from shardplan.comm.default_job import default_job
from shardplan.engine.model import current_plan
from shardplan.ir import files


def save(path: files.PathLike, /, **objects: Any) -> None:
    """Write a checkpoint into the folder `path`, as in `save(path, model=model, optimizer=optimizer, step=7)`.

    An object is a model, an optimizer, a generator, anything else with `state_dict` and `load_state_dict`, or a plain
    value. The random state and a model's plan are saved too. Every rank must call this, and see the same folder.

    Whenever the job dies or the disk fills up, `path` holds the old checkpoint or the new one, whole. While one job
    saves, another's save to the same path is refused. Other files in the folder are kept.
    """
    background.finish_earlier(job := default_job())
    saving.write(job, *saving.prepare(job, "save", path, objects, current_plan))


def save_async(path: files.PathLike, /, **objects: Any) -> Future[None]:
    """`save`, which returns once the state has been copied into the host's memory. A thread then writes it.

    The future is done when the checkpoint is whole and synced. If that fails, `result()` raises on every rank. If the
    script never asks, its next `save`, `save_async` or `load` raises, or else the process ends with status 1. Each of
    those waits for this save first.
    """
    background.finish_earlier(job := default_job())
    return background.start(job, *saving.prepare(job, "save_async", path, objects, current_plan))


def load(path: files.PathLike, /, **objects: Any) -> dict[str, Any]:
    """Fill `objects` in place from the checkpoint at `path`, set the random state, and return the plain values.

    Every rank must call this. The number of ranks, the mesh and the plan may differ from those of the `save`, and saved
    objects may be left out. A damaged checkpoint, or one of other objects, raises and changes nothing. Beside a
    save, this gives the old checkpoint or the new one.

    What differed between the ranks that saved it can't be loaded on another number: pass `name=None` to leave it out.
    """
    background.finish_earlier(job := default_job())
    return loading.load(job, path, objects)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of `model.state_dict()` in plain whole tensors on the CPU. Every rank must call this, and gets it."""
    return whole.full_state_dict(default_job(), model)
