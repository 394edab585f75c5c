"""Writing a checkpoint: each rank writes a file, and rank 0 then commits them all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from shardplan.checkpoint import file_system, schema, tensor_file
from shardplan.checkpoint.contents import Contents
from shardplan.checkpoint.manifest import folder_at
from shardplan.checkpoint.transaction import Transaction
from shardplan.comm.agreement import all_gather_object, broadcast_object, failing_together, require_same
from shardplan.comm.job import Job
from shardplan.errors import RankLost, ShardplanError
from shardplan.ir import files
from shardplan.ir.plan import PlanSpec
from shardplan.layout.rule import TensorSpec

SAME_CALL = "Every rank must make this call, with the same path and the same objects."
_SHARED = "Save to a file system that all ranks share."


def call_facts(call: str, path: files.PathLike) -> dict[str, object]:
    return {"the call": call, "the path": os.fspath(path) if isinstance(path, str | os.PathLike) else type(path)}


def prepare(
    job: Job, call: str, path: files.PathLike, objects: Mapping[str, Any], plan_of: Callable[[Any], PlanSpec | None]
) -> tuple[Path, dict[str, Any], dict[str, Tensor]]:
    """The arguments of `write`. `plan_of` gives the plan of an object that has one."""
    require_same(job, call_facts(call, path), SAME_CALL)
    with failing_together(job, call):
        folder, contents = folder_at(path), Contents(job, objects, plan_of)
    require_same(job, contents.facts(), SAME_CALL)
    return folder, *contents.share_out()


def write(job: Job, folder: Path, fields: Mapping[str, Any], shards: Mapping[str, Tensor]) -> None:
    """This no longer looks at the objects, and sends only small messages."""
    what = f"Saving to {folder}"
    with contextlib.ExitStack() as exits:
        with failing_together(job, what, alone=True):
            transaction = exits.enter_context(Transaction(folder)) if job.rank == 0 else None
        data: Any = broadcast_object(job, transaction.data if transaction else None)
        try:
            with failing_together(job, f"{what}, which is left as it was,"):
                own = _write_shards(data, job.rank, shards)
        except RankLost:
            raise
        except ShardplanError:
            with failing_together(job, what, alone=True), exits:
                if transaction:
                    transaction.require_claim()
            raise
        listed = all_gather_object(job, own)
        with failing_together(job, what, alone=True), exits:  # No rank returns before the folder is free again.
            if transaction:
                _require_seen(transaction, listed)
                transaction.commit(schema.manifest_bytes({"files": listed, **fields}))


def _write_shards(data: Path, rank: int, shards: Mapping[str, Tensor]) -> schema.File:
    if not file_system.appears(data, expected=rank != 0):
        raise ShardplanError(f"{data}, which rank 0 has made, does not exist here. {_SHARED}")
    file = data / schema.file_name(rank)
    specs = {name: TensorSpec(tuple(x.shape), x.dtype) for name, x in shards.items()}
    checksum = tensor_file.write(file, specs, shards.__getitem__)
    return {"path": f"{data.name}/{file.name}", "size": file.stat().st_size, "xxh3": checksum}


def _require_seen(transaction: Transaction, listed: Sequence[schema.File]) -> None:
    for each in listed:
        if not os.path.exists(file := transaction.data.parent / each["path"]):
            transaction.require_claim()
            if not file_system.appears(file, expected=True):
                raise ShardplanError(f"Rank 0 can't see {file}. {_SHARED}")
