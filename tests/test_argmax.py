"""argmax and argmin equal torch's, exactly, in every scheme."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.compare import assert_near, pair, whole_mesh
from support.kernels import each_backend, strided_like, threads
from support.shards import scatter

import shardplan as sp
from shardplan import B, P, S
from shardplan.kernels.argmax.op import DTYPES

BOTH = [(sp.argmax, torch.argmax), (sp.argmin, torch.argmin)]


def awkward(shape, dtype, chance):
    """Few distinct values, so that there are ties, and now and then the extremes of the dtype."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        rare = [math.nan, -math.nan, math.inf, -math.inf, info.max, info.min, info.tiny / 4]
        common = chance.choice([[0.0, -0.0], [0.0, -0.0, -1.0], [-math.inf], [math.inf], [-2.5, 1.0, 1.5]])
    else:
        info = torch.iinfo(dtype)
        rare, common = [info.max, info.min, info.max - 1, info.min + 1], chance.choice([[1, 2], [info.min], [info.max]])
    x = torch.tensor(common, dtype=dtype)[torch.randint(len(common), shape)]
    if chance.random() < 0.4:
        x = (torch.randn(shape) * 30).to(torch.int64 if dtype == torch.uint8 else dtype).to(dtype)
    for value in chance.sample(rare, chance.randrange(4)):
        x[torch.rand(shape) < chance.choice([0.002, 0.05])] = value
    return x


def check(x, dim, keepdim=False, dtype=torch.int64):
    for ours, theirs in BOTH:
        got = ours(x, dim, keepdim, dtype)
        assert got.dtype == dtype and got.is_contiguous()
        assert torch.equal(got.cpu().long(), theirs(x.cpu(), dim, keepdim)), (ours, x.shape, x.stride(), dim)


def test_the_worked_example():
    x = torch.tensor([[5, 8, 9, 5], [0, 0, 1, 7], [6, 9, 2, 4]])
    assert [sp.argmax(x, dim).tolist() for dim in (None, 0, -1)] == [2, [2, 2, 0, 1], [2, 3, 1]]
    assert [sp.argmin(x, dim).tolist() for dim in (None, 0, -1)] == [4, [1, 1, 1, 2], [0, 0, 2]]


CPU_SCHEMES = [
    ((37, 19), 1, ["short_rows"]),
    ((9, 301), 1, ["long_rows"]),
    ((7, 11, 37), 1, ["columns"]),
    ((3, 3, 2101), 1, ["columns"]),
    ((1201,), 0, ["long_rows", "join_parts"]),
    ((150, 37), 0, ["columns", "join_parts"]),
]
# For each launch: whether it reads along rows, and its stage.
GPU_SCHEMES = [
    ((9, 19), 1, [(True, 0)]),
    ((2, 301), 1, [(True, 0)]),
    ((2, 11, 37), 1, [(False, 0)]),
    ((5001,), 0, [(True, 1), (True, 2)]),
    ((1100, 3), 0, [(False, 1), (False, 2)]),
]


@each_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_scheme_equals_torch(backend, dtype, monkeypatch):
    chance, on_cpu = random.Random(0), backend.name == "cpu"
    if on_cpu:
        monkeypatch.setattr("shardplan.kernels.argmax.cpu._STREAM_BYTES", 1 << 8)
    else:
        monkeypatch.setattr("shardplan.kernels.argmax.gpu._TILE_BYTES", 1024)
        monkeypatch.setattr("shardplan.kernels.argmax.gpu._TILES_A_PART", 2)
    for shape, dim, expected in CPU_SCHEMES if on_cpu else GPU_SCHEMES:
        for _ in range(1 if backend.name == "interpreter" else 25):
            backend.launches.clear()
            check(awkward(shape, dtype, chance).to(backend.device), dim)
            assert [each.name if on_cpu else (each[11], each[-1]) for each in backend.launches] == expected * 2


