"""Noticing when ranks that should hold the same weights no longer do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shardplan.comm.agreement import all_gather_ints, require_same
from shardplan.comm.checksums import start_checksum
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError, ranks_text
from shardplan.layout.sbp import B

_TRAINING_CALLS = 64
_INFERENCE_CALLS = 1024
"""A check reads every weight, which is much beside a call that generates one token."""

_progress: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


def start_replicas_when_due(job: Job, module: nn.Module) -> Callable[[], None] | None:
    """To be called once for each call of `module` that the ranks have agreed on, and its result after that call."""
    calls = _TRAINING_CALLS if torch.is_grad_enabled() else _INFERENCE_CALLS
    _progress[module] = _progress.get(module, 0) + 1 / calls
    if _progress[module] < 1:
        return None
    finish = _start(job, module.named_parameters())

    def compare() -> None:
        finish()
        del _progress[module]

    return compare


def check_replicas(job: Job, parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Raise on every rank unless all replicas of each named parameter have the same bits. A plain one counts as B."""
    _start(job, parameters)()


def _start(job: Job, parameters: Iterable[tuple[str, Tensor]]) -> Callable[[], None]:
    named = {name: p for name, p in parameters if not nn.parameter.is_lazy(p)}
    return partial(_compare, job, named, list(map(_start_own_checksum, named.values())))


def _compare(job: Job, named: Mapping[str, Tensor], checksums: Sequence[Callable[[], int]]) -> None:
    facts = {"the call": "a comparison of replicas", "the number of parameters": len(named)}
    require_same(job, facts, "Every rank must build the same model.")
    own = [finish() for finish in checksums]
    columns = zip(*all_gather_ints(job, own, "a comparison of replicas"), strict=True)
    apart = {name: ranks for (name, p), each in zip(named.items(), columns, strict=True) if (ranks := _apart(p, each))}
    if apart:
        name, ranks = next(iter(apart.items()))
        more = f", as have those of {len(apart) - 1} more parameter(s)" if len(apart) > 1 else ""
        raise ShardplanError(
            f"The replicas of {name} on {ranks_text(ranks)} have drifted apart{more}, so the ranks no longer train one "
            "model. Every rank must update the weights alike: with the same learning rate and schedule, and never "
            "under `if rank == 0`. If they do, a custom kernel may not be deterministic: call "
            "torch.use_deterministic_algorithms(True)."
        )


def _start_own_checksum(p: Tensor) -> Callable[[], int]:
    if not isinstance(p, GlobalTensor):
        return start_checksum(p)
    return start_checksum(p._local) if B in p.sbp else lambda: 0


def _apart(p: Tensor, checksums: Sequence[int]) -> list[int]:
    """Two ranks that should hold the same shard and don't, or none."""
    if len(set(checksums)) == 1:
        return []
    holders: dict[tuple[int, ...], int] = {}
    for rank in range(len(checksums)):
        place = zip(p.mesh.coordinate(rank), p.sbp, strict=True) if isinstance(p, GlobalTensor) else ()
        first = holders.setdefault(tuple(index for index, sbp in place if sbp is not B), rank)
        if checksums[first] != checksums[rank]:
            return [first, rank]
    return []
