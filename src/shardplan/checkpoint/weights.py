"""A model's ordinary safetensors files, of which a rank reads its part."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.pieces import Piece, runs_of
from shardplan.checkpoint.sources import InFile
from shardplan.errors import ShardplanError
from shardplan.ir import files

ONE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


def files_at(path: Path) -> list[Path]:
    """The files that a file, an index or a folder stands for."""
    if path.is_dir():
        for name in (ONE_FILE, INDEX):
            if (path / name).exists():
                return files_at(path / name)
        if not (found := sorted(path.glob("[!.]*.safetensors"))):
            raise ShardplanError(f"{path} holds no safetensors file. Write one with save_pretrained.")
        return found
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in names_in_index(path)]


def names_in_index(path: Path) -> list[str]:
    with files.reading(path) as index:
        names = index.get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise ShardplanError("The field 'weight_map' must give each tensor's file. Save the model again.")
        return sorted(set(names.values()))


def tensors_in(paths: Iterable[Path]) -> dict[str, InFile]:
    """By key. Only the headers are read."""
    found: dict[str, InFile] = {}
    for path in paths:
        for key, (spec, offset) in tensor_file.contents(path).items():
            if key in found:
                raise ShardplanError(f"{key} is in both {found[key].piece.path} and {path}. Pass one of the files.")
            found[key] = InFile(spec.shape, spec.dtype, Piece(path, offset, spec.dtype, runs_of(spec.shape)))
    return found
