"""Meshes, balanced splits and the prices of conversions. None of this needs a rank."""

import itertools
import pickle

import pytest

import shardplan as sp
from shardplan import B, Mesh, P, S
from shardplan.layout.routes import route
from shardplan.layout.shards import local_shape


@pytest.mark.parametrize(
    ("size", "mesh", "parts"),
    [(10, (4,), [3, 3, 2, 2]), (5, (4,), [2, 1, 1, 1]), (2, (3,), [1, 1, 0]), (6, (2, 2), [2, 1, 2, 1])],
)
def test_splits_are_balanced(size, mesh, parts):
    mesh = Mesh(mesh)
    shapes = [local_shape((size,), (S(0),) * mesh.ndim, mesh, mesh.coordinate(rank)) for rank in range(mesh.size)]
    assert shapes == [(part,) for part in parts]


def test_outer_and_inner_keep_blocks_whole():
    shapes = [local_shape((3 * 3 * 8,), (S(0, outer=3, inner=8),), Mesh(2), (rank,)) for rank in range(2)]
    assert shapes == [(3 * 2 * 8,), (3 * 1 * 8,)]


@pytest.mark.parametrize(
    ("source", "target", "kind", "total"),
    [
        (B, S(0), "slice", 0),
        (B, P, "pad", 0),
        (S(0), P, "pad", 0),
        (S(0), S(1), "all-to-all", 49_152),
        (S(0), B, "all-gather", 196_608),
        (P, S(1), "reduce-scatter", 196_608),
        (P, B, "all-reduce", 393_216),
    ],
    ids=str,
)
def test_priced_bytes(source, target, kind, total):
    (step,) = route((128, 128), 4, (source,), (target,), Mesh(4)).steps
    assert (step.kind.value, 4 * step.sent) == (kind, total)


def test_no_detour_beats_a_route():
    layouts, mesh = list(itertools.product([B, S(0), S(1), P], repeat=2)), Mesh((2, 4))
    times = {(a, b): route((512, 512), 4, a, b, mesh).time for a in layouts for b in layouts}
    for a, via, b in itertools.product(layouts, repeat=3):
        if P not in via:
            assert times[a, b] <= times[a, via] + times[via, b] + 1e-12, (a, via, b)


def test_a_sum_between_machines_is_taken_on_split_data():
    machine = sp.Machine(ranks_per_machine=4, local_bandwidth=100e9, remote_bandwidth=1e9)
    steps = route((4096, 4096), 4, (P, P), (B, B), Mesh((2, 4)), machine).steps
    assert sum(step.sent for step in steps if step.axis == 0) == 4096 * 4096 * 4 / 4


def test_links_are_priced_by_axis():
    machine = sp.Machine(ranks_per_machine=4)
    local, remote = (machine.local_latency, machine.local_bandwidth), (machine.remote_latency, machine.remote_bandwidth)
    assert [machine.link(Mesh((2, 2, 2)), axis) for axis in range(3)] == [remote, local, local]
    assert machine.link(Mesh(8), 0) == remote


def test_meshes_and_sbps_are_values():
    assert Mesh(4) == Mesh((4,)) != Mesh((2, 2))
    assert pickle.loads(pickle.dumps((S(1, 3), B, P))) == (S(1, outer=3), B, P)
    assert repr((Mesh((2, 2)), S(1, inner=64), B)) == "(Mesh((2, 2)), S(1, inner=64), B)"


@pytest.mark.parametrize(
    "make", [lambda: Mesh(0), lambda: Mesh(()), lambda: Mesh(2.0), lambda: S(0, 0), lambda: S("0")]
)
def test_bad_meshes_and_sbps_are_refused(make):
    with pytest.raises(sp.ShardplanError, match="positive integers"):
        make()
