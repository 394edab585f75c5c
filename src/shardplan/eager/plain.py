"""A plain tensor beside a global one counts as B. Ranks find out whether that was true by the end of the backward."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from shardplan._torch.engine import after_backward
from shardplan.comm import checksums
from shardplan.comm.agreement import require_same
from shardplan.comm.job import Job

_REMEDY = (
    "A plain tensor that meets a global one must be equal on all ranks, and what was computed from this one is wrong. "
    "Give every rank the same values; or if each holds its own rows, make them one global tensor with "
    "shardplan.join(x)."
)


def count_as_whole(job: Job, x: Tensor, where: object) -> None:
    """To be called when the values of a plain tensor are used as those of a B tensor, by `where`."""
    if job.size > 1:
        assume_same_values(job, x, f"a plain tensor in {where}", _REMEDY)


def assume_same_values(job: Job, x: Tensor, subject: str, remedy: str) -> None:
    shape, finish = tuple(x.shape), checksums.start_checksum(x)

    def value() -> str:
        return f"shape {shape}, checksum {finish():08x}"

    if checksums.is_late(x):
        job.assumptions.assume_late(subject, value, remedy)
    else:
        job.assumptions.assume(subject, value(), remedy)


def compare_after(job: Job, backward: int) -> None:
    """To be called inside a backward that has global tensors, on every rank."""
    if job.size > 1 and job.assumptions.watched_backward != backward:
        job.assumptions.watched_backward = backward
        after_backward(partial(_compare, job, backward))


def _compare(job: Job, backward: int) -> None:
    if not job.assumptions.settled_in(backward):
        job.assumptions.collect()
        require_same(job, {"the call": "the end of a backward"}, "Every rank must run each backward of global tensors.")
