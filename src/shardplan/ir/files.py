"""Versioned JSON files, with errors that name the file, the field and the fix."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.units import size_text

PathLike = str | os.PathLike[str]
VERSION = 1
MANIFEST = "manifest.json"
"""Of a checkpoint."""
MOST_BYTES = 1 << 26


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ShardplanError(f"The field {name!r} is given twice. Delete one.")
        fields[name] = value
    return fields


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[dict[str, Any]]:
    """The object in a JSON file. Errors that the block raises get the file's name."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ShardplanError(f"The file is larger than the limit of {size_text(MOST_BYTES)}. Is it the right one?")
        try:
            fields = json.loads(data, object_pairs_hook=_without_repeats)  # Given bytes, it finds the encoding.
        except (ValueError, RecursionError) as error:
            fix = "Save it as UTF-8, with double quotes, and with no comments or trailing commas."
            raise ShardplanError(f"This is not JSON ({error}). {fix}") from None
        if not isinstance(fields, dict):
            raise ShardplanError(f"The file holds a {type(fields).__name__}, but should hold one object, in braces.")
        yield fields
    except OSError as error:
        raise ShardplanError(f"{os.fspath(path)}: {error.strerror}. Check the path.") from None
    except ShardplanError as error:
        raise ShardplanError(f"{os.fspath(path)}: {error}") from None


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
    """Replace the file in one step, so that a reader, or another rank that writes it too, never sees half of it."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if target.exists() and not target.is_file():  # Such as /dev/stdout, which must not be replaced.
            target.write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise ShardplanError(f"Can't write {os.fspath(path)}: {error.strerror}. Choose another path.") from None
