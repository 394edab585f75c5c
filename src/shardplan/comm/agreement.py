"""Small facts that ranks share, so that they act alike and fail together."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from shardplan._torch import modes
from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan.comm.assumptions import first_broken
from shardplan.comm.job import Job
from shardplan.errors import RanksDisagree, ShardplanError, ranks_text

T = TypeVar("T")


@modes.unwatched()
def all_gather_object(job: Job, item: T) -> list[T]:
    """Every rank's `item`, by rank."""
    if job.size == 1:
        return [item]
    data, group = _pickled(item), job.everyone()
    incoming = [data.new_empty(size) for (size,) in all_gather_ints(job, [len(data)], "an exchange of sizes")]
    group.exchange([data] * group.size, incoming, "an exchange of objects")()
    return [item if rank == group.index else pickle.loads(each.numpy().data) for rank, each in enumerate(incoming)]


@modes.unwatched()
def all_gather_ints(job: Job, numbers: Sequence[int], what: str) -> list[list[int]]:
    """Every rank's 64-bit integers, by rank, in one message."""
    if job.size == 1:
        return [list(numbers)]
    return job.everyone().numbers(numbers, what)


@modes.unwatched()
def broadcast_object(job: Job, item: T) -> T:
    """Rank 0's `item`."""
    if job.size == 1:
        return item
    data = _pickled(None if job.rank else item)
    (size,), *_ = all_gather_ints(job, [len(data)], "an exchange of sizes")
    data = data.new_empty(size) if job.rank else data
    job.everyone().broadcast(data, "a broadcast of an object")
    return pickle.loads(data.numpy().data) if job.rank else item


def _pickled(item: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8)


def digest(data: str | bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    data = data.encode() if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big", signed=True)


@contextlib.contextmanager
def failing_together(job: Job, what: str, alone: bool = False) -> Iterator[None]:
    """If the block raises on any rank, raise the same `ShardplanError` on all. The block must not communicate.

    With `alone`, one rank works on behalf of all, so the error does not name it, and that may take any time.
    """
    with (
        job.network.while_first_rank_works() if alone else contextlib.nullcontext(),
        _failing_together(job, what, alone),
    ):
        yield


@contextlib.contextmanager
def _failing_together(job: Job, what: str, alone: bool) -> Iterator[None]:
    error = message = None
    outer, job.tells_errors_itself = job.tells_errors_itself, True
    try:
        yield
    except Exception as caught:
        error = caught
        message = str(error) if isinstance(error, ShardplanError) else f"{what} failed: {type(error).__name__}: {error}"
    finally:
        job.tells_errors_itself = outer
    if any(failed for (failed,) in all_gather_ints(job, [error is not None], what)):
        kinds, messages = zip(
            *all_gather_object(job, (type(error) if isinstance(error, ShardplanError) else ShardplanError, message)),
            strict=True,
        )
        first = next(each for each in messages if each is not None)
        ranks = [rank for rank, each in enumerate(messages) if each == first]
        place = "" if len(ranks) == len(messages) or alone else f"On {ranks_text(ranks)}: "
        raise kinds[ranks[0]](place + first) from error


def require_same(
    job: Job,
    facts: Mapping[str, object],
    remedy: str,
    own: tuple[int, int, int] = (0, 0, 0),
    details: Callable[[], Mapping[str, object]] = dict,
) -> list[list[int]]:
    """Raise on every rank, naming the first difference, unless all hold the same facts. Returns each rank's `own`.

    All checks send the same kind of message, so ranks that are at different ones find out at once. `details` are
    facts that are too slow to check each time, but that may explain a difference better. The message also
    settles what ranks have assumed to be equal since the last one.
    """
    texts = {name: str(fact) for name, fact in facts.items()}
    assumed = job.assumptions.take()
    digests = digest(repr(texts)), digest(repr([each.claim for each in assumed]))
    job.network.begins_call = not job.in_forward and backward_number() == NO_BACKWARD
    try:
        rows = all_gather_ints(job, [*digests, *own], "a call that all ranks must make")
    finally:
        job.network.begins_call = False
    if len({row[0] for row in rows}) > 1:
        explained = {name: str(fact) for name, fact in details().items()} | texts
        late = job.assumptions.collect()
        job.assumptions.take()
        everyones, remedies, lates = zip(*all_gather_object(job, (explained, remedy, late)), strict=True)
        if len(set(map(len, lates))) == 1 and (broken := first_broken(lates)):  # Other data may be the cause.
            raise RanksDisagree(broken)
        raise RanksDisagree(f"{first_difference(everyones)} {remedies[0]}")
    if len({row[1] for row in rows}) > 1 and (broken := first_broken(all_gather_object(job, assumed))):
        raise RanksDisagree(broken)
    return [row[2:] for row in rows]


def first_difference(facts: Sequence[Mapping[str, str]]) -> str:
    """A sentence on the first fact that is not the same on all ranks."""
    for name in dict.fromkeys(name for each in facts for name in each):
        holders: dict[str, list[int]] = {}
        for rank, each in enumerate(facts):
            holders.setdefault(each.get(name, "absent"), []).append(rank)
        if len(holders) > 1:
            return (
                f"Ranks disagree on {name}: " + "; ".join(f"{v} on {ranks_text(r)}" for v, r in holders.items()) + "."
            )
    return "Ranks disagree on the order of " + ", ".join(list(facts[0])[:8]) + "."
