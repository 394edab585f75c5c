"""When collectives start, and which of them travel together.

    b = all-reduce(a)          h = start all-reduce(a)
    d = mm(c, w)          →    d = mm(c, w)
    e = add(b, d)              b = wait(h)
                               e = add(b, d)

A collective starts as soon as its input exists and is waited for only where its result is needed, so ops in between
run while it is under way. Small ones are held back until one of them is needed, and then go as one message.

A weight could be gathered at any time, but all at once would fill the memory. So a few are *fetched* ahead before each
matmul, with the casts that lead up to them. Ops that no matmul needs, such as the last on a gradient, are put off until
their collective has been waited for.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from shardplan.caches import size_cache
from shardplan.comm.by_collectives import table_bytes
from shardplan.comm.transfer import Transfer
from shardplan.layout.mesh import Mesh
from shardplan.layout.routes import StepKind
from shardplan.ops.registry import bind
from shardplan.program.instructions import Action, Compute, Convert, Instruction, Program, Register, Sliced, Start, Wait


class Tuning(NamedTuple):
    small: int
    """Up to so many bytes, copying a tensor into a shared message costs less than a collective of its own."""
    message: int
    """The bytes at which a shared message is full."""
    in_flight: int
    """Each collective under way holds its buffers, so older ones are waited for."""
    ahead: int
    """How many fetches are under way beside those."""
    is_native: bool
    """Whether a message is one of the backend's collectives, and so of one kind."""


TUNINGS = {"cpu": Tuning(1 << 20, 1 << 22, 2, 1, False), "cuda": Tuning(1 << 22, 1 << 25, 4, 2, True)}


def schedule(program: Program, mesh: Mesh, device_type: str) -> Program:
    """The same program, with a `Start` and a `Wait` for each group of collectives."""
    if not any(map(_communicates, program.instructions)):
        return program
    return Program(_Scheduler(program, mesh, TUNINGS[device_type]).run(), program.outputs)


def staging_bytes(start: Start, mesh: Mesh, device_type: str) -> int:
    """What a collective holds beside its inputs and its results, while it is under way."""
    transfers, step = [_transfer(each, mesh) for each in start.converts], start.converts[0].step
    if TUNINGS[device_type].is_native:
        dtype: Any = start.converts[0].spec.dtype
        return table_bytes(transfers, dtype, step.members(mesh))
    if len(transfers) > 1:
        return 2 * sum(_group_bytes(each, mesh) for each in start.converts)
    # Parts that are not contiguous are packed, and terms of a sum arrive beside the result.
    packed = step.kind is not StepKind.ALL_REDUCE and not transfers[0].is_even_and_outermost()
    has_terms = step.kind is StepKind.REDUCE_SCATTER and step.members(mesh) > 2
    return int(step.sent) if packed or has_terms else 0


@size_cache(1 << 12)
def _transfer(convert: Convert, mesh: Mesh) -> Transfer:
    """Rank 0's."""
    return convert.transfer(mesh, mesh.coordinate(0))


def _group_bytes(convert: Convert, mesh: Mesh) -> int:
    return _transfer(convert, mesh).group_numel * convert.spec.dtype.itemsize


def _communicates(instruction: Instruction) -> bool:
    return isinstance(instruction.action, Convert) and instruction.action.step.kind.communicates


def _is_final_slice(instruction: Instruction) -> bool:
    return isinstance(x := instruction.action, Convert) and x.overlapped and x.step.kind is StepKind.SLICE


def _is_product(action: Action) -> bool:
    if isinstance(action, Sliced):
        return True
    return isinstance(action, Compute) and bind(action.call).is_product


class _Collective(NamedTuple):
    convert: Convert
    source: Register
    target: Register
    size: int
    kind: tuple[Any, ...]
    """Equal for those that can share a message."""


class _Fetch(NamedTuple):
    """Collectives on the program's inputs that travel together."""

    collectives: list[_Collective]
    depth: int
    """How many more follow them on the way to their use, as on other axes."""


