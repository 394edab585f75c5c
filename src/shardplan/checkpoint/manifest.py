"""One save, opened for reading: its manifest, and the tensors that it lists."""

from __future__ import annotations

import contextlib
import math
import os
import stat
import weakref
from collections.abc import Iterator
from io import BufferedReader, FileIO
from pathlib import Path

import torch
from torch import Tensor

from shardplan.checkpoint import file_system, schema, tensor_file
from shardplan.checkpoint.pieces import Piece, read_pieces, runs_of, shape_of
from shardplan.eager.aliasing import written
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError, printable
from shardplan.ir import files
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import TensorSpec
from shardplan.layout.sbp import Layout, P

MOST_ATTEMPTS = 50
"""To read a checkpoint that is replaced each time."""
_MOST_HELD_OPEN = 128
"""A process may be allowed as few as 256 files."""


class Unreadable(ShardplanError):
    """A data file is not as its manifest says. That is no damage if a later save has deleted it."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def term_of(layout: Layout, mesh: Mesh, rank: int) -> tuple[int, ...]:
    return tuple(index if sbp is P else 0 for sbp, index in zip(layout, mesh.coordinate(rank), strict=True))


def _terms(layout: Layout, mesh: Mesh) -> int:
    return math.prod(size for sbp, size in zip(layout, mesh.shape, strict=True) if sbp is P)


def folder_at(path: files.PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"The path comes first, as in save(path, model=model), not a {type(path).__name__}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


class Checkpoint:
    """Opening one checks its manifest and the sizes of its files. `verify` checks their contents.

    Until it is closed or dropped, it stays the save that was opened: a shared lock tells later saves to leave its files
    for now, and they are held open against whatever else may delete them.
    """

    def __init__(self, path: files.PathLike, manifest: bytes | None = None) -> None:
        """With the `manifest` that rank 0 has read, it is the save that rank 0 has open."""
        self.folder = folder_at(path)
        self._open_files = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._open_files.close)
        self._headers: dict[int, dict[str, tensor_file.Stored]] = {}
        try:
            if manifest is None:
                self._open_latest(path)
            else:
                self._read_manifest(manifest)
                self._require_seen()
                self._open_data()
        except BaseException:
            self.close()
            raise

    def _open_latest(self, path: files.PathLike) -> None:
        file = self.folder / files.MANIFEST
        if not file_system.appears(file) or not file.is_file():
            why = f"it has no {files.MANIFEST}" if self.folder.exists() else "it does not exist"
            raise ShardplanError(
                f"{os.fspath(path)} is not a checkpoint: {why}. Pass a folder that shardplan.save wrote."
            )
        for attempts_left in reversed(range(MOST_ATTEMPTS)):
            self._read_manifest(files.read_bytes(file))
            self._open_files.enter_context(file_system.reader_lock(self._paths[0]))
            try:
                self._open_data()
                return
            except Unreadable:
                if not attempts_left or not self.is_replaced():
                    raise
                self._open_files.close()

    def _read_manifest(self, manifest: bytes) -> None:
        with files.reading(self.folder / files.MANIFEST, manifest) as data:
            fields = schema.parse(data)
            self.tensors = schema.stored_tensors(fields)
            for name, saved in fields["objects"].items():
                if saved["kind"] not in ("optimizer", "state"):  # Those are checked only if a load asks for them.
                    schema.check_object(name, saved, self.tensors)
            for each in fields["files"]:
                if not Path(os.path.realpath(self.folder / each["path"])).is_relative_to(self.folder):
                    raise ShardplanError(
                        f"It names the file {each['path']!r}, which a symbolic link puts outside its folder. If you "
                        "trust the checkpoint, copy it with `cp -rL`, and load the copy."
                    )
        self.manifest, self.objects, self._files = manifest, fields["objects"], fields["files"]
        self.ranks, self._paths = len(self._files), [self.folder / each["path"] for each in self._files]

    def is_replaced(self) -> bool:
        """Whether the folder now holds another save."""
        file_system.refresh(self.folder)
        try:
            return files.read_bytes(self.folder / files.MANIFEST) != self.manifest
        except ShardplanError:
            return False

    def _require_seen(self) -> None:
        data = self._paths[0].parent
        if not file_system.appears(data) and (self.is_replaced() or not file_system.appears(data, expected=True)):
            found = "another checkpoint" if self.is_replaced() else "no checkpoint"
            raise Unreadable(
                f"{self.folder} holds {found} here: it lacks the {data.name} that rank 0 sees. Load from a file system "
                "that all ranks share, or copy one checkpoint to every machine."
            )

    def _open_data(self) -> None:
        self._held: dict[int, BufferedReader] = {}
        times = []
        for writer, (path, listed) in enumerate(zip(self._paths, self._files, strict=True)):
            with self._reading():
                if not file_system.appears(path) or not stat.S_ISREG((found := path.stat()).st_mode):
                    raise Unreadable(f"{path} is missing. {schema.DAMAGED}")
                if found.st_size != listed["size"]:
                    fault = "truncated" if found.st_size < listed["size"] else "too long"
                    raise Unreadable(
                        f"{path} is {fault}: it has {found.st_size} bytes, not {listed['size']}. {schema.DAMAGED}"
                    )
                if writer < _MOST_HELD_OPEN:
                    self._held[writer] = self._open_files.enter_context(BufferedReader(FileIO(path), 4096))
            times.append((found.st_mtime_ns, found.st_ctime_ns))
        self.copy_id = hash(tuple(times))
        """Tells apart copies of one save, such as those on each machine's own disk."""

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unreadable(f"Can't read {self._paths[0].parent} ({error}). Check the disk, and load again.") from None

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the files."""
        with self._reading():
            for writer in range(rank, self.ranks, ranks):
                path = self._paths[writer]
                if tensor_file.checksum_of(path, self._held.get(writer)) != self._files[writer]["xxh3"]:
                    raise Unreadable(f"{path} has been altered: its checksum does not match. {schema.DAMAGED}")
        for name, entry in self.tensors.items():
            for writer in entry.writers:
                if writer % ranks == rank:
                    self._piece(name, writer)

    def _piece(self, name: str, writer: int) -> Piece:
        spec, mesh, layout, *_ = self.tensors[name]
        path, held = self._paths[writer], self._held.get(writer)
        if writer not in self._headers:
            try:
                self._headers[writer] = tensor_file.contents(path, held)
            except ShardplanError as error:
                raise Unreadable(str(error)) from None
        runs, stored = runs_of(spec.shape, layout, mesh, mesh.coordinate(writer)), self._headers[writer].get(name)
        if stored is None or stored.spec != tensor_file.as_stored(TensorSpec(shape_of(runs), spec.dtype)):
            raise Unreadable(f"{path} does not hold {name} as the manifest says. {schema.DAMAGED}")
        return Piece(path, stored.offset, spec.dtype, runs, held)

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
        with self._reading():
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
