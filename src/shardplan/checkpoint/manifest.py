"""A checkpoint's manifest: checking it, and reading the tensors that it lists."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.pieces import Piece, read_pieces, runs_of, shape_of
from shardplan.checkpoint.tree import dtype_named
from shardplan.eager.aliasing import written
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.ir import files
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import Layout, P, parse_layout
from shardplan.layout.shards import check_layout

_AGAIN = "The checkpoint is damaged: copy it again, or load an earlier one."


class StoredTensor(NamedTuple):
    spec: TensorSpec
    mesh: Mesh
    layout: Layout
    terms: str
    """What the pieces on P axes are: a global tensor's terms of a "sum", or the ranks' "own" plain tensors, or plain
    ones of which the "mean" counts."""
    writers: list[int]


def term_of(layout: Layout, mesh: Mesh, rank: int) -> tuple[int, ...]:
    return tuple(index if sbp is P else 0 for sbp, index in zip(layout, mesh.coordinate(rank), strict=True))


def _terms(layout: Layout, mesh: Mesh) -> int:
    return math.prod(size for sbp, size in zip(layout, mesh.shape, strict=True) if sbp is P)


def _checksum(fields: Mapping[str, Any]) -> str:
    """Of the content, so that an editor may change the white space."""
    return tensor_file.checksum([json.dumps({**fields, "xxh3": None}, sort_keys=True).encode()])


def manifest_text(fields: Mapping[str, Any]) -> str:
    fields = files.with_header(fields, "checkpoint")
    return json.dumps({**fields, "xxh3": _checksum(fields)}) + "\n"


def folder_at(path: files.PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"The path comes first, as in save(path, model=model), not a {type(path).__name__}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ShardplanError(f"The manifest is not as Shardplan writes it ({error!r}). {_AGAIN}") from error


class Checkpoint:
    """Opening one checks its manifest and the sizes of its files. `verify` checks their contents."""

    def __init__(self, path: files.PathLike) -> None:
        self.folder = folder_at(path)
        if not (self.folder / files.MANIFEST).is_file():
            why = f"it has no {files.MANIFEST}" if self.folder.exists() else "it does not exist"
            raise ShardplanError(
                f"{os.fspath(path)} is not a checkpoint: {why}. Pass a folder that shardplan.save wrote."
            )
        with files.reading(self.folder / files.MANIFEST) as data, _parsing():
            fields = files.without_header(data, "checkpoint")
            self._files = [(self._inside(each["path"]), each["size"], each["xxh3"]) for each in fields["files"]]
            if fields["xxh3"] != _checksum(data):
                raise ShardplanError(f"The file has been altered: its checksum does not match. {_AGAIN}")
            self.ranks, self.objects = len(self._files), dict(fields["objects"])
            self.tensors = {name: self._entry(**each) for name, each in fields["tensors"].items()}
        for file, size, _ in self._files:
            if not file.is_file():
                raise ShardplanError(f"{file} is missing. {_AGAIN}")
            if (found := file.stat().st_size) != size:
                raise ShardplanError(
                    f"{file} is {'truncated' if found < size else 'too long'}: it has {found} bytes, not {size}. "
                    f"{_AGAIN}"
                )
        self._contents = cache(lambda rank: tensor_file.contents(self._files[rank][0]))

    def _inside(self, name: str) -> Path:
        if not Path(os.path.normpath(self.folder / name)).is_relative_to(self.folder) or os.path.isabs(name):
            raise ShardplanError(
                f"It names the file {name!r}, which is outside its folder. Load a checkpoint that you trust."
            )
        return self.folder / name

    def _entry(
        self, dtype: str, shape: list[int], mesh: list[int], layout: str, terms: str, writers: list[int]
    ) -> StoredTensor:
        spec, grid = TensorSpec(tuple(shape), dtype_named(dtype)), Mesh(mesh)
        if grid.size != self.ranks or not writers or not set(writers) <= set(range(self.ranks)):
            raise ValueError("a tensor lies on other ranks than those that have files")
        return StoredTensor(spec, grid, check_layout(parse_layout(layout), spec.shape, grid), terms, writers)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the files."""
        for file, _, checksum in self._files[rank::ranks]:
            if tensor_file.checksum_of(file) != checksum:
                raise ShardplanError(f"{file} has been altered: its checksum does not match. {_AGAIN}")
        for name, entry in self.tensors.items():
            for writer in entry.writers:
                if writer % ranks == rank:
                    self._piece(name, writer)

    def _piece(self, name: str, writer: int) -> Piece:
        spec, mesh, layout, *_ = self.tensors[name]
        runs, stored = runs_of(spec.shape, layout, mesh, mesh.coordinate(writer)), self._contents(writer).get(name)
        if stored is None or stored.spec != tensor_file.as_stored(TensorSpec(shape_of(runs), spec.dtype)):
            raise ShardplanError(f"{self._files[writer][0]} does not hold {name} as the manifest says. {_AGAIN}")
        return Piece(self._files[writer][0], stored.offset, spec.dtype, runs)

    def read(self, name: str, target: Tensor, rank: int | None) -> Tensor:
        """Fill `target`, which has the right shape. `rank` says whose own values to take, if anyone's."""
        spec, mesh, layout, terms, writers = self.tensors[name]
        if isinstance(target, GlobalTensor):
            local, own_terms = target._local, _terms(target.sbp, target.mesh)
            runs = runs_of(spec.shape, target.sbp, target.mesh, target._job_mesh.coordinate)
            alike = (
                terms == "sum"
                and target.mesh == mesh
                and all((a is P) == (b is P) for a, b in zip(layout, target.sbp, strict=True))
            )
        else:
            local, own_terms, runs, alike = target.detach(), 1, runs_of(spec.shape), terms != "sum" and rank is not None
        joins = not alike and terms != "own" and _terms(layout, mesh) > 1
        term = term_of(layout, mesh, (rank or 0) if alike else 0)
        pieces = [self._piece(name, each) for each in writers if joins or term_of(layout, mesh, each) == term]
        read_pieces(local.zero_() if joins else local, runs, pieces, add=joins)
        if joins and terms == "mean":
            local.div_(_terms(layout, mesh))
        if own_terms > 1 and not alike and isinstance(target, GlobalTensor):
            if local.is_floating_point():
                local.div_(own_terms)
            elif any(term_of(target.sbp, target.mesh, target._job_mesh.job.rank)):
                local.zero_()
        if isinstance(target, GlobalTensor):
            written(target)
        torch.autograd.graph.increment_version(target)
        return target
