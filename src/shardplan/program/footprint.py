"""The memory that a program allocates on rank 0, whose shards are the largest, from instruction to instruction."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from shardplan.caches import size_cache
from shardplan.comm.transfer import HALF
from shardplan.layout.mesh import Mesh
from shardplan.layout.rule import shard_bytes
from shardplan.layout.sbp import P
from shardplan.ops.registry import bind
from shardplan.program.instructions import (
    Collect,
    Compute,
    Convert,
    InPlace,
    Instruction,
    Program,
    Register,
    Sliced,
    Start,
    Upload,
    Wait,
)
from shardplan.program.liveness import lifetimes
from shardplan.program.schedule import staging_bytes
from shardplan.program.time_axis import ports, with_meshes


class Span(NamedTuple):
    """A block of memory, from its first instruction to its last."""

    register: Register | None
    first: int
    last: int
    size: int


def hidden_bytes(instruction: Instruction, mesh: Mesh) -> tuple[int, int]:
    action = instruction.effect
    return bind(action.call).hidden_bytes(action.signature, mesh) if isinstance(action, Compute) else (0, 0)


def _made_bytes(program: Program, mesh: Mesh) -> dict[Register, int]:
    """Of each register that it makes. They follow from the actions, which alone know a slice's size."""
    sizes: dict[Register, int] = {}
    started: dict[Register, list[int]] = {}
    for each in program.instructions:
        action = each.effect
        if isinstance(action, Start):
            started[each.outputs[0]] = [_result_bytes(convert, mesh)[0] for convert in action.converts]
            sizes[each.outputs[0]] = sum(started[each.outputs[0]])
        elif isinstance(action, Wait):
            sizes.update(zip(each.outputs, started[each.inputs[0]], strict=True))
        elif isinstance(action, Compute | Convert | Upload):
            sizes.update(zip(each.outputs, _result_bytes(action, mesh), strict=False))
        elif isinstance(action, Sliced):
            totals = totals_of(action, mesh)
            sizes.update(zip(each.outputs, (totals[total][0] for total in action.totals), strict=True))
    return sizes


@size_cache(1 << 14)
def _result_bytes(action: Compute | Convert | Upload, mesh: Mesh) -> tuple[int, ...]:
    sizes = [shard_bytes(*each, mesh) for each in ports(action)[1]]
    if isinstance(action, Compute) and sizes:
        sizes[-1] += bind(action.call).hidden_bytes(action.signature, mesh)[1]
    return tuple(sizes)


def totals_of(loop: Sliced, mesh: Mesh) -> dict[Register, tuple[int, int]]:
    """The bytes of each result, and those that it takes beyond them while its terms are added in float32."""
    found = {}
    for each in loop.body.instructions:
        if isinstance(each.action, Collect):
            convert = each.action.convert
            (size,) = _result_bytes(convert, mesh.with_axis(loop.count))
            found[each.inputs[1]] = size, size * (convert.step.source[-1] is P and convert.spec.dtype in HALF)
    return found


def spans_of(program: Program, mesh: Mesh, device: str) -> list[Span]:
    """Of all that the program allocates."""
    spans, ends, sizes = [], lifetimes(program), _made_bytes(program, mesh)
    for time, each in enumerate(program.instructions):
        if isinstance(each.effect, Start):  # It allocates the results that its wait hands over.
            (handle,) = each.outputs
            spans.append(Span(handle, time, ends[handle], sizes[handle] + staging_bytes(each.effect, mesh, device)))
        elif not each.is_view:
            # What takes over another's memory is counted from when the other is not.
            first = time + 1 if isinstance(each.action, Wait | InPlace) else time
            spans += [Span(register, first, ends[register], sizes.get(register, 0)) for register in each.outputs]
        if isinstance(loop := each.action, Sliced):
            spans.append(Span(None, time, time, _turn_bytes(loop, mesh, device)))
        elif scratch := hidden_bytes(each, mesh)[0]:
            spans.append(Span(None, time, time, scratch))
    return spans


def curve_of(spans: Sequence[Span], length: int, base: int = 0) -> list[int]:
    changes = [base] + [0] * (length + 1)
    for _, first, last, size in spans:
        changes[first] += size
        changes[max(first, last + 1)] -= size
    return list(accumulate(changes[:-1]))


def largest_in_turns(loop: Sliced, mesh: Mesh) -> int:
    """The most bytes that one op or conversion of a loop allocates for a result."""
    instructions = with_meshes(loop.body, mesh.with_axis(loop.count))
    actions = {(each.effect, on) for each, on in instructions if not each.is_view}
    return max(
        (n for action, on in actions if isinstance(action, Compute | Convert) for n in _result_bytes(action, on)),
        default=0,
    )


def loop_bytes(loop: Sliced, mesh: Mesh, device: str) -> int:
    """The most that it holds at once, with its results."""
    return _turn_bytes(loop, mesh, device) + sum(size for size, _ in totals_of(loop, mesh).values())


def _turn_bytes(loop: Sliced, mesh: Mesh, device: str) -> int:
    turn = curve_of(spans_of(loop.body, mesh.with_axis(loop.count), device), len(loop.body.instructions))
    return max(turn) + sum(more for _, more in totals_of(loop, mesh).values())
