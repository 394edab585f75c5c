"""Writing a checkpoint. Its data goes into a new folder, and one rename then makes it the checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardplan.checkpoint import tensor_file, tree
from shardplan.checkpoint.manifest import folder_at, manifest_text
from shardplan.checkpoint.objects import GENERATORS, described_parameters, kind_of, own_state_keys, state_of, unwrapped
from shardplan.comm.agreement import all_gather_object, broadcast_object, failing_together, require_same
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.ir import files
from shardplan.ir.plan import PlanSpec
from shardplan.ir.plan_file import plan_to_json
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import B, Layout, P, layout_text, replicated

SAME_CALL = "Every rank must make this call, with the same path and the same objects."
_DATA = re.compile(r"data-[0-9a-f]{16}")
_MOST_HELD_OPEN = 64


def save(job: Job, path: files.PathLike, objects: Mapping[str, Any], plan_of: Callable[[Any], PlanSpec | None]) -> None:
    """`plan_of` gives the plan of an object that has one."""
    with failing_together(job, "save"):
        folder = folder_at(path)
        objects = {**{name: unwrapped(item) for name, item in objects.items()}, **GENERATORS}
        contents = _Contents(job, objects, {name: plan for name, item in objects.items() if (plan := plan_of(item))})
    facts = {
        "the call": "save",
        "the path": os.fspath(path),
        **{f"the object {k}": kind_of(v) for k, v in objects.items()},
    }
    require_same(job, facts | contents.global_facts(), SAME_CALL)
    fields, own = contents.share_out()

    # Without an old checkpoint the whole folder is a draft, so that `path` exists only once it can be loaded.
    home, data = broadcast_object(
        job, (folder if folder.exists() else folder.with_name(f".{folder.name}.draft"), secrets.token_hex(8))
    )
    file = Path(f"data-{data}", f"rank-{job.rank}.safetensors")
    with contextlib.ExitStack() as undo:
        with failing_together(job, f"Saving to {folder}", alone=True):
            if job.rank == 0:
                _prepare(home)
                undo.callback(shutil.rmtree, home / file.parent if home == folder else home, ignore_errors=True)
                (home / file.parent).mkdir()
        with failing_together(job, f"Saving to {folder}, which every rank must see, and which is left as it was,"):
            specs = {name: TensorSpec(tuple(x.shape), x.dtype) for name, x in own.items()}
            checksum = tensor_file.write(home / file, specs, own.__getitem__)
            written = {"path": file.as_posix(), "size": (home / file).stat().st_size, "xxh3": checksum}
        listed = all_gather_object(job, written)
        with failing_together(job, f"Saving to {folder}", alone=True):
            if job.rank == 0:
                draft = _finish(home, file.parent, {"files": listed, **fields})
                undo.pop_all()
                _commit(draft, home, folder)


def _prepare(home: Path) -> None:
    """Make the folder, and delete what killed saves have left in it."""
    home.mkdir(parents=True, exist_ok=True)
    if not (home / files.MANIFEST).exists():
        _delete_data(home, but=())
    elif '"shardplan checkpoint"' not in (text := (home / files.MANIFEST).read_text(errors="replace")):
        if not any(_DATA.fullmatch(each.name) for each in home.iterdir()):
            raise ShardplanError(f"{home} has a {files.MANIFEST} that is not a checkpoint's. Choose another folder.")
    elif current := _DATA.findall(text):
        _delete_data(home, but=current)


def _delete_data(folder: Path, but: Collection[str]) -> None:
    """Freeing a file's blocks takes a third as long as writing them. Held open, it is freed after its name is gone."""
    with contextlib.ExitStack() as held:
        for each in folder.iterdir():
            if _DATA.fullmatch(each.name) and each.name not in but:
                for file in itertools.islice(each.glob("*.safetensors"), _MOST_HELD_OPEN * (os.name == "posix")):
                    with contextlib.suppress(OSError):
                        held.enter_context(open(file, "rb"))
                shutil.rmtree(each, ignore_errors=True)
        threading.Thread(target=held.pop_all().close).start()


def _finish(home: Path, data: Path, fields: Mapping[str, Any]) -> Path:
    """Write the manifest beside the data, where it does not count yet."""
    for each in fields["files"]:
        if not (home / each["path"]).is_file():
            raise ShardplanError(f"Rank 0 can't see {home / each['path']}. Save to a file system that all ranks share.")
    if len(text := manifest_text(fields)) > files.MOST_BYTES:
        raise ShardplanError(
            f"The plain values take over {files.MOST_BYTES >> 20} MiB as JSON. Pass large ones as tensors."
        )
    with open(draft := home / data / files.MANIFEST, "x", encoding="ascii") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    tensor_file.sync_folder(home / data)
    tensor_file.sync_folder(home)
    return draft


def _commit(draft: Path, home: Path, folder: Path) -> None:
    draft.replace(home / files.MANIFEST)
    tensor_file.sync_folder(home)
    if home != folder:
        home.rename(folder)
        tensor_file.sync_folder(folder.parent)
    _delete_data(folder, but=[draft.parent.name])


