"""Ranks pair their parameters by position. This notices lists that hold parameters of one shape in different orders.

An optimizer is given bare tensors, so they are told apart by their values, and by their names in any module.
"""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Hashable, Sequence

from torch import Tensor, nn

from shardplan.comm.agreement import all_gather_object
from shardplan.comm.checksums import checksum
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError


def require_same_order(job: Job, parameters: Sequence[Tensor]) -> None:
    """All ranks must call this, with the same shapes in the same order."""
    shapes = Counter(p.shape for p in parameters)
    alike = {position: p for position, p in enumerate(parameters) if shapes[p.shape] > 1}
    if job.size == 1 or not alike:
        return
    names, positions = _names(), list(alike)
    by_name = [(p.shape, names.get(id(p))) for p in alike.values()]
    by_value = [(p.shape, _signature(p)) for p in alike.values()]
    for marks in zip(*all_gather_object(job, (by_name, by_value)), strict=True):
        for rank, own in enumerate(marks):
            if moved := _first_moved(marks[0], own):
                raise ShardplanError(
                    f"Ranks list the optimizer's parameters in different orders: parameter {positions[moved[0]]} of "
                    f"rank 0 is parameter {positions[moved[1]]} of rank {rank}, so their gradients would be mixed up. "
                    "List them in one order, such as that of model.parameters(), and never from a set."
                )


def _signature(p: Tensor) -> int:
    """Ranks hold different shards of a global tensor, so it has none."""
    return 0 if isinstance(p, GlobalTensor) else checksum(p)


def _first_moved(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> tuple[int, int] | None:
    """Among the marks that each list has once: the places of one that is in another order with the rest."""
    our_counts, their_counts = Counter(ours), Counter(theirs)
    unique = {mark for mark, count in our_counts.items() if count == their_counts[mark] == 1}
    for mark, other in zip((m for m in ours if m in unique), (m for m in theirs if m in unique), strict=True):
        if mark != other:
            return ours.index(mark), theirs.index(mark)
    return None


def _names() -> dict[int, str]:
    """By id, the longest name that each parameter of this process has in a module."""
    objects = gc.get_objects()
    classes = {each for each in set(map(type, objects)) if issubclass(each, nn.Module)}
    names: dict[int, str] = {}
    for module in (each for each in objects if type(each) in classes):
        with contextlib.suppress(AttributeError):  # Its constructor has not run yet, or has failed.
            for name, p in nn.Module.named_parameters(module):
                names[id(p)] = max(name, names.get(id(p), ""), key=lambda each: (len(each), each))
    return names
