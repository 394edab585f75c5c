"""number_count equals a bincount of the ids in range."""

import random

import pytest
import torch
from support.kernels import each_backend, strided_like

import shardplan as sp


def test_the_worked_example():
    assert sp.number_count(torch.tensor([[0, 2], [0, 2]]), 6).tolist() == [2, 0, 2, 0, 0, 0]


@each_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_equals_bincount(backend, dtype):
    chance, info = random.Random(0), torch.iinfo(dtype)
    shapes = [(), (0, 3), (1,), (2501,), (3, 1500), (37, 19), (3, 5, 7), (2, 3, 2, 9)]
    for upper_range in (1, 8, 255, 5000, 10_000):
        for shape in shapes * (1 if backend.name == "interpreter" else 5):
            ids = (torch.rand(shape) ** chance.choice([1, 9]) * (upper_range + 2)).to(dtype) - 1
            ids[torch.rand(shape) < 0.1] = chance.choice([info.min, info.max, info.max // 2 + 1])
            given = strided_like(ids.to(backend.device), chance)
            counts = sp.number_count(given, upper_range)
            assert counts.dtype == dtype and torch.equal(given.cpu(), ids)
            assert counts.tolist() == ids[(ids >= 0) & (ids < upper_range)].bincount(minlength=upper_range).tolist()
    if backend.name == "cpu":  # By the number of tables, and whether ids are paired.
        assert {each.constants[1:] for each in backend.launches} == {(8, True), (8, False), (1, False), (0, False)}
        assert {1, 3} <= {each.threads for each in backend.launches}
    else:  # One row and several; with bins and without.
        assert len({(each[-3], each[-2] > 0) for each in backend.launches}) == 4


def test_extra_memory_does_not_grow_with_the_input():
    def allocated(size):
        ids = torch.zeros(size, 6, dtype=torch.int64)[:, ::2].T
        with torch.profiler.profile(profile_memory=True) as profile:
            assert sp.number_count(ids, 64)[0] == 3 * size
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert 0 < allocated(1 << 18) == allocated(1 << 20)


@pytest.mark.parametrize(
    ("numbers", "upper_range", "message"),
    [
        (torch.zeros(3), 4, "int32 or int64, not torch.float32"),
        ([1, 2], 4, "not list"),
        *((torch.zeros(3).long(), bad, "upper_range must be an integer from 1") for bad in (0, -1, 2.0, 1 << 40, None)),
    ],
)
def test_bad_input_is_explained(numbers, upper_range, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.number_count(numbers, upper_range)
