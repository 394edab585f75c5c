"""Reading versioned JSON files, with errors that name the file, the field and the fix; and replacing files whole."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError, printable
from shardplan.units import size_text

PathLike = str | os.PathLike[str]
VERSION = 1
MANIFEST = "manifest.json"
"""Of a checkpoint."""
MOST_BYTES = 1 << 26
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)
"""What file systems answer that have no way to sync a file of that kind, as CIFS has none for a folder."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ShardplanError(f"The field {name!r} is given twice. Delete one.")
        fields[name] = value
    return fields


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardplanError(f"{os.fspath(path)}: {error.strerror}. Check the path.") from None
    except ShardplanError as error:
        raise ShardplanError(printable(f"{os.fspath(path)}: {error}")) from None


def read_bytes(path: PathLike) -> bytes:
    with _naming(path), open(os.path.expanduser(path), "rb") as file:
        data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ShardplanError(f"The file is larger than the limit of {size_text(MOST_BYTES)}. Is it the right one?")
        return data


@contextlib.contextmanager
def reading(path: PathLike, data: bytes | None = None) -> Iterator[dict[str, Any]]:
    """The object in a JSON file, whose `data` may have been read already. Errors of the block get the file's name."""
    data = read_bytes(path) if data is None else data
    with _naming(path):
        try:
            fields = json.loads(data, object_pairs_hook=_without_repeats)  # Given bytes, it finds the encoding.
        except (ValueError, RecursionError) as error:
            fix = "Save it as UTF-8, with double quotes, and with no comments or trailing commas."
            raise ShardplanError(f"This is not JSON ({error}). {fix}") from None
        if not isinstance(fields, dict):
            raise ShardplanError(f"The file holds a {type(fields).__name__}, but should hold one object, in braces.")
        yield fields


def without_header(fields: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """The fields but for the format and its version, which are checked. A file written by hand may leave those out."""
    rest = dict(fields)
    if (found := rest.pop("format", f"shardplan {kind}")) != f"shardplan {kind}":
        raise ShardplanError(f"The field 'format' is {found!r}, not 'shardplan {kind}'. Pass a saved {kind}.")
    if (version := rest.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise ShardplanError(
            f"The field 'version' is {version!r}, but this release reads {VERSION}. Upgrade Shardplan to open a newer "
            "format."
        )
    return rest


def with_header(fields: Mapping[str, Any], kind: str) -> dict[str, Any]:
    return {"format": f"shardplan {kind}", "version": VERSION, **fields}


def write(path: PathLike, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path at which the block writes a new file, of text or bytes, which then replaces `path` in one step.

    A reader, or another rank that writes it too, never sees half of it. If the block raises, `path` is as it was.
    """
    given = Path(os.path.expanduser(path))
    target = Path(os.path.realpath(given))
    # Processes in separate containers may have the same id, and ranks often have the same random state.
    draft = target.with_name(f".{target.name[:32]}.{secrets.token_hex(8)}.draft")
    try:
        if given.exists() and not given.is_file():  # Such as /dev/stdout, which must not be replaced.
            yield given
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        replace(draft, target)
    except OSError as error:
        raise ShardplanError(f"Can't write {os.fspath(path)}: {error.strerror}. Choose another path.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def replace(draft: Path, target: Path) -> None:
    """Put a finished file in the place of `target`. After a power cut, that is still the old file or the new one."""
    _sync(draft, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    draft.replace(target)
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder last."""
    with contextlib.suppress(PermissionError):  # One may be allowed to write in a folder, but not to open it.
        _sync(path, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
    finally:
        os.close(descriptor)
