"""Rank 0's part of a save: claiming the folder, committing, and deleting what earlier saves have left.

A save makes an empty draft of its manifest, then a folder for its data. Renaming the draft to manifest.json commits it.

A lock refuses a second writer. Safety does not rest on it, as a file system may have no locks between machines: to
delete another save's data, a writer first deletes its draft, after which that save can't commit, and only then reads
the manifest to see that it has not.

A save's name ends in a checksum of its start, by which it is told from a folder of the user's at any moment.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Collection
from pathlib import Path

from shardplan.checkpoint import file_system, schema, tensor_file
from shardplan.errors import ShardplanError
from shardplan.ir import files

_DATA = re.compile(r"data-[0-9a-f]{16}")
_RANK_FILE = re.compile(r"rank-\d+\.safetensors")
_DRAFT = ".draft"
_LOCK = ".shardplan.lock"
_FORMAT = "shardplan checkpoint"
_START = re.compile(rb'{"format": "shardplan checkpoint", "version": 1, "files": \[{"path": "(data-\w+)/')
"""Of a manifest as it is written. A large one takes a while to parse."""
_MOST_HELD_OPEN = 64


def _name_from(start: str) -> str:
    return f"data-{start}{tensor_file.checksum([f'{_FORMAT} {start}'.encode()])[:8]}"


def _new_name() -> str:
    return _name_from(secrets.token_hex(4))


def _is_ours(name: str) -> bool:
    return bool(_DATA.fullmatch(name)) and name == _name_from(name.removeprefix("data-")[:8])


def _draft_folder(folder: Path, name: str) -> Path:
    return folder.with_name(f".{folder.name}.{name}{_DRAFT}")


def _second_writer(folder: Path) -> ShardplanError:
    return ShardplanError(
        f"Another job is saving to {folder}, so this save was refused. Stop one of the jobs, or give each its own path."
    )


class Transaction:
    """Entering claims `folder`. Ranks then write their files into `data`. Leaving before `commit` deletes those."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._name = folder, _new_name()
        self._exits = contextlib.ExitStack()
        self._may_be_committed = self._is_done = self._has_made_folder = False

    def __enter__(self) -> Transaction:
        with contextlib.ExitStack() as exits:
            try:
                self._claim(exits)
            except file_system.Locked:
                raise _second_writer(self._folder) from None
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _claim(self, exits: contextlib.ExitStack) -> None:
        folder, lock_beside = self._folder, self._folder.parent / f".{self._folder.name}{_LOCK}"
        if not file_system.appears(folder) or os.path.exists(lock_beside):
            folder.parent.mkdir(parents=True, exist_ok=True)
            exits.enter_context(file_system.writer_lock(lock_beside))
            _delete_draft_folders(folder)
        if os.path.exists(folder):
            folder.mkdir(exist_ok=True)  # Raises if it is a file.
            _require_replaceable(folder)
            exits.enter_context(file_system.writer_lock(folder / _LOCK))
            self._home, self._replaced = folder, _sweep(folder)
        else:  # The whole folder is a draft, so that the path exists only once it can be loaded.
            self._home, self._replaced = _draft_folder(folder, self._name), set()
            self._home.mkdir()
        self.data, self._draft = self._home / self._name, self._home / f"{self._name}{_DRAFT}"
        exits.callback(self._clean_up)
        try:
            self._draft.touch(exist_ok=False)
            self.data.mkdir()
        except FileNotFoundError:
            raise _second_writer(folder) from None

    def require_claim(self) -> None:
        """Raise if a second writer, which no lock has refused, has deleted this save."""
        if not file_system.appears(self._draft):
            raise _second_writer(self._folder) from None

    def commit(self, manifest: bytes) -> None:
        try:
            with open(self._draft, "r+b") as file:  # This must not create it again.
                file.write(manifest)
            files.sync_folder(self.data)
            files.sync_folder(self._home)
            self._replace_manifest(self._home)
            if self._home != self._folder:
                self._publish()
        except FileNotFoundError:
            raise _second_writer(self._folder) from None
        self._is_done = True
        _sweep(self._folder, self._replaced)

    def _replace_manifest(self, folder: Path) -> None:
        _require_replaceable(folder)
        self._may_be_committed = True
        files.replace(folder / self._draft.name, folder / files.MANIFEST)

    def _publish(self) -> None:
        try:
            self._home.rename(self._folder)
        except FileNotFoundError:
            raise
        except OSError:  # Folders can't be renamed here, as on gcsfuse; or the path has been made meanwhile.
            self._move_files()
        files.sync_folder(self._folder.parent)

    def _move_files(self) -> None:
        names = os.listdir(self.data)
        self._has_made_folder = not self._folder.exists()
        self._folder.mkdir(exist_ok=True)
        (self._home / files.MANIFEST).rename(self._folder / self._draft.name)
        (self._folder / self._name).mkdir()
        for name in names:
            (self.data / name).rename(self._folder / self._name / name)
        files.sync_folder(self._folder / self._name)
        files.sync_folder(self._folder)
        self._replace_manifest(self._folder)

    def _clean_up(self) -> None:
        """However the save has ended."""
        if self._home != self._folder:
            _delete_draft_folder(self._home)
        if self._is_done:
            return
        with contextlib.suppress(OSError, ShardplanError):
            (self._folder / self._draft.name).unlink(missing_ok=True)
            if not self._may_be_committed or self._name not in _committed(self._folder):
                _delete_data(self._folder / self._name)
            if self._has_made_folder:
                self._folder.rmdir()


