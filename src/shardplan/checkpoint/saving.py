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
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardplan.checkpoint import tensor_file, tree
from shardplan.checkpoint.manifest import folder_at, manifest_text
from shardplan.checkpoint.objects import GENERATORS, described_parameters, kind_of, state_of, unwrapped
from shardplan.comm import world
from shardplan.comm.agreement import failing_together, from_all, from_first, require_same
from shardplan.core import files
from shardplan.core.errors import ShardplanError
from shardplan.core.mesh import Mesh
from shardplan.core.plan import Plan
from shardplan.core.plan_file import plan_to_json
from shardplan.core.rule import TensorSpec
from shardplan.core.sbp import B, Layout, P, layout_text, replicated
from shardplan.tensor.current_plan import as_parameters_lie
from shardplan.tensor.global_tensor import GlobalTensor

SAME_CALL = "Every rank must make this call, with the same path and the same objects."
_DATA = re.compile(r"data-[0-9a-f]{16}")
_MOST_HELD_OPEN = 64


def save(path: files.PathLike, /, **objects: Any) -> None:
    """Write a checkpoint into the folder `path`, as in `save(path, model=model, optimizer=optimizer, step=7)`.

    An object is a model, an optimizer, a generator, anything else with `state_dict` and `load_state_dict`, or a plain
    value. The random state and a model's plan are saved too. Every rank must call this, and see the same folder.

    Whenever the job dies or the disk fills up, `path` holds the old checkpoint or the new one, whole.
    """
    with failing_together("save"):
        folder = folder_at(path)
        objects = {**{name: unwrapped(item) for name, item in objects.items()}, **GENERATORS}
        contents = _Contents(objects)
    facts = {
        "the call": "save",
        "the path": os.fspath(path),
        **{f"the object {k}": kind_of(v) for k, v in objects.items()},
    }
    require_same(facts | contents.global_facts(), SAME_CALL)
    fields, own = contents.share_out()

    # Without an old checkpoint the whole folder is a draft, so that `path` exists only once it can be loaded.
    home, data = from_first(
        (folder if folder.exists() else folder.with_name(f".{folder.name}.draft"), secrets.token_hex(8))
    )
    file = Path(f"data-{data}", f"rank-{world.rank()}.safetensors")
    with contextlib.ExitStack() as undo:
        with failing_together(f"Saving to {folder}", alone=True):
            if world.rank() == 0:
                _prepare(home)
                undo.callback(shutil.rmtree, home / file.parent if home == folder else home, ignore_errors=True)
                (home / file.parent).mkdir()
        with failing_together(f"Saving to {folder}, which every rank must see, and which is left as it was,"):
            specs = {name: TensorSpec(tuple(x.shape), x.dtype) for name, x in own.items()}
            checksum = tensor_file.write(home / file, specs, own.__getitem__)
            written = {"path": file.as_posix(), "size": (home / file).stat().st_size, "xxh3": checksum}
        listed = from_all(written)
        with failing_together(f"Saving to {folder}", alone=True):
            if world.rank() == 0:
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

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects, self._states = objects, {name: state_of(item) for name, item in objects.items()}
        self._averaged = {
            id(x)
            for name, item in objects.items()
            for state in (self._states[name]["state"].values() if kind_of(item) == "optimizer" else ())
            for key, x in state.items()
            if key in getattr(item, "own_state", ())
        }
        self._encode(private=())
        plain = {name: x for name, x in self._tensors.items() if not isinstance(x, GlobalTensor)}
        self._plain = {
            name: (
                (tuple(x.shape), x.dtype),
                world.size() > 1 and tensor_file.checksum(tensor_file.chunks_of(x.detach())),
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
                name = path + f" of rank {world.rank()}" * (path in private)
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
        everyones = from_all(self._plain)
        forms = Counter((name, form) for each in everyones for name, (form, _) in each.items())
        if private := {name for (name, _), count in forms.items() if count < world.size()}:
            self._encode(private)
        all_ranks, load, entries, own = Mesh(world.size()), [0] * world.size(), {}, {}
        differing = set()
        for name, x in self._tensors.items():
            local, mesh, layout, terms = x.detach(), all_ranks, replicated(1), "own"
            if isinstance(x, GlobalTensor):
                local, mesh, layout, terms = x._local, x.mesh, x.sbp, "sum"
            elif name in self._plain and len({each[name] for each in everyones}) > 1:
                layout, terms = (P,), "mean" if id(x) in self._averaged else "own"
                differing.add(self._owners[name])
            shared = isinstance(x, GlobalTensor) or name in self._plain
            writers = _writers(layout, mesh, load, x.nbytes) if shared else [world.rank()]
            place = {"mesh": mesh.shape, "layout": layout_text(layout), "terms": terms, "writers": writers}
            entries[name] = {"dtype": tree.dtype_name(x.dtype), "shape": tuple(x.shape), **place}
            own.update({name: local} if world.rank() in writers else {})
        for each in from_all({k: v for k, v in entries.items() if " of rank " in k}) if private else ():
            entries.update(each)
        return {"tensors": entries, "objects": {name: self._described(name, differing) for name in self._objects}}, own

    def _described(self, name: str, differing: Collection[str]) -> dict[str, Any]:
        item, state = self._objects[name], self._trees[name]
        alike = len(set(from_all(tensor_file.checksum([repr(state).encode()])))) == 1
        fields = {"kind": kind_of(item), "class": type(item).__name__, "differs": name in differing or not alike}
        fields["states"] = [state] if alike else from_all(state)
        if fields["kind"] == "optimizer":
            fields["parameters"] = described_parameters(item, self._objects.values())
        if fields["kind"] == "module" and isinstance(plan := getattr(vars(item).get("_parallel"), "plan", None), Plan):
            fields["plan"] = plan_to_json(as_parameters_lie(plan, item), compared=False)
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