class _Contents:
    """The objects' states as JSON, and the tensors in them by name."""

    def __init__(self, job: Job, objects: Mapping[str, Any], plans: Mapping[str, PlanSpec]) -> None:
        self._job, self._plans = job, plans
        self._objects, self._states = objects, {name: state_of(item) for name, item in objects.items()}
        self._averaged = {
            id(x)
            for name, item in objects.items()
            for state in (self._states[name]["state"].values() if kind_of(item) == "optimizer" else ())
            for key, x in state.items()
            if key in own_state_keys(item)
        }
        self._encode(private=())
        plain = {name: x for name, x in self._tensors.items() if not isinstance(x, GlobalTensor)}
        self._plain = {
            name: (
                (tuple(x.shape), x.dtype),
                self._job.size > 1 and tensor_file.checksum(tensor_file.chunks_of(x.detach())),
            )
            for name, x in plain.items()
        }

    def _encode(self, private: Collection[str]) -> None:
        """Tensors with a `private` name have no like on some rank, and get their rank's number."""
        self._tensors: dict[str, Tensor] = {}
        self._owners: dict[str, str] = {}
        seen: dict[object, str] = {}

        def store(path: str, x: Tensor) -> str:
            _check_storable(path, x)
            local = x._local if isinstance(x, GlobalTensor) else x
            memory = (
                local.untyped_storage() if x.numel() else id(x),
                x.storage_offset(),
                x.shape,
                x.stride(),
                x.dtype,
                x.is_conj(),
            )
            if memory not in seen:  # Tied weights are stored once.
                name = f"{path} of rank {self._job.rank}" if path in private else path
                while name in self._tensors:
                    name += "'"
                seen[memory], self._tensors[name], self._owners[name] = name, x, owner
            return seen[memory]

        self._trees = {}
        for owner, state in self._states.items():
            self._trees[owner] = tree.encode(state, owner, store)

    def global_facts(self) -> dict[str, object]:
        tensors = self._tensors.items()
        return {name: (tuple(x.shape), x.dtype, x.mesh, x.sbp) for name, x in tensors if isinstance(x, GlobalTensor)}

    def share_out(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The manifest but for its files, and the shards that this rank writes. Replicas take turns."""
        everyones = all_gather_object(self._job, self._plain)
        forms = Counter((name, form) for each in everyones for name, (form, _) in each.items())
        if private := {name for (name, _), count in forms.items() if count < self._job.size}:
            self._encode(private)
        all_ranks, load, entries, own = Mesh(self._job.size), [0] * self._job.size, {}, {}
        differing = set()
        for name, x in self._tensors.items():
            local, mesh, layout, terms = x.detach(), all_ranks, replicated(1), "own"
            if isinstance(x, GlobalTensor):
                local, mesh, layout, terms = x._local, x.mesh, x.sbp, "sum"
            elif name in self._plain and len({each[name] for each in everyones}) > 1:
                layout, terms = (P,), "mean" if id(x) in self._averaged else "own"
                differing.add(self._owners[name])
            shared = isinstance(x, GlobalTensor) or name in self._plain
            writers = _writers(layout, mesh, load, x.nbytes) if shared else [self._job.rank]
            place = {"mesh": mesh.shape, "layout": layout_text(layout), "terms": terms, "writers": writers}
            entries[name] = {"dtype": tree.dtype_name(x.dtype), "shape": tuple(x.shape), **place}
            if self._job.rank in writers:
                own[name] = local
        if private:
            for each in all_gather_object(self._job, {k: v for k, v in entries.items() if " of rank " in k}):
                entries.update(each)
        return {"tensors": entries, "objects": {name: self._described(name, differing) for name in self._objects}}, own

    def _described(self, name: str, differing: Collection[str]) -> dict[str, Any]:
        item, state = self._objects[name], self._trees[name]
        alike = len(set(all_gather_object(self._job, tensor_file.checksum([repr(state).encode()])))) == 1
        fields = {"kind": kind_of(item), "class": type(item).__name__, "differs": name in differing or not alike}
        fields["states"] = [state] if alike else all_gather_object(self._job, state)
        if fields["kind"] == "optimizer":
            fields["parameters"] = described_parameters(item, self._objects.values())
        if name in self._plans:
            fields["plan"] = plan_to_json(self._plans[name])
        return fields


def _check_storable(path: str, x: Tensor) -> None:
    ordinary = isinstance(x, GlobalTensor) or type(x.data) is Tensor
    if (
        not ordinary
        or x.layout != torch.strided
        or x.is_meta
        or (x.dtype not in tensor_file.CODES and x.dtype != torch.complex128)
    ):
        raise ShardplanError(
            f"{path} is a {type(x).__name__} of {x.dtype} and {x.layout} on {x.device}, which can't be stored. "
            "Convert it to a dense plain or global tensor with data."
        )


def _writers(layout: Layout, mesh: Mesh, load: list[int], size: int) -> list[int]:
    """One rank for each distinct shard: of its replicas, the one that has been given the fewest bytes."""
    replicas: dict[tuple[int, ...], list[int]] = {}
    for rank in range(mesh.size):
        place = tuple(index for sbp, index in zip(layout, mesh.coordinate(rank), strict=True) if sbp is not B)
        replicas.setdefault(place, []).append(rank)
    writers = [min(each, key=load.__getitem__) for each in replicas.values()]
    for rank in writers:
        load[rank] += size // len(writers)
    return writers
