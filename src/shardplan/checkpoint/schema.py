"""The fields of a checkpoint's manifest, and the checks that they describe one whole save."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec

from shardplan.checkpoint import tensor_file, tree
from shardplan.checkpoint.objects import GENERATORS
from shardplan.checks import Count
from shardplan.errors import ShardplanError, printable
from shardplan.ir import files
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import B, Layout, P, S, parse_layout
from shardplan.layout.shards import check_layout

DAMAGED = "The checkpoint is damaged: copy it again, or load an earlier one."
_Filled = msgspec.Meta(min_length=1)


class File(TypedDict):
    path: str
    size: Count
    xxh3: str


class _Tensor(TypedDict):
    dtype: str
    shape: tuple[Count, ...]
    mesh: tuple[Count, ...]
    layout: str
    terms: Literal["sum", "own", "mean"]
    writers: tuple[Count, ...]


_Required = TypedDict(
    "_Required",
    {
        "kind": Literal["module", "optimizer", "generator", "state", "value"],
        "class": str,
        "differs": bool,
        "states": Annotated[list[Any], _Filled],
    },
)


class SavedObject(_Required, total=False):
    parameters: list[list[tuple[list[Count], str | None]]]
    plan: dict[str, Any]


class Manifest(TypedDict):
    files: Annotated[list[File], _Filled]
    tensors: dict[str, _Tensor]
    objects: dict[str, SavedObject]
    xxh3: str


class _Group(TypedDict):
    params: list[Any]


class _OptimizerState(TypedDict):
    state: dict[Any, dict[Any, Any]]
    param_groups: Annotated[list[_Group], _Filled]


class StoredTensor(NamedTuple):
    spec: TensorSpec
    mesh: Mesh
    layout: Layout
    terms: str
    """What the pieces on P axes are: a global tensor's terms of a "sum", or the ranks' "own" plain tensors, or plain
    ones of which the "mean" counts."""
    writers: tuple[int, ...]


def file_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


@lru_cache(maxsize=64)
def replicas(layout: Layout, mesh: Mesh) -> list[list[int]]:
    """For each distinct shard, the ranks that hold it."""
    found: dict[tuple[int, ...], list[int]] = {}
    for rank in range(mesh.size):
        place = tuple(index for sbp, index in zip(layout, mesh.coordinate(rank), strict=True) if sbp is not B)
        found.setdefault(place, []).append(rank)
    return list(found.values())


def _checksum(fields: Mapping[str, Any]) -> str:
    """Of the content, so that an editor may change the white space."""
    return tensor_file.checksum([json.dumps({**fields, "xxh3": None}, sort_keys=True).encode()])


def manifest_bytes(fields: Mapping[str, Any]) -> bytes:
    """Raises if a load would refuse their size, or an object's state."""
    fields = files.with_header(fields, "checkpoint")
    data = (json.dumps({**fields, "xxh3": _checksum(fields)}) + "\n").encode()
    if len(data) > files.MOST_BYTES:
        raise ShardplanError(
            f"The plain values take over {files.MOST_BYTES >> 20} MiB as JSON. Pass large ones as tensors."
        )
    try:
        for name, saved in fields["objects"].items():
            check_object(name, saved, fields["tensors"])
    except ShardplanError as error:
        cause = str(error).removesuffix(DAMAGED)
        raise ShardplanError(f"This save could not be loaded. {cause}Change that object, or leave it out.") from None
    return data


def _malformed(what: object) -> ShardplanError:
    return ShardplanError(printable(f"The manifest is not as Shardplan writes it ({what}). {DAMAGED}"))


