"""A plain tensor beside a global one counts as B. Ranks find out whether that was true by the end of the backward."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from shardplan._torch.engine import after_backward
from shardplan.comm import assumptions, world
from shardplan.comm.agreement import require_same
from shardplan.comm.checksums import checksum

_REMEDY = (
    "A plain tensor that meets a global one must be equal on all ranks, and what was computed from this one is wrong. "
    "Give every rank the same values; or if each holds its own rows, make them one global tensor with "
    "shardplan.join(x)."
)


def count_as_whole(x: Tensor, where: object) -> None:
    """To be called when the values of a plain tensor are used as those of a B tensor, by `where`."""
    if world.size() > 1:
        value = f"shape {tuple(x.shape)}, checksum {checksum(x):08x}"
        assumptions.assume(f"a plain tensor in {where}", value, _REMEDY)


def compare_after(backward: int) -> None:
    """To be called inside a backward that has global tensors, on every rank."""
    if world.size() > 1:
        after_backward(partial(_compare, backward))


def _compare(backward: int) -> None:
    if not assumptions.settled_in(backward):
        require_same({"the call": "the end of a backward"}, "Every rank must run each backward of global tensors.")
