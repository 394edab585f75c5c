"""From each rank's rows to the global batch."""

from __future__ import annotations

from typing import TypeVar

from shardplan.comm.default_job import default_job
from shardplan.engine.batches import Padding, join_batch

Batch = TypeVar("Batch")


def join(batch: Batch, *, padding: Padding | None = None) -> Batch:
    """The global batch, from this rank's rows. Every rank must call this, with any number of rows, or none.

    `batch` is a tensor, or any nest of tuples, lists, mappings and dataclasses; the result has the same containers.
    Each tensor is joined along dim 0, in rank order, into a global tensor that is split by rows. If the ranks' parts
    are balanced, no data moves and the result shares their memory. Differentiable.

    A list with an item for each sample, such as strings or dicts of labels, is concatenated, and every rank gets all
    of it. Anything else must be equal on all ranks.

    `padding` gives, by key or position, the values that pad the ends of tensors whose other dims differ between ranks.
    """
    return join_batch(default_job(), batch, padding)
