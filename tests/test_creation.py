"""Factories make only this rank's shard, and random ones don't depend on the layout."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.compare import rank, whole_mesh
from support.shards import assert_holds, own_part

import shardplan as sp
from shardplan import B, Mesh, P, S
from shardplan.comm.job import Job

DENSE_DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype) and "q" not in str(each)}, key=str
)


def make_empty():
    with mock.patch.object(Job, "group", side_effect=AssertionError("it communicates")):
        for dtype in DENSE_DTYPES:
            for sbp, local in [
                (S(0), ([2, 2, 1][rank()], 2)),
                (S(1), (5, [1, 1, 0][rank()])),
                (B, (5, 2)),
                (P, (5, 2)),
            ]:
                x = sp.empty((5, 2), mesh=Mesh(3), sbp=sbp, dtype=dtype)
                assert (x.shape, x.dtype, x.sbp, x.mesh) == ((5, 2), dtype, (sbp,), Mesh(3))
                assert x.to_local().shape == local
                assert x.to_local().untyped_storage().nbytes() == local[0] * local[1] * dtype.itemsize
        like = sp.empty_like(x, sbp=S(0), dtype=torch.int8)
        assert (like.shape, like.sbp, like.dtype, sp.empty_like(x).sbp) == ((5, 2), (S(0),), torch.int8, (P,))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_empty_allocates_only_this_ranks_part(ranks):
    ranks(3).run(make_empty)


def memory_field(name):
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith(name))
    return int(line.split()[1]) * 1024


def make_a_huge_one():
    before = memory_field("VmRSS")
    x = sp.empty((2**16, 2**15), mesh=Mesh(2), sbp=S(0))
    assert (x.nbytes, x.to_local().nbytes) == (8 * 2**30, 4 * 2**30)
    return memory_field("VmRSS") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_eight_gib_of_empty_touch_no_memory(ranks):
    assert max(ranks(2).run(make_a_huge_one)) < 10 * 2**20


def fill():
    for layout in [(S(0), P), (P, P), (B, S(1)), (S(0), S(0))]:
        placement = {"mesh": Mesh((2, 2)), "sbp": layout}
        assert_holds(sp.zeros((3, 2), **placement), torch.zeros(3, 2))
        assert_holds(sp.ones((3, 2), dtype=torch.int8, **placement), torch.ones(3, 2, dtype=torch.int8))
        for value in (2.5, 7, True, 1j):
            assert_holds(sp.full((3, 2), value, **placement), torch.full((3, 2), value))
    assert sp.full((), 3, mesh=Mesh(4), sbp=P).to_local() == (3 if rank() == 0 else 0)


def test_constant_fills(ranks):
    ranks(4).run(fill)


def draw(factory, dtype):
    layouts = [(whole_mesh(), sbp) for sbp in (S(0), S(1), S(1, outer=2, inner=4), B, P)]
    layouts += [(Mesh((2, 2)), sbp) for sbp in ((S(1), S(1)), (P, S(0)))] * (whole_mesh().size == 4)
    drawn = []
    for mesh, sbp in layouts:
        torch.manual_seed(7 + rank())  # Only rank 0's seed counts.
        drawn.append(sp.gather(factory((2, 64), mesh=mesh, sbp=sbp, dtype=dtype)))
    assert not torch.equal(sp.gather(factory((2, 64), mesh=mesh, sbp=sbp, dtype=dtype)), drawn[0])
    return drawn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=str)
@pytest.mark.parametrize("factory", [sp.rand, sp.randn])
def test_random_values_do_not_depend_on_the_layout(ranks, factory, dtype):
    first, *others = (x for size in (1, 2, 4) for each in ranks(size).run(draw, factory, dtype) for x in each)
    assert all(torch.equal(x, first) for x in others)
    assert not torch.equal(first[0], first[1])


def test_random_values_have_their_distribution():
    torch.manual_seed(0)
    uniform, normal = (sp.gather(each((400, 500), mesh=Mesh(1), sbp=B)).double() for each in (sp.rand, sp.randn))
    grid = torch.arange(200_000) / 200_000
    for chances in (uniform, torch.special.ndtr(normal)):
        assert (chances.flatten().sort().values - grid).abs().max() < 0.0044  # Kolmogorov–Smirnov at 0.1%
        for a, b in ((chances[1:], chances[:-1]), (chances[:, 1:], chances[:, :-1])):
            assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.01
    assert sp.gather(sp.rand(10_000, mesh=Mesh(1), sbp=B, dtype=torch.bfloat16)).max() < 1


def draw_a_part():
    with torch.profiler.profile(profile_memory=True) as profile:
        x = sp.randn((1024, 2048), mesh=Mesh(2), sbp=S(1))
    assert max(event.self_cpu_memory_usage for event in profile.events()) == x.nbytes // 2
    assert torch.equal(x.to_local(), own_part(sp.gather(x), x.sbp, x.mesh))


def test_no_rank_makes_the_whole_random_tensor(ranks):
    ranks(2).run(draw_a_part)


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype)


BAD_INPUT = {
    "dim": (lambda: sp.empty((2, 3), mesh=Mesh(2), sbp=S(2)), r"sbp has S\(2\).*out of range.*Split a dim from 0 to 1"),
    "scalar": (lambda: sp.zeros((), mesh=Mesh(2), sbp=S(0)), "use B or P"),
    "too few": (lambda: sp.ones(4, mesh=Mesh((1, 2)), sbp=B), "has 1 SBP.*2 axis.*one SBP for each axis"),
    "too many": (lambda: sp.ones(4, mesh=Mesh(2), sbp=B).to_global((B, B)), "has 2 SBP.*1 axis"),
    "no sbp": (lambda: sp.rand(4, mesh=Mesh(2), sbp="B"), r"sbp must be S\(dim\), B or P"),
    "blocks": (lambda: sp.ones(5, mesh=Mesh(2), sbp=S(0, inner=2)), "not a positive multiple of outer × inner = 2"),
    "shape": (lambda: sp.empty((2, -1), mesh=Mesh(2), sbp=B), "shape must be"),
    "dtype": (lambda: sp.randn(4, mesh=Mesh(2), sbp=B, dtype=torch.int32), "floating-point or complex dtype"),
    "no mesh": (lambda: sp.empty(4, mesh=2, sbp=B), "mesh must be a Mesh"),
    "ranks": (lambda: sp.empty(4, mesh=Mesh(3), sbp=B), r"Mesh\(3\) has 3 rank.*this job has 2.*torchrun"),
    "mixed meshes": (
        lambda: sp.ones(4, mesh=Mesh((2, 1)), sbp=(B, B)) + sp.ones(4, mesh=Mesh((1, 2)), sbp=(B, B)),
        r"Mesh\(\(2, 1\)\) and Mesh\(\(1, 2\)\).*to_global",
    ),
    "part's dtype": (
        lambda: sp.from_local(ones(2, dtype=[torch.float32, torch.int64][rank()]), mesh=Mesh(2), sbp=S(0)),
        "dtype of part: torch.float32 on rank 0; torch.int64 on rank 1. Pass",
    ),
    "part's shape": (
        lambda: sp.from_local(ones(2, 3 + rank()), mesh=Mesh(2), sbp=S(0)),
        r"shapes of part.*\(2, 3\), \(2, 4\).*on dim 1.*pad the parts",
    ),
    "part's dims": (lambda: sp.from_local(ones(*[2] * (1 + rank())), mesh=Mesh(2), sbp=S(0)), "number of dims of part"),
    "stated shape": (
        lambda: sp.from_local(ones(2), mesh=Mesh(2), sbp=S(0), shape=(5,)),
        r"shape=\(5,\).*join to \(4,\)",
    ),
    "one rank's part": (lambda: sp.from_local([ones(2), None][rank()], mesh=Mesh(2), sbp=B), "On rank 1: part must be"),
    "whole's shape": (lambda: sp.distribute(ones(2 + rank()), mesh=Mesh(2), sbp=B), "shape of whole.*from_local"),
}


def refuse(case):
    attempt, message = BAD_INPUT[case]
    with pytest.raises(sp.ShardplanError, match=message) as caught:
        attempt()
    assert sp.ones(3, mesh=Mesh(2), sbp=S(0)).sum().item() == 3
    return str(caught.value)


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_error_on_every_rank(ranks, case):
    first, second = ranks(2).run(refuse, case)
    assert first == second