def _require_replaceable(folder: Path) -> None:
    """Raise if the folder has a manifest.json of the user's. One of ours may be damaged."""
    path = folder / files.MANIFEST
    if files.MANIFEST not in file_system.refresh(folder) and not os.path.lexists(path):
        return
    if file_system.appears(path) and path.is_file() and not path.is_symlink():
        with open(path, "rb") as file:
            if file.read(64).startswith(f'{{"format": "{_FORMAT}"'.encode()):
                return
        with contextlib.suppress(ShardplanError), files.reading(path) as fields:
            if fields.get("format") == _FORMAT:
                return
    raise ShardplanError(
        f"{folder} has a {files.MANIFEST} that is not a checkpoint's. Choose another folder, or move that file away."
    )


def _committed(folder: Path) -> set[str]:
    """The name of the save that the folder holds, if any. Raises if damage to its manifest hides that."""
    if files.MANIFEST not in os.listdir(folder):
        return set()
    with open(folder / files.MANIFEST, "rb") as file:
        if (start := _START.match(file.read(256))) and _is_ours(name := start[1].decode()):
            return {name}
    with files.reading(folder / files.MANIFEST) as fields:
        return {Path(schema.parse(fields)["files"][0]["path"]).parent.as_posix()}


def _sweep(folder: Path, replaced: Collection[str] = ()) -> set[str]:
    """Delete the saves in a folder but for the committed one, and return that.

    Names of release 0.1.0 have no checksum. Such a save is known only by the manifest that has been `replaced`.
    """
    names = {each.removesuffix(_DRAFT) for each in file_system.refresh(folder)}
    saves = {name for name in names if _is_ours(name) or (name in replaced and _DATA.fullmatch(name))}
    try:
        for name in filter(_is_ours, saves):
            (folder / f"{name}{_DRAFT}").unlink(missing_ok=True)
        committed = _committed(folder)
    except (OSError, ShardplanError):  # Then any of them may be in use.
        return set()
    for name in saves - committed:
        _delete_data(folder / name)
    return committed


def _delete_draft_folders(folder: Path) -> None:
    """Those of first saves that were killed."""
    for each in file_system.refresh(folder.parent):
        name = each.removeprefix(f".{folder.name}.").removesuffix(_DRAFT)
        if _is_ours(name) and each == (draft := _draft_folder(folder, name)).name and not draft.is_symlink():
            with contextlib.suppress(OSError):  # If its writer lives, this keeps it from publishing half a folder.
                draft = draft.rename(_draft_folder(folder, _new_name()))
            _delete_draft_folder(draft)


def _delete_draft_folder(draft: Path) -> None:
    with contextlib.suppress(OSError):
        (draft / files.MANIFEST).unlink(missing_ok=True)
        _sweep(draft)
        draft.rmdir()


def _delete_data(data: Path) -> None:
    """A save's own files, unless it is being loaded; and its folder, unless the user has put something there.

    Freeing a file's blocks takes a third as long as writing them. Held open, it is freed after its name is gone.
    """
    if data.is_symlink():
        return
    paths = [data / name for name in file_system.refresh(data) if _RANK_FILE.fullmatch(name)]
    paths = [path for path in paths if path.is_file() and not path.is_symlink()]
    held = contextlib.ExitStack()

    def remove_folder() -> None:
        with contextlib.suppress(OSError):
            data.rmdir()

    def free() -> None:
        held.close()
        remove_folder()  # NFS keeps a name for a file that is open.

    # A save of release 0.1.0 can't be left for later, as no later save would know it.
    readers = (
        file_system.without_readers(data / schema.file_name(0)) if _is_ours(data.name) else contextlib.nullcontext()
    )
    with contextlib.suppress(file_system.Locked), readers:
        for count, path in enumerate(paths):
            with contextlib.suppress(OSError):
                if count < _MOST_HELD_OPEN and os.name == "posix":
                    held.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
                path.unlink()
    remove_folder()
    threading.Thread(target=free).start()