class _Scheduler:
    def __init__(self, program: Program, mesh: Mesh, tuning: Tuning) -> None:
        self._program, self._mesh, self._tuning = program, mesh, tuning
        self._is_product = cache(_is_product)
        self._result: list[Instruction] = []
        self._local = [each for each in program.instructions if not _communicates(each)]
        self._to_come = {register: each for each in self._local for register in each.outputs}
        """For each result that is still to come from an op, that op."""
        self._awaited = {
            each.outputs[0]: self._collective(each) for each in filter(_communicates, program.instructions)
        }
        """The same for collectives."""
        self._put_off: list[Instruction] = []
        self._held: dict[tuple[Any, ...], list[_Collective]] = defaultdict(list)
        self._wait_for: dict[Register, Instruction] = {}
        """By the results of the collectives that are under way."""
        self._in_flight: dict[int | None, deque[Instruction]] = defaultdict(deque)
        """Their waits, by the depth of a fetch. None has those that are no fetch."""
        self._fetch_of: dict[Register, _Fetch] = {}
        self._queues: dict[int, deque[_Fetch]] = defaultdict(deque)
        """The fetches that are yet to start, by depth."""
        self._upstream: dict[Register, Register | None] = dict.fromkeys(program.inputs)
        """For what follows from one input alone: the result of the last collective on the way, if there is one."""
        self._find_fetches()
        self._followers: dict[Register, list[_Collective]] = defaultdict(list)
        for collective in self._awaited.values():
            if collective.target not in self._fetch_of:
                self._followers[collective.source].append(collective)
        self._slices = {
            each.inputs[0]: each
            for each in self._local
            if _is_final_slice(each) and each.inputs[0] not in self._upstream
        }
        """By the gradients that they take. Lowering puts them last, which would keep each whole until then."""

    def _collective(self, instruction: Instruction) -> _Collective:
        convert = instruction.action
        assert isinstance(convert, Convert)
        step = convert.step
        sort = (step.kind, convert.overlapped) if self._tuning.is_native else step.kind is StepKind.ALL_REDUCE
        kind = step.axes, convert.spec.dtype, sort
        return _Collective(
            convert, instruction.inputs[0], instruction.outputs[0], _group_bytes(convert, self._mesh), kind
        )

    def _find_fetches(self) -> None:
        upstream, inputs, found = self._upstream, set(self._program.inputs), []
        for each in self._program.instructions:
            if len(each.inputs) == 1 and (source := each.inputs[0]) in upstream:
                collective = self._awaited.get(each.outputs[0])
                if collective is None:
                    upstream.update(dict.fromkeys(each.outputs, upstream[source]))
                elif source in inputs or (
                    collective.convert.overlapped and collective.convert.step.kind is StepKind.ALL_GATHER
                ):
                    upstream[collective.target] = collective.target
                    found.append(collective)
        depths: dict[Register | None, int] = defaultdict(int)
        for collective in reversed(found):
            before = upstream[collective.source]
            depths[before] = max(depths[before], depths[collective.target] + 1)
        shared: dict[object, tuple[_Fetch, int]] = {}
        for collective in found:
            depth, is_small = depths[collective.target], collective.size <= self._tuning.small
            fetch, size = shared.get((collective.kind, depth), (None, 0))
            if fetch is None or not is_small or size >= self._tuning.message:
                fetch, size = _Fetch([], depth), 0
                self._queues[depth].append(fetch)
            if is_small:
                shared[collective.kind, depth] = fetch, size + collective.size
            fetch.collectives.append(collective)
            self._fetch_of[collective.target] = fetch

    def run(self) -> tuple[Instruction, ...]:
        urgent = self._needed_by_products()
        for each in self._local:
            if each.outputs[0] not in self._to_come:
                continue
            if each in urgent or self._is_ready(each):
                self._run(each)
            else:
                self._put_off.append(each)
        for register in [*self._awaited, *self._to_come]:
            self._need(register)
        return tuple(self._result)

    def _needed_by_products(self) -> set[Instruction]:
        """With the products themselves."""
        found, needed = set(), set[Register]()
        for each in reversed(self._program.instructions):
            if self._is_product(each.action) or not needed.isdisjoint(each.outputs):
                found.add(each)
                needed.update(each.inputs)
        return found

    def _is_ready(self, instruction: Instruction) -> bool:
        return not any(register in self._awaited or register in self._to_come for register in instruction.inputs)

    def _run(self, instruction: Instruction) -> None:
        for register in instruction.inputs:
            self._need(register)
        if instruction.outputs[0] in self._to_come:  # Or it was put off, and one of those waits has let it run.
            if self._is_product(instruction.action):
                self._fetch_ahead()
            for register in instruction.outputs:
                del self._to_come[register]
            self._emit(instruction)

    def _fetch_ahead(self) -> None:
        """Later stages come first: each waits for an earlier one, which makes room for the next of those."""
        for depth in sorted(self._queues):
            queue = self._queues[depth]
            while queue and len(self._in_flight[depth]) < self._tuning.ahead:
                earlier = [self._upstream[each.source] for each in queue[0].collectives]
                if any(each in self._awaited and each not in self._wait_for for each in earlier):
                    break
                self._start_fetch(queue[0])

    def _start_fetch(self, fetch: _Fetch) -> None:
        self._queues[fetch.depth].remove(fetch)
        for collective in fetch.collectives:
            self._need(collective.source)
        self._start(fetch.collectives, fetch.depth)

    def _emit(self, instruction: Instruction) -> None:
        self._result.append(instruction)
        batches = []
        for collective in [each for register in instruction.outputs for each in self._followers.pop(register, ())]:
            if collective.size > self._tuning.small:
                batches.append([collective])
            else:
                held = self._held[collective.kind]
                held.append(collective)
                if sum(each.size for each in held) >= self._tuning.message:
                    batches.append(self._held.pop(collective.kind))
        for batch in batches:
            self._start(batch)
        while batches and len(self._in_flight[None]) > self._tuning.in_flight:
            self._wait(self._in_flight[None][0])
        for each in filter(None, map(self._slices.get, instruction.outputs)):
            self._run(each)

    def _start(self, batch: Sequence[_Collective], depth: int | None = None) -> None:
        converts, sources, targets, *_ = zip(*batch, strict=True)
        handle = targets[0]._replace(role="pending")
        self._result.append(Instruction(Start(converts), sources, (handle,)))
        self._in_flight[depth].append(wait := Instruction(Wait(), (handle,), targets))
        self._wait_for.update(dict.fromkeys(targets, wait))

    def _wait(self, wait: Instruction) -> None:
        fetch = self._fetch_of.get(wait.outputs[0])
        self._in_flight[fetch.depth if fetch else None].remove(wait)
        for register in wait.outputs:
            del self._awaited[register], self._wait_for[register]
        self._emit(wait)
        for each in self._put_off:
            if each.outputs[0] in self._to_come and self._is_ready(each):
                self._run(each)
        self._put_off = [each for each in self._put_off if each.outputs[0] in self._to_come]

    def _need(self, register: Register) -> None:
        if register in self._to_come:
            self._run(self._to_come[register])
        elif collective := self._awaited.get(register):
            self._need(collective.source)
            if register in self._awaited and register not in self._wait_for:
                if register in self._fetch_of:
                    self._start_fetch(self._fetch_of[register])
                else:
                    self._start(self._held.pop(collective.kind))
            if register in self._awaited:
                self._wait(self._wait_for[register])