def parse(data: Mapping[str, Any]) -> Manifest:
    """Checks the fields' types, the files' names, the checksum, and that no state is missing."""
    try:
        manifest = msgspec.convert(files.without_header(data, "checkpoint"), Manifest)
        is_intact = manifest["xxh3"] == _checksum(data)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise _malformed(error) from None
    paths = [PurePosixPath(each["path"]) for each in manifest["files"]]
    for rank, path in enumerate(paths):
        if path.is_absolute() or ".." in path.parts:
            raise ShardplanError(
                f"It names the file {str(path)!r}, which is outside its folder. Load a checkpoint that you trust."
            )
        if path != paths[0].parent / file_name(rank) or not str(path).isprintable():
            raise _malformed(f"rank {rank}'s file is {str(path)!r}")
    if not is_intact:
        raise ShardplanError(f"The file has been altered: its checksum does not match. {DAMAGED}")
    for name in GENERATORS:
        if name not in manifest["objects"] or manifest["objects"][name]["kind"] != "generator":
            raise _malformed(f"it lacks {name}")
    for name, saved in manifest["objects"].items():
        if len(saved["states"]) not in ((1, len(paths)) if saved["differs"] else (1,)):
            raise _malformed(f"{name} has {len(saved['states'])} states")
    return manifest


def stored_tensors(manifest: Manifest) -> dict[str, StoredTensor]:
    """Checks that the writers of each tensor hold all of it, once."""
    ranks, size = len(manifest["files"]), sum(each["size"] for each in manifest["files"])

    @cache
    def shard_of(layout: Layout, mesh: Mesh) -> dict[int, int]:
        return {rank: shard for shard, holders in enumerate(replicas(layout, mesh)) for rank in holders}

    def stored(name: str, entry: _Tensor) -> StoredTensor:
        spec, mesh = TensorSpec(entry["shape"], tree.dtype_named(entry["dtype"])), Mesh(entry["mesh"])
        layout = check_layout(parse_layout(entry["layout"]), spec.shape, mesh)
        if mesh.size != ranks:
            raise _malformed(f"{name} lies on {mesh.size} ranks, but {ranks} have files")
        shards = sorted(shard_of(layout, mesh).get(writer, -1) for writer in entry["writers"])
        if shards != list(range(len(replicas(layout, mesh)))):
            raise _malformed(f"the writers of {name} don't hold each of its shards once")
        if entry["terms"] != "sum" and layout not in ((B,), (P,)):
            raise _malformed(f"{name} is a plain tensor, but lies as {entry['layout']}")
        runs = math.prod(sbp.outer for sbp in set(layout) if isinstance(sbp, S))
        if max(spec.numel * spec.dtype.itemsize, runs) > size:
            raise _malformed(f"{name} is larger than the files")
        return StoredTensor(spec, mesh, layout, entry["terms"], entry["writers"])

    found: dict[str, StoredTensor] = {}
    checked: dict[tuple[object, ...], StoredTensor] = {}  # Most tensors are like another.
    for name, entry in manifest["tensors"].items():
        if (key := tuple(entry.items())) not in checked:
            checked[key] = stored(name, entry)
        found[name] = checked[key]
    return found


def check_object(name: str, saved: SavedObject, tensors: Collection[str]) -> None:
    """Checks that each of its states can be decoded, and has the form of its kind."""

    def listed(tensor: str) -> str:
        if tensor not in tensors:
            raise LookupError(f"the tensor {tensor} is not listed")
        return tensor

    for state in saved["states"]:
        try:
            _check_state(saved, tree.decode(state, listed, dry=True))
        except (LookupError, TypeError, ValueError, RuntimeError, msgspec.ValidationError) as error:
            raise _malformed(f"in the state of {name}: {type(error).__name__}: {error}") from None


def _check_state(saved: SavedObject, state: Any) -> None:
    if saved["kind"] == "module":
        msgspec.convert(state, dict[str, Any])
    elif saved["kind"] == "optimizer":
        groups = msgspec.convert(state, _OptimizerState)["param_groups"]
        if [len(group["params"]) for group in groups] != list(map(len, saved["parameters"])):
            raise ValueError("its groups have other numbers of parameters than it lists")
