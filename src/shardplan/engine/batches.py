"""Joining the ranks' rows into the global batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from shardplan.comm.agreement import all_gather_object, first_difference, require_same
from shardplan.comm.job import Job, JobMesh
from shardplan.eager.distribution import from_rows
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.leaves import Path, children_of, leaves, with_children, with_leaves
from shardplan.engine.offsets import mark_as_local
from shardplan.engine.outlines import Outline, Part, item_name, items_to_join, outline_of
from shardplan.engine.tracking import untracked_rows
from shardplan.errors import ShardplanError, ranks_text
from shardplan.layout.shards import Shape

Padding = Mapping[str | int, float]


def check_padding(padding: object) -> None:
    if padding is None:
        return
    if not isinstance(padding, Mapping) or not all(isinstance(x, int | float) for x in padding.values()):
        raise ShardplanError(
            f"padding must map tensors, by keyword or position, to numbers, as in {{'labels': -100}}, not {padding!r}."
        )


def join_batch(job: Job, batch: Any, padding: Padding | None) -> Any:
    """`shardplan.join`."""
    batch = with_leaves(lambda _, x: untracked_rows(x), batch)
    devices = [x.device for _, x in leaves(batch) if isinstance(x, Tensor) and x.is_cuda]
    job.network.start(devices[0] if devices else torch.device("cpu"))
    require_same(job, {"the call": "a join", "padding": padding}, "Every rank must call join, with the same padding.")
    check_padding(padding)
    outlines = _exchange_outlines(job, batch)
    paths = list(items_to_join(outlines))
    items = {path: _item_at(batch, path) for path in paths}
    parts = {path: [cast(Part, each[path]) for each in outlines] for path in paths if isinstance(items[path], Tensor)}
    names = {path: item_name(path) for path in parts}
    joined: dict[Path, Any] = dict(join_tensors(items, parts, names, padding, job.all_ranks))
    joined.update(_join_samples(job, {path: item for path, item in items.items() if path not in parts}))
    return _with_items(batch, joined)


def _exchange_outlines(job: Job, batch: Any) -> list[Outline]:
    own: Outline | str
    try:
        own = outline_of(batch)
    except Exception as error:  # The other ranks are waiting for an answer.
        own = str(error) if isinstance(error, ShardplanError) else f"join failed: {type(error).__name__}: {error}"
    outlines = all_gather_object(job, own)
    for failure in outlines:
        if isinstance(failure, str):
            ranks = [rank for rank, each in enumerate(outlines) if each == failure]
            raise ShardplanError(f"On {ranks_text(ranks)}: {failure}")
    return cast(list[Outline], outlines)


def _item_at(item: Any, path: Path) -> Any:
    for key in path:
        item = dict(children_of(item) or ())[key]
    return item


def _with_items(item: Any, joined: Mapping[Path, Any], path: Path = ()) -> Any:
    if path in joined:
        return joined[path]
    children = children_of(item) or ()
    return with_children(item, {key: _with_items(child, joined, (*path, key)) for key, child in children})


def join_tensors(
    tensors: Mapping[Path, Tensor],
    parts: Mapping[Path, Sequence[Part]],
    names: Mapping[Path, str],
    padding: Padding | None,
    job_mesh: JobMesh,
) -> dict[Path, GlobalTensor]:
    """The global tensor for each path of `parts`, which describe every rank's tensor. All checks come first."""
    # A rank without rows need not know their shape or dtype.
    filled = {path: [part for part in each if part.shape[0]] or [each[0]] for path, each in parts.items()}
    fills = {path: _fill_for(path, padding or {}) for path in parts}
    for path, each in parts.items():
        _check_alike(names[path], each, filled[path][0])
    ragged = [path for path in parts if len({part.shape[1:] for part in filled[path]}) > 1 and fills[path] is None]
    if ragged:
        keys = [path[-1] if path else 0 for path in ragged]
        advice = {**(padding or {}), **{key: -100 if "label" in str(key) else 0 for key in keys}}
        raise ShardplanError(
            f"The ranks' batches can't be joined: by rank, {names[ragged[0]]} has the shapes "
            f"{[part.shape for part in parts[ragged[0]]]}. Pad every batch to one length, or give the values to pad "
            f"with, as in padding={advice}."
        )
    joined = {}
    for path, each in parts.items():
        row_shape = tuple(map(max, zip(*(part.shape[1:] for part in filled[path]), strict=True)))
        x = _padded(tensors[path], row_shape, filled[path][0].dtype, fills[path])
        if any(part.requires_grad for part in each) and not x.requires_grad:
            x = x.detach().requires_grad_()  # Its backward is a collective.
        joined[path] = from_rows(x, [part.shape[0] for part in each], job_mesh)
        if len(filled[path]) > 1 and all(part.like_offsets for part in filled[path]):
            mark_as_local(joined[path])
    return joined


def _fill_for(path: Path, padding: Padding) -> float | None:
    """By the tensor's own key, or else the outermost one. A tensor by itself is at position 0."""
    return padding.get(path[-1], padding.get(path[0])) if path else padding.get(0)


def _check_alike(name: str, parts: Sequence[Part], first: Part) -> None:
    texts = []
    for part in parts:
        like = part if part.shape[0] else first
        texts.append({name: f"{len(like.shape)} dim(s) of {like.dtype} on the {part.device_type}"})
    if any(text != texts[0] for text in texts):
        raise ShardplanError(f"{first_difference(texts)} The ranks' parts of a tensor may differ only in their sizes.")


def _padded(x: Tensor, row_shape: Shape, dtype: torch.dtype, fill: float | None) -> Tensor:
    if not len(x):
        return x.reshape(0, *row_shape).to(dtype)
    if x.shape[1:] == row_shape:
        return x
    assert fill is not None
    padded = x.new_full((len(x), *row_shape), fill)
    padded[tuple(slice(size) for size in x.shape)] = x
    return padded


def _join_samples(job: Job, lists: Mapping[Path, Any]) -> dict[Path, Any]:
    """Each list with the samples of all ranks. Their tensors are plain, and arrive on this rank's device."""
    if not lists or job.size == 1:
        return dict(lists)
    everyones = all_gather_object(job, {path: with_leaves(_packed, samples) for path, samples in lists.items()})
    joined = {}
    for path, own in lists.items():
        by_rank = [with_leaves(_unpacked, each[path]) for each in everyones]
        if any(isinstance(x, Tensor) and x.requires_grad for _, x in leaves(by_rank)):
            raise ShardplanError(
                f"{item_name(path)} is a list of samples, which is copied to all ranks, but holds a tensor that is "
                "global or needs a gradient. Pass one plain tensor, from torch.cat or torch.stack."
            )
        if isinstance(own, np.ndarray):
            joined[path] = np.concatenate([each for each in by_rank if len(each)] or by_rank[:1])
        else:
            joined[path] = type(own)(sample for each in by_rank for sample in each)
    return joined


class _Packed:
    """A tensor of a sample, without the memory that it is a view of, and without the number of its GPU."""

    def __init__(self, x: Tensor) -> None:
        self.device_type = x.device.type
        self.refused = isinstance(x, GlobalTensor) or (x.requires_grad and torch.is_grad_enabled())
        self.values = torch.empty(0) if self.refused else x.detach().to("cpu", copy=True)


def _packed(path: Path, x: Any) -> Any:
    return _Packed(x) if isinstance(x, Tensor) else x


def _unpacked(path: Path, x: Any) -> Any:
    return x.values.to(x.device_type).requires_grad_(x.refused) if isinstance(x, _Packed) else x
