"""The one random stream of all ranks.

It is rank 0's generator, so `torch.manual_seed` restarts it. Replicated ops draw from it as one process would. Split
ops take a key from it: dropout, factories and initialisation compute each entry from the key and the entry's global
position, which makes values independent of the layout; other ops seed torch's own generator with the key and the
number of their shard. Every rank makes the same draws, so generators that agree stay in agreement.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from shardplan.comm.agreement import all_gather_ints, broadcast_object, digest
from shardplan.comm.job import Job
from shardplan.layout.mesh import Coordinate
from shardplan.layout.signatures import Choice, Split

# SplitMix64 (Steele, Lea and Flood, "Fast splittable pseudorandom number generators", 2014), as signed integers.
GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 1))
_MASK = (1 << 64) - 1


def own_key(generator: torch.Generator | None = None) -> int:
    """The key that this rank would propose."""
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu"))


def next_key(job: Job, generator: torch.Generator | None = None) -> int:
    """Rank 0's key."""
    return all_gather_ints(job, [own_key(generator)], "a random op")[0][0]


def seed_for(key: int, *numbers: int) -> int:
    """A seed that is unrelated to those for other `numbers`."""
    for number in numbers:
        key = (key + (number + 1) * GAMMA) & _MASK
        for shift, multiplier in ROUNDS:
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
    sources = [_Source(each.get_state, each.set_state) for each in generators]
    return [*sources, _PYTHON, _NUMPY] if python else sources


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
    job: Job,
    generators: Sequence[torch.Generator],
    python: bool = False,
    digests: Sequence[Sequence[int]] | None = None,
) -> Iterator[None]:
    """For the block, every rank draws what rank 0 does. `digests` are all ranks' `state_digests`, if they are known.

    Generators that agree are left alone, so that they still agree afterwards.
    """
    if digests is None:
        digests = all_gather_ints(job, state_digests(generators, python), "a random op")
    kinds = _sources(generators, python=False), [_PYTHON], [_NUMPY]
    differing = [len(set(column)) > 1 for column in zip(*digests, strict=True)]
    sources = [source for kind, differs in zip(kinds, differing, strict=True) if differs for source in kind]
    with _restoring(sources if job.rank else []):
        states = broadcast_object(job, [source.get() for source in sources]) if sources else []
        for source, state in zip(sources, states, strict=True):
            source.put(state)
        yield


def take_first_ranks_state(job: Job, generators: Sequence[torch.Generator]) -> None:
    """For good, and with Python's and NumPy's."""
    sources = _sources(generators, python=True)
    for source, state in zip(sources, broadcast_object(job, [each.get() for each in sources]), strict=True):
        source.put(state)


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
