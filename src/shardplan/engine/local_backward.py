"""`inputs="local"`: where the ranks meet in the backward of a script's loss, to weigh their means or to refuse it.

Each rank announces the stop that it has reached: a sum or mean over rows, the model's outputs, or an op whose gradient
is not proven. A rank without rows may have taken another loss, so it need not come to a sum or mean. It then repeats
its own announcement until the others have caught up. All ranks hear all announcements, and so raise together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardplan.comm.agreement import all_gather_object, digest, require_same
from shardplan.comm.job import Job
from shardplan.errors import ShardplanError

USE_JOIN = (
    'Leave out inputs="local", and join the batch, which makes outputs, labels and len(y) global:\n'
    "    x, y = shardplan.join((x, y))\n"
    "    loss = loss_function(model(x), y)"
)


class Constant(NamedTuple):
    """Something in a loss that has no rows, and so must be the same on all ranks."""

    place: str
    """The op that uses it."""
    position: tuple[int, int]
    """How many ops lead up to that one, and which of its operands this is."""
    value: str


class _Stop(NamedTuple):
    name: str
    ranks: tuple[int, ...]
    """Those that must come to it."""
    constants: frozenset[Constant] = frozenset()
    weight: float = 0.0
    refused: bool = False


def value_text(x: Tensor) -> str:
    data = x.detach().cpu().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    return f"{tuple(x.shape)} {digest(data.view(torch.uint8).numpy().tobytes()) if x.numel() else 0}"


def refuse(job: Job, what: str) -> NoReturn:
    """Raise on every rank, as a gradient has reached `what`."""
    _meet(job, _Stop(what, (), refused=True))
    raise AssertionError("A refusal ends a meeting with an error.")


def enter_model(job: Job, position: int | None, whole: Tensor | None) -> None:
    """Check that all ranks use this output, and have the same gradient for it if all hold it whole."""
    constants = [] if whole is None else [Constant("an op on the model's own loss", (0, 0), value_text(whole))]
    _meet(job, _Stop(f"the model's output {position}", tuple(range(job.size)), frozenset(constants)))


def check_is_last(rows: Tensor) -> None:
    """Before a script looks at the gradient of its rows of an output, which lacks what later layers send the whole."""
    cut: Any = rows.grad_fn
    nodes = getattr(cut, "model_outputs", ())
    own = nodes[cut.position] if nodes else None
    seen, waiting = set(), [node for node in nodes if node is not own]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    if own in seen:
        raise ShardplanError(
            'Under inputs="local" an output holds only this rank\'s rows. Later layers use this one, and their '
            f"gradient does not pass those rows, so it can't be hooked, retained or asked for. {USE_JOIN}"
        )


def through_reduction(
    job: Job,
    grad: Tensor | None,
    place: str,
    counts: Sequence[int],
    constants: frozenset[Constant],
    weight: float | None,
) -> Tensor | None:
    """The gradient of this rank's term of a sum, or of a mean in which its rows have `weight`."""
    if grad is None:
        return None
    ranks = tuple(rank for rank, count in enumerate(counts) if count)
    constants |= {Constant(f"an op on the result of {place}", (0, 0), value_text(grad))}
    weights = _meet(job, _Stop("a sum" if weight is None else "a mean", ranks, constants, weight or 0.0))
    if weight is None:
        return grad
    return grad * (weight / sum(weights) if weight and job.rank in ranks else 0.0)


def _meet(job: Job, own: _Stop) -> list[float]:
    """Wait until all ranks that must come to this stop are at it. Returns their weights."""
    while True:
        require_same(job, {"the call": "a backward from a rank's own rows"}, "Every rank must run each backward.")
        stops = all_gather_object(job, own)
        for stop in stops:
            if stop.refused:
                raise _refusal(stop.name)
        free = [rank not in stop.ranks or _is_complete(stop, stops) for rank, stop in enumerate(stops)]
        if not any(free):
            raise _refusal("a loss that differs between ranks: " + ", ".join(stop.name for stop in stops))
        for stop in {(stop.name, stop.ranks): stop for stop in stops if _is_complete(stop, stops)}.values():
            _compare_constants([stops[rank] for rank in stop.ranks])
        if free[job.rank]:
            return [stops[rank].weight for rank in own.ranks]


def _is_complete(stop: _Stop, stops: Sequence[_Stop]) -> bool:
    return all((stops[rank].name, stops[rank].ranks) == (stop.name, stop.ranks) for rank in stop.ranks)


def _compare_constants(stops: Sequence[_Stop]) -> None:
    """A rank with one row can't tell a constant from that row's data, so only those that report one are compared."""
    seen: dict[tuple[int, int], set[str]] = {}
    for stop in stops:
        values: dict[tuple[int, int], set[str]] = {}
        for constant in stop.constants:
            values.setdefault(constant.position, set()).add(constant.value)
        for constant in sorted(stop.constants):
            own = values[constant.position]
            other = seen.setdefault(constant.position, own)
            if not (own <= other or other <= own):
                raise _refusal(f"{constant.place}, with a number or a shape that differs between ranks")


def _refusal(what: str) -> ShardplanError:
    return ShardplanError(
        f'Under inputs="local" an output holds only this rank\'s rows, and a gradient flows through {what}. Shardplan '
        "can prove one process's gradient only for the model's own loss, and for sums and means of what each row gives "
        f"by itself. {USE_JOIN}"
    )
