"""State that differed between the ranks that saved it, of which another number of ranks can make no sense."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardplan.checkpoint import tree
from shardplan.checkpoint.manifest import Checkpoint
from shardplan.checkpoint.objects import broadcast_buffers, unwrapped
from shardplan.errors import ShardplanError, printable
from shardplan.layout.sbp import P


def left_out(checkpoint: Checkpoint, objects: Mapping[str, Any], ranks: int) -> set[str]:
    """The names of such objects. Raises if one is passed, or is a plain value, unless it is passed as None."""
    if ranks == checkpoint.ranks:
        return set()
    asked_for = [name for name, saved in checkpoint.objects.items() if name in objects or saved["kind"] == "value"]
    names = {name for name in asked_for if _differs(checkpoint, name, objects)}
    wanted = sorted(name for name in names if name not in objects or objects[name] is not None)
    if wanted:
        has_model = any(checkpoint.objects[name]["kind"] == "module" for name in wanted)
        message = (
            f"{', '.join(wanted)} differed between the {checkpoint.ranks} ranks that saved {checkpoint.folder}, and "
            f"can't be shared out among the {ranks} here. Load on {checkpoint.ranks} ranks, or leave it out with "
            f"load(path, ..., {', '.join(f'{name}=None' for name in wanted)})."
        )
        advice = " `shardplan export` gives rank 0's model." if has_model else ""
        raise ShardplanError(printable(message + advice))
    return names


def _differs(checkpoint: Checkpoint, name: str, objects: Mapping[str, Any]) -> bool:
    saved = checkpoint.objects[name]
    if not saved["differs"]:
        return False
    used: set[str] = set()

    def note(stored: str) -> str:
        used.add(stored)
        return stored

    first, *others = (tree.decode(state, note, dry=True) for state in saved["states"])
    if saved["kind"] == "module":
        used -= {first[key] for key in _first_ranks_buffers(objects.get(name)) if isinstance(first.get(key), str)}
    tensors = (checkpoint.tensors[stored] for stored in used)
    return any(each != first for each in others) or any(x.terms == "own" and P in x.layout for x in tensors)


def _first_ranks_buffers(item: Any) -> set[str]:
    """Those of which rank 0's count, as under DDP: batch norm's statistics, and all that DDP broadcasts."""
    keys, model = broadcast_buffers(item), unwrapped(item)
    if isinstance(model, nn.Module):
        for prefix, module in model.named_modules(remove_duplicate=False):
            if getattr(module, "track_running_stats", False):
                keys.update(key for key, _ in module.named_buffers(prefix, recurse=False))
    return keys
