"""What ranks tell each other about their batches, and what follows from it for each item. Nothing here communicates."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan.comm.agreement import digest, first_difference
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.leaves import Path, children_of, indices_text, leaves
from shardplan.engine.offsets import looks_like_offsets
from shardplan.errors import ShardplanError
from shardplan.layout.shards import Shape

Counts = tuple[int, ...]
"""A length on each rank."""

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


class Part(NamedTuple):
    """A rank's rows of one tensor."""

    shape: Shape
    dtype: torch.dtype
    device_type: str
    requires_grad: bool
    like_offsets: bool

    @staticmethod
    def of(x: Tensor) -> Part:
        trained = x.requires_grad and torch.is_grad_enabled()
        return Part(tuple(x.shape), x.dtype, x.device.type, trained, looks_like_offsets(x))


class Container(NamedTuple):
    kind: Literal["fields", "samples", "list"]
    """Fields are joined one by one, and samples are concatenated. A "list" could be either."""
    keys: Sequence[Any]


Outline = dict[Path, Part | Container | str]
"""Each item of a rank's batch. A text stands for a value that all ranks must share."""


def has_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, GlobalTensor) and x.layout == torch.strided and x.ndim > 0


def is_record(item: Any) -> bool:
    return isinstance(item, Mapping) or dataclasses.is_dataclass(item)


def item_name(path: Path) -> str:
    return f"batch{indices_text(path)}"


def outline_of(item: Any, path: Path = ()) -> Outline:
    if has_rows(item):
        return {path: Part.of(item)}
    if isinstance(item, np.ndarray) and item.ndim:
        return {path: Container("samples", range(len(item)))}
    children = children_of(item)
    if children is None:
        return {path: _value_text(item, path)}
    kind = _kind_of(item)
    outline: Outline = {path: Container(kind, [key for key, _ in children])}
    if kind != "samples":
        for key, child in children:
            outline.update(outline_of(child, (*path, key)))
    return outline


def _kind_of(item: Any) -> Literal["fields", "samples", "list"]:
    if type(item) is tuple:
        if all(isinstance(each, _SCALARS) and each is not None for each in item):
            return "samples"  # A DataLoader collates strings into a tuple.
        return "list" if all(map(is_record, item)) else "fields"
    if not isinstance(item, list):
        return "fields"
    tensors = [x for _, x in leaves(item) if isinstance(x, Tensor)]
    if any(isinstance(x, GlobalTensor) for x in tensors):
        return "fields"
    if item and next(leaves(item), None) is None:
        return "list"  # A rank without rows has [[], []] where the others have [images, targets].
    if not any(x.ndim for x in tensors):
        return "samples"
    if all(map(is_record, item)):
        keys = {frozenset(key for key, _ in children_of(each) or ()) for each in item}
        return "samples" if len(keys) == 1 else "list"
    return "list"


def _value_text(item: Any, path: Path) -> str:
    if isinstance(item, GlobalTensor):
        return f"a global tensor of shape {tuple(item.shape)}"
    if isinstance(item, Tensor):
        if item.ndim:
            raise ShardplanError(f"{item_name(path)} has the layout {item.layout}. Convert it with to_dense().")
        return f"a tensor of value {item.item()!r}"
    if isinstance(item, _SCALARS):
        return repr(item)
    return f"a {type(item).__name__} with checksum {digest(pickle.dumps(item)) % (1 << 32):08x}"


def items_to_join(
    outlines: Sequence[Outline], path: Path = (), rows: frozenset[Counts] = frozenset()
) -> Iterator[Path]:
    """The paths of the tensors and of the lists of samples, in one order on all ranks. Raises if the batches differ.

    `rows` are the lengths of the items around `path`.
    """
    items = [outline[path] for outline in outlines]
    if all(isinstance(item, Part) for item in items) or _holds_samples(outlines, path, rows):
        yield path
        return
    texts = [{item_name(path): _text_of(item)} for item in items]
    if any(text != texts[0] for text in texts):
        raise ShardplanError(
            f"{first_difference(texts)} Every rank must pass join the same containers. Put what differs by sample "
            "into a tensor with a row for each, or a list; on a rank without rows, pass empty ones."
        )
    if isinstance(items[0], Container):
        children = [(*path, key) for key in items[0].keys]
        rows = rows.union(filter(None, (_lengths(outlines, child) for child in children)))
        for child in children:
            yield from items_to_join(outlines, child, rows)


def _text_of(item: Part | Container | str) -> str:
    if isinstance(item, Container):
        return f"a container with the keys {', '.join(sorted(map(repr, item.keys)))}"
    return "a tensor" if isinstance(item, Part) else item


def _lengths(outlines: Sequence[Outline], path: Path) -> Counts | None:
    """For a tensor, or what is certainly a list of samples."""
    lengths = []
    for outline in outlines:
        item = outline.get(path)
        if isinstance(item, Part):
            lengths.append(item.shape[0])
        elif isinstance(item, Container) and item.kind == "samples":
            lengths.append(len(item.keys))
        else:
            return None
    return tuple(lengths)


def _holds_samples(outlines: Sequence[Outline], path: Path, rows: frozenset[Counts]) -> bool:
    items = [outline[path] for outline in outlines]
    lists = [item for item in items if isinstance(item, Container) and item.kind != "fields"]
    if len(lists) < len(items):
        return False
    counts = tuple(len(item.keys) for item in lists)
    if len(set(counts)) > 1 or any(item.kind == "samples" for item in lists):
        return True
    if counts not in rows:
        return False
    inside = [each for each, item in outlines[0].items() if each[: len(path)] == path and isinstance(item, Part)]
    if inside and all(_lengths(outlines, each) == counts for each in inside):
        raise ShardplanError(
            f"{item_name(path)} is a list of {counts[0]} item(s) with {counts[0]} row(s) each, so join can't tell "
            "which are the samples. If its tensors have a row for each sample, put them in a dict. If it has an "
            'item for each sample, pass a list of dicts, as in [{"mask": mask} for mask in masks].'
        )
    return True