@each_backend
def test_any_sizes_and_strides(backend):
    chance = random.Random(1)
    for _ in range(12 if backend.name == "interpreter" else 120):
        shape = [chance.choice([1, 2, 3, 7, 16, 33, 65, 130]) for _ in range(chance.randint(1, 3))]
        if backend.name != "interpreter" or math.prod(shape) < 5000:
            x = strided_like(awkward(shape, torch.float32, chance).to(backend.device), chance)
            dim = chance.choice([None, *range(-len(shape), len(shape))])
            check(x, dim, chance.random() < 0.5, chance.choice([torch.int32, torch.int64]))
    for dim in (None, 0, 1):
        check(torch.randn(1, 19, device=backend.device).expand(7, 19), dim)
    check(torch.tensor(3.0, device=backend.device), -1, True)
    check(torch.empty(0, 3, device=backend.device), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sp.argmax(x, 2), "dim=2 .* from -2 to 1"),
        (lambda x: sp.argmin(x, 0.0), "dim=0.0"),
        (lambda x: sp.argmax(x, dtype=torch.int16), "must be torch.int64 or torch.int32"),
        (lambda x: sp.argmax(x.bool()), "does not take torch.bool"),
        (lambda x: sp.argmax(x[:0], 0), "over no entries"),
        (lambda x: sp.argmax(x.tolist()), "takes a dense tensor"),
        (lambda x: sp.argmax(x[0, 0].expand(1 << 32), dtype=torch.int32), "does not fit int32"),
        (lambda x: torch.ops.shardplan.argmin(x, -3), "dim=-3"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(sp.ShardplanError, match=message):
        call(torch.zeros(3, 4))


class Scores(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        x = torch.from_numpy(torch.arange(1 << 14).numpy().repeat(32))
        torch.set_num_threads(2)  # As some scripts do, though OpenMP's threads did not survive the fork.
        return sp.argmax(x)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_safe_from_several_threads_and_in_forked_workers():
    xs = [torch.randn(300, 1000 + each) for each in range(4)] * 5
    with threads(2), ThreadPoolExecutor(4) as pool:
        for x, got in zip(xs, pool.map(lambda x: sp.argmax(x, 1), xs), strict=True):
            assert torch.equal(got, x.argmax(1))
        sp.argmax(xs[0])
        loader = torch.utils.data.DataLoader(Scores(), num_workers=1, timeout=60, multiprocessing_context="fork")
        assert [int(each) for each in loader] == [(1 << 19) - 32] * 2
        assert torch.get_num_threads() == 2


def on_split_tensors(shape):
    mesh, chance = sp.Mesh(shape), random.Random(0)
    found = sp.distribute(torch.tensor([0, 7, 1, 7, 2]), mesh=mesh, sbp=(S(0),) * mesh.ndim).argmax()
    assert (found.item(), found.sbp) == (1, (B,) * mesh.ndim)
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        for dim in (None, 0, 1):
            whole = awkward((2, 7), dtype, chance)
            x = scatter(whole, tuple(chance.choice([S(0), S(1)]) for _ in shape), mesh)
            for ours, theirs in BOTH:
                assert torch.equal(sp.gather(ours(x, dim, True, torch.int32)), theirs(whole, dim, True).int())
                assert torch.equal(sp.gather(theirs(x, dim)), theirs(whole, dim))
    counts = sp.number_count(scatter(torch.tensor([[0, 2], [0, 2]]), (S(0),) * mesh.ndim, mesh), 6)
    assert (counts.tolist(), counts.sbp) == ([2, 0, 2, 0, 0, 0], (P,) * mesh.ndim)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_on_split_tensors(ranks, shape):
    ranks(math.prod(shape)).run(on_split_tensors, shape)


def in_a_plan():
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    x = torch.randn(3, 4)
    parallel, plain = pair(Greedy(4, 3001), x, mesh=whole_mesh(), pins={"*": S(0)})
    assert dict(sp.plan_of(parallel).conversions) == {"exchange inside an op": 1}
    with torch.profiler.profile() as profile:
        got = parallel(x)
    assert "shardplan::argmax" in {event.name for event in profile.events()}
    assert_near(got, plain(x))


def test_a_plan_runs_the_kernel_and_exchanges_only_pairs(ranks):
    ranks(2).run(in_a_plan)
