"""The one random stream of all ranks.

It is rank 0's generator, so `torch.manual_seed` restarts it. Replicated ops draw from it as one process would. Split
ops take a key from it: factories and initialisation compute each entry from the key and the entry's global position,
which makes values independent of the layout, and dropout seeds torch's own, faster generator with the key and the
number of its shard. Every rank makes the same draws, so generators that agree stay in agreement.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from shardplan.comm import world
from shardplan.comm.agreement import digest, from_first, numbers_from_all
from shardplan.core.mesh import Coordinate, Mesh
from shardplan.core.sbp import Layout, P
from shardplan.core.shards import Shape, grid_of
from shardplan.core.signatures import Choice, Split
from shardplan.core.strides import dense_strides

# SplitMix64 (Steele, Lea and Flood, "Fast splittable pseudorandom number generators", 2014), as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 1))
_MASK = (1 << 64) - 1


def own_key(generator: torch.Generator | None = None) -> int:
    """The key that this rank would propose."""
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu"))


def next_key(generator: torch.Generator | None = None) -> int:
    """Rank 0's key."""
    return numbers_from_all([own_key(generator)], "a random op")[0][0]


def seed_for(key: int, *numbers: int) -> int:
    """A seed that is unrelated to those for other `numbers`."""
    for number in numbers:
        key = (key + (number + 1) * _GAMMA) & _MASK
        for shift, multiplier in _ROUNDS:
            key = ((key ^ (key >> shift)) * multiplier) & _MASK
    return key


def shard_number(choices: Sequence[Choice], coordinate: Coordinate) -> tuple[int, ...]:
    """Numbers that differ between the shards of an op, and agree between its replicas. Unsplit, on any mesh too."""
    numbers = [index if isinstance(choice, Split) else 0 for choice, index in zip(choices, coordinate, strict=True)]
    return tuple(numbers) if any(isinstance(choice, Split) for choice in choices) else (0,)


def generators_of(device: torch.device) -> list[torch.Generator]:
    """The default generators of the CPU and of `device`."""
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


class _Source(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]


_PYTHON = _Source(random.getstate, random.setstate)
_NUMPY = _Source(np.random.get_state, np.random.set_state)


def _sources(generators: Sequence[torch.Generator], python: bool) -> list[_Source]:
    return [*(_Source(each.get_state, each.set_state) for each in generators), *[_PYTHON, _NUMPY] * python]


def state_digest(generators: Sequence[torch.Generator]) -> int:
    """A hash of the generators' states."""
    return digest(b"".join(generator.get_state().numpy().tobytes() for generator in generators))


def state_digests(generators: Sequence[torch.Generator], python: bool) -> tuple[int, int, int]:
    """Hashes of the generators' states, and with `python`, of the states of Python's and of NumPy's global one."""
    if not python:
        return state_digest(generators), 0, 0
    _, words, *position = cast(Any, np.random.get_state())
    return state_digest(generators), hash(random.getstate()[1]), digest(words.tobytes() + repr(position).encode())


@contextlib.contextmanager
def following_first_rank(
    generators: Sequence[torch.Generator], python: bool = False, digests: Sequence[Sequence[int]] | None = None
) -> Iterator[None]:
    """For the block, every rank draws what rank 0 does. `digests` are all ranks' `state_digests`, if they are known.

    Generators that agree are left alone, so that they still agree afterwards.
    """
    if digests is None:
        digests = numbers_from_all(state_digests(generators, python), "a random op")
    kinds = _sources(generators, python=False), [_PYTHON], [_NUMPY]
    differing = [len(set(column)) > 1 for column in zip(*digests, strict=True)]
    sources = [source for kind, differs in zip(kinds, differing, strict=True) if differs for source in kind]
    with _restoring(sources if world.rank() else []):
        states = from_first([source.get() for source in sources]) if sources else []
        for source, state in zip(sources, states, strict=True):
            source.put(state)
        yield


def restoring(generators: Sequence[torch.Generator], python: bool = False) -> contextlib.AbstractContextManager[None]:
    """After the block, the generators are as they were before it."""
    return _restoring(_sources(generators, python))


@contextlib.contextmanager
def _restoring(sources: Sequence[_Source]) -> Iterator[None]:
    states = [source.get() for source in sources]
    try:
        yield
    finally:
        for source, state in zip(sources, states, strict=True):
            source.put(state)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` for the block, and put them back after it."""
    generators = generators_of(device)
    with restoring(generators):
        for generator in generators:
            generator.manual_seed(seed)
        yield


def fill_by_position(
    local: Tensor,
    shape: Shape,
    layout: Layout,
    mesh: Mesh,
    key: int,
    *,
    normal: bool,
    shift: float = 0,
    scale: float = 1,
) -> None:
    """Fill a shard with shift + scale × (uniform on [0, 1), or standard normal). Under P, the first rank holds it."""
    coordinate = world.coordinate(mesh)
    if not local.numel() or any(sbp is P and index for sbp, index in zip(layout, coordinate, strict=True)):
        local.zero_()
        return
    dense = local.contiguous()
    values = dense
    if dense.is_complex():
        values, shape, scale = torch.view_as_real(dense), (*shape, 2), scale * (math.sqrt(0.5) if normal else 1)
    starts, run = _runs(shape, layout, mesh, coordinate, local.device)
    rows = values.view(-1, run)
    chunk = 1 << (16 if local.is_cpu else 22)  # small enough to stay in the cache
    # A uniform value has as many bits as its dtype, or rounding could make it 1.
    bits = 52 if normal else 1 - round(math.log2(torch.finfo(values.dtype).eps))
    for first in range(0, run, chunk):
        columns = torch.arange(first, min(first + chunk, run), device=local.device)
        height = max(1, chunk // len(columns))
        for row in range(0, len(rows), height):
            drawn = _shifted(_mixed(starts[row : row + height, None] + columns, key), 64 - bits).double()
            drawn = torch.special.ndtri(drawn.add_(0.5).mul_(2.0**-bits)) if normal else drawn.mul_(2.0**-bits)
            rows[row : row + height, first : first + chunk] = drawn.mul_(scale).add_(shift)
    if dense is not local:
        local.copy_(dense)


def _runs(shape: Shape, layout: Layout, mesh: Mesh, coordinate: Coordinate, device: torch.device) -> tuple[Tensor, int]:
    """A shard as runs of consecutive global positions: where each starts, and their length."""
    grid = grid_of(shape or (1,), layout)
    held, strides = grid.ranges(layout, mesh, coordinate), dense_strides(grid.cells)
    last = max(grid.cell_of.values(), default=0)
    starts = torch.tensor([held[last].start * strides[last]], device=device)
    for (start, size), stride in zip(held[:last], strides, strict=False):
        starts = (starts[:, None] + torch.arange(start, start + size, device=device) * stride).flatten()
    return starts, held[last].size * strides[last]


def _mixed(positions: Tensor, key: int) -> Tensor:
    state = positions.mul_(_GAMMA).add_(key)
    for shift, multiplier in _ROUNDS:
        state.bitwise_xor_(_shifted(state, shift)).mul_(multiplier)
    return state


def _shifted(state: Tensor, bits: int) -> Tensor:
    """A right shift that fills with zeros."""
    return (state >> bits).bitwise_and_((1 << (64 - bits)) - 1)
