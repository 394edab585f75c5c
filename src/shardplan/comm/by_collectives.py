"""Transfers of one kind as one of the backend's own collectives, whatever their layouts.

Those take a table with a row of equal length for each member. So each part is copied into its member's row, which is
padded to the longest part. Where a tensor lies that way already, it is the table.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardplan.comm.group import Group
from shardplan.comm.transfer import Finish, Transfer, purpose, rounds_on_the_way
from shardplan.host.memory import new_buffer
from shardplan.layout.routes import StepKind


def start_collective(transfers: Sequence[Transfer], boxes: list[Tensor], group: Group, donate: bool) -> Finish:
    first, like = transfers[0], boxes[0]
    dtype, kind, what = _dtype_sent(transfers, like.dtype, group.size), first.kind, purpose(transfers, like.dtype)
    *starts, width = accumulate((each.longest_part for each in transfers), initial=0)
    rows_sent, rows_received = _rows(kind, group.size)
    as_sent, as_received = _uses_as_they_lie(transfers, dtype == like.dtype)
    is_plain = like.is_contiguous() and not like.is_neg()
    if as_sent and is_plain and (donate or kind is not StepKind.ALL_REDUCE):
        sent = like.view(rows_sent, width)
    else:
        sent = new_buffer(like, (rows_sent, width), dtype)
        for transfer, box, start in zip(transfers, boxes, starts, strict=True):
            for slot, part in _slots(sent, start, transfer.parts(box)):
                slot.copy_(part)
    received = sent if kind is StepKind.ALL_REDUCE else sent.new_empty((rows_received, width))

    if not width:
        wait = None
    elif kind is StepKind.ALL_REDUCE:
        wait = group.all_reduce(sent, what)
    elif kind is StepKind.ALL_TO_ALL:
        wait = group.all_to_all(received, sent, [1] * group.size, [1] * group.size, what)
    else:
        wait = (group.reduce_scatter if first.sums else group.all_gather)(received, sent, what)
    like = like.new_empty(0)

    def finish() -> list[Tensor]:
        if wait:
            wait()
        if as_received:
            return [first.result(received)]
        results = [transfer.new_box(like) for transfer in transfers]
        for transfer, box, start in zip(transfers, results, starts, strict=True):
            for slot, place in _slots(received, start, transfer.places(box)):
                place.copy_(slot)
        return [transfer.result(box) for transfer, box in zip(transfers, results, strict=True)]

    return finish


def table_bytes(transfers: Sequence[Transfer], dtype: torch.dtype, members: int) -> int:
    """What `start_collective` holds beside its inputs and its results."""
    kind, sent_as = transfers[0].kind, _dtype_sent(transfers, dtype, members)
    sides = zip(_rows(kind, members), _uses_as_they_lie(transfers, sent_as == dtype), strict=True)
    rows = [0 if as_it_lies else count for count, as_it_lies in sides]
    width = sum(each.longest_part for each in transfers)
    return (rows[1] if kind is StepKind.ALL_REDUCE else sum(rows)) * width * sent_as.itemsize


def _dtype_sent(transfers: Sequence[Transfer], dtype: torch.dtype, members: int) -> torch.dtype:
    widened = rounds_on_the_way(dtype, members) and any(each.sums and each.wide for each in transfers)
    return torch.float32 if widened else dtype


def _rows(kind: StepKind, members: int) -> tuple[int, int]:
    """Of the table that is sent, and of the one that is received."""
    parted = kind in (StepKind.REDUCE_SCATTER, StepKind.ALL_TO_ALL)
    joined = kind in (StepKind.ALL_GATHER, StepKind.ALL_TO_ALL)
    return members if parted else 1, members if joined else 1


def _uses_as_they_lie(transfers: Sequence[Transfer], keeps_dtype: bool) -> tuple[bool, bool]:
    return transfers[0].lies_in_rows() if len(transfers) == 1 and keeps_dtype else (False, False)


def _slots(table: Tensor, start: int, runs: Sequence[tuple[slice, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    for members, views in runs:
        yield table[members, start : start + views.shape[1:].numel()].view(views.shape), views
