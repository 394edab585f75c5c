"""A model's ordinary safetensors files, of which a rank reads its part."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.pieces import Piece, read_pieces, runs_of
from shardplan.comm.job import JobMesh
from shardplan.errors import ShardplanError
from shardplan.ir import files
from shardplan.layout.sbp import Layout
from shardplan.layout.shards import Range, Shape

_OLD_NAMES = {"weight": "gamma", "bias": "beta"}
# transformers stores each expert's matrices apart, and stacks them when it loads.
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(\w+)\.weight")
_STACKED = {
    **dict.fromkeys(["w1", "gate_proj"], ("gate_up_proj", 0)),
    **dict.fromkeys(["w3", "up_proj"], ("gate_up_proj", 1)),
    **dict.fromkeys(["w2", "down_proj"], ("down_proj", 0)),
}
"""The tensor that each matrix goes to, and which part of it."""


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
    """A safetensors file, or a Hugging Face folder of them."""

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
        self._stack_experts()

    def _stack_experts(self) -> None:
        found: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        for key, shape in self.shapes.items():
            if (match := _EXPERT.fullmatch(key)) and match[3] in _STACKED and len(shape) == 2:
                name, part = _STACKED[match[3]]
                found[f"{match[1]}.{name}"][int(match[2]), part] = key
        for name, keys in found.items():
            experts, parts = (max(each) + 1 for each in zip(*keys, strict=True))
            (rows, columns), *others = {self.shapes[key] for key in keys.values()}
            if len(keys) == experts * parts and not others and name not in self.shapes:
                self.shapes[name] = experts, parts * rows, columns
                self._pieces[name] = [
                    self._pieces[key][0]._replace(
                        runs=[[Range(expert, 1)], [Range(part * rows, rows)], [Range(0, columns)]]
                    )
                    for (expert, part), key in keys.items()
                ]

    def key_for(self, names: Sequence[str], prefix: str) -> str | None:
        """The key of the tensor that has these names. As in transformers, either may lack the base model's `prefix`."""
        names = [*names, *(name.removeprefix(f"{prefix}.") for name in names), *(f"{prefix}.{name}" for name in names)]
        old = [f"{owner}.{_OLD_NAMES.get(leaf)}" for owner, _, leaf in (name.rpartition(".") for name in names)]
        old += [name.replace(".mlp.", ".block_sparse_moe.") for name in names]
        return next((key for key in (*names, *old) if key in self.shapes), None)

    def read(self, key: str, local: Tensor, layout: Layout, job_mesh: JobMesh) -> None:
        """Fill `local` with this rank's shard."""
        read_pieces(local, runs_of(self.shapes[key], layout, job_mesh.mesh, job_mesh.coordinate), self._pieces[key])
