"""Finding the files that `weights=` names, here or on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from shardplan.checkpoint.weights import INDEX, ONE_FILE, names_in_index
from shardplan.errors import ShardplanError
from shardplan.ir.files import PathLike

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)(?<!\.json)", re.ASCII)


def local_path(weights: PathLike, extra_files: tuple[str, ...] = ()) -> Path:
    """A string that is no path here is taken for a name on the hub, whose files are downloaded into its cache."""
    if not isinstance(weights, str | os.PathLike):
        raise ShardplanError(f"weights must be a file, a folder or a name on the hub, not {type(weights).__name__}.")
    path = Path(weights).expanduser()
    if path.exists():
        return path
    absent = f"weights={os.fspath(weights)!r} does not exist"
    advice = "Pass a safetensors file, a folder with one, or a name on the hub."
    if not isinstance(weights, str) or not _HUB_NAME.fullmatch(weights):
        raise ShardplanError(f"{absent}. {advice}")
    try:
        return _download(weights, extra_files)
    except ImportError:
        raise ShardplanError(f"{absent} here. For a name on the hub, install transformers with pip.") from None
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ShardplanError(f"{absent} here, and the hub gives no safetensors for it ({cause}). {advice}") from error


def _download(name: str, extra_files: tuple[str, ...]) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    errors: list[Exception] = []

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except EntryNotFoundError as error:
            errors.append(error)
            return None

    first = fetch(ONE_FILE) or fetch(INDEX) or fetch(ADAPTER_FILE)
    if first is None:
        raise errors[0]
    if first.name == ADAPTER_FILE:
        hf_hub_download(name, ADAPTER_CONFIG)
        return first.parent
    for file in names_in_index(first) if first.name == INDEX else ():
        hf_hub_download(name, file)
    for file in (CONFIG, GENERATION_CONFIG, *extra_files):
        fetch(file)
    return first.parent
