"""Loading a checkpoint. All ranks open one save, and check all of it, before any tensor is overwritten."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from shardplan.checkpoint import rank_states, schema
from shardplan.checkpoint.filling import Filler
from shardplan.checkpoint.manifest import MOST_ATTEMPTS, Checkpoint, Unreadable
from shardplan.checkpoint.objects import kind_of, unwrapped
from shardplan.checkpoint.saving import SAME_CALL, call_facts
from shardplan.comm.agreement import all_gather_ints, broadcast_object, failing_together, require_same
from shardplan.comm.job import Job
from shardplan.errors import RankLost, ShardplanError
from shardplan.ir import files


def load(job: Job, path: files.PathLike, objects: Mapping[str, Any]) -> dict[str, Any]:
    require_same(job, {**call_facts("load", path), "the objects": sorted(objects)}, SAME_CALL)
    loader = _Loader(job, path, objects)
    try:
        with torch.inference_mode(False), torch.no_grad():
            return loader.load_latest()
    except ShardplanError as error:
        if not loader.has_overwritten or isinstance(error, RankLost):
            raise
        raise ShardplanError(f"{error} The objects are partly filled: don't use them until a load succeeds.") from error


class _Loader:
    def __init__(self, job: Job, path: files.PathLike, objects: Mapping[str, Any]) -> None:
        self._job, self._path, self._objects = job, path, objects
        self.has_overwritten = False

    def load_latest(self) -> dict[str, Any]:
        """Without locks, a save may delete the files before a rank has opened them, or on NFS, even after."""
        job, attempts = self._job, 0
        while True:
            attempts += 1
            with contextlib.ExitStack() as exits:
                with failing_together(job, "load", alone=True):
                    first = exits.enter_context(contextlib.closing(Checkpoint(self._path))) if job.rank == 0 else None
                manifest = broadcast_object(job, first.manifest if first else None)
                try:
                    with failing_together(job, "load"):
                        checkpoint = first or exits.enter_context(contextlib.closing(Checkpoint(self._path, manifest)))
                    return self._load(checkpoint)
                except Unreadable:
                    if attempts == MOST_ATTEMPTS or not broadcast_object(
                        job, first is not None and first.is_replaced()
                    ):
                        raise

    def _load(self, checkpoint: Checkpoint) -> dict[str, Any]:
        job = self._job
        copies = all_gather_ints(job, [checkpoint.copy_id], "load")
        readers = [rank for rank, copy in enumerate(copies) if copy == copies[job.rank]]
        with failing_together(job, "load"):
            for name, saved in checkpoint.objects.items():
                if name in self._objects and saved["kind"] in ("optimizer", "state"):
                    schema.check_object(name, saved, checkpoint.tensors)
            left_out = rank_states.left_out(checkpoint, self._objects, job.size)
            objects = {name: unwrapped(item) for name, item in self._objects.items() if name not in left_out}
            filler = Filler(job, checkpoint, objects)
            changes = {name: filler.change(name) for name in objects}
            random_state = filler.random_state()
            checkpoint.verify(readers.index(job.rank), len(readers))
        # Undoing an optimizer's trial gives it new groups, so that comes last.
        trials = [changes[name] for name in sorted(objects, key=lambda x: kind_of(objects[x]) == "optimizer")]
        with contextlib.ExitStack() as undo:
            with failing_together(job, "load"):
                plain = [name for name, saved in checkpoint.objects.items() if saved["kind"] == "value"]
                values = {name: filler.value(name) for name in plain if name not in left_out}
                for change in (*random_state, *trials):
                    change.trial(undo)
            undo.pop_all()
        self.has_overwritten = True
        with failing_together(job, "load"):
            for change in (*changes.values(), *random_state):
                change.fill()
        return values
