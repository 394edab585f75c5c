"""A model's ordinary safetensors files, of which a rank reads its part."""

from __future__ import annotations

import os
from pathlib import Path

from torch import Tensor

from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.pieces import Piece, read_pieces, runs_of
from shardplan.comm.job import JobMesh
from shardplan.errors import ShardplanError
from shardplan.ir import files
from shardplan.layout.sbp import Layout
from shardplan.layout.shards import Shape


def _files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise ShardplanError(f"weights={str(path)!r} does not exist. Pass a safetensors file, or a folder with one.")
    if path.is_dir():
        for name in ("model.safetensors", "model.safetensors.index.json"):
            if (path / name).exists():
                return _files_in(path / name)
        if not (found := sorted(path.glob("[!.]*.safetensors"))):
            raise ShardplanError(f"{path} holds no safetensors file. Write one with save_pretrained.")
        return found
    if path.suffix != ".json":
        return [path]
    with files.reading(path) as index:
        names = index.get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise ShardplanError("The field 'weight_map' must give each tensor's file. Save the model again.")
        return [path.parent / name for name in sorted(set(names.values()))]


class Weights:
    """A safetensors file, or a folder of them."""

    def __init__(self, path: files.PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ShardplanError(f"weights must be the path of a file or a folder, not {type(path).__name__}.")
        self.path = Path(path).expanduser()
        self._pieces: dict[str, list[Piece]] = {}
        self.shapes: dict[str, Shape] = {}
        for each in _files_in(self.path):
            for key, (spec, offset) in tensor_file.contents(each).items():
                if key in self.shapes:
                    raise ShardplanError(
                        f"{key} is in both {self._pieces[key][0].path} and {each}. Pass one of the files."
                    )
                self.shapes[key], self._pieces[key] = spec.shape, [Piece(each, offset, spec.dtype, runs_of(spec.shape))]

    def read(self, key: str, local: Tensor, layout: Layout, job_mesh: JobMesh) -> None:
        """Fill `local` with this rank's shard."""
        read_pieces(local, runs_of(self.shapes[key], layout, job_mesh.mesh, job_mesh.coordinate), self._pieces[key])
