"""The routing ops, on the worked examples and against plain loops."""

import random

import pytest
import torch
import torch.distributed as dist
from support.compare import rank
from support.kernels import each_device

import shardplan as sp
from shardplan import moe

t = torch.tensor


def test_the_worked_examples():
    assert moe.assign_pos(t([[0, 2], [0, 2]]), t([2, 2, 4, 4])).tolist() == [0, 2, 1, 3]
    assert moe.limit_by_capacity(t([1, 2, 2, 8, 3, 6]), t([5, 5, 5]), 2).tolist() == [1, 2, 2, 4, 3, 3]
    pruned = moe.prune_gate_by_capacity(t([1, 3, 3, 3, 3, 2, 1, 1]), t([0, 3, 1, 3, 0, 0, 0, 0]))
    assert pruned.tolist() == [1, 3, 3, 3, -1, 2, 1, 1]
    routed = moe.random_routing(t([[0, 1], [2, 3]]), t([[0.75, 0.25], [0.75, 0.25]]), t([0.5, 0.6]))
    assert routed.tolist() == [[0, 1], [2, -1]]


@each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_against_loops(device, dtype):
    chance = random.Random(0)
    for experts, count in [(1, 0), (1, 6), (5, 40), (256, 900), (300, 70)]:
        ids = [chance.choice([-1, experts, experts + 9, *chance.choices(range(experts), k=9)]) for _ in range(count)]
        quota = [chance.randrange(4) for _ in range(experts)]
        given, limits = t(ids, dtype=dtype, device=device).view(-1, 2), t(quota, dtype=dtype, device=device)
        positions = moe.assign_pos(given, sp.number_count(given, experts).cumsum(0))
        assert positions.tolist() == [at for e in range(experts) for at in range(count) if ids[at] == e]
        pruned = moe.prune_gate_by_capacity(given, limits)
        assert (pruned.shape, pruned.dtype) == (given.shape, dtype)
        assert pruned.flatten().tolist() == [
            e if 0 <= e < experts and ids[:at].count(e) < quota[e] else -1 for at, e in enumerate(ids)
        ]
        wishes, left, granted = [chance.randrange(3) for _ in range(3 * experts)], list(quota), []
        for at, wish in enumerate(wishes):
            granted.append(min(wish, left[at % experts]))
            left[at % experts] -= granted[-1]
        limited = moe.limit_by_capacity(t(wishes, dtype=dtype, device=device), limits, 3)
        assert (limited.tolist(), limited.dtype) == (granted, dtype)
        assert (given.flatten().tolist(), limits.tolist()) == (ids, quota)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moe.assign_pos(t([0, 1, 1]), t([1, 9])), r"cum_count\[1\] is 9, but 3 ids"),
        (lambda: moe.assign_pos(t([0.0]), t([1])), "ids must be .* int32 or int64"),
        (lambda: moe.limit_by_capacity(t([1, 2, 3]), t([5, 5]), 2), "has 3 entries, but needs one for each"),
        (lambda: moe.prune_gate_by_capacity(t([0]), t([[1]])), "must be a vector"),
        (lambda: moe.random_routing(t([[0, 1, 2]]), t([[0.1, 0.2, 0.7]]), t([0.5])), r"\(N, 2\), \(N, 2\) and \(N,\)"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(sp.ShardplanError, match=message):
        call()


ROWS = torch.arange(1.0, 11).view(5, 2)
COUNTS = [[2, 1, 1, 1], [1, 1, 2, 1]]
SCATTERED = [[[1, 2], [3, 4], [1, 2], [5, 6], [3, 4]], [[7, 8], [5, 6], [7, 8], [9, 10], [9, 10]]]


def scatter_and_gather(me, group):
    x, counts = ROWS.clone().requires_grad_(), t(COUNTS[me])
    there = moe.global_scatter(x, counts, counts, group)
    assert there.tolist() == SCATTERED[me]
    back = moe.global_gather(there.square(), counts, counts, group)
    assert torch.equal(back, ROWS.square())
    back.backward(ROWS + me)
    assert torch.equal(x.grad, 2 * ROWS * (ROWS + me))


def on_two_ranks():
    scatter_and_gather(rank(), None)
    # Rank 0 has no tokens, and rank 1's experts get none.
    x = ROWS.clone().requires_grad_() if rank() else torch.empty(0, 2)
    counts = [t([0, 0]), t([0, 5])] if rank() == 0 else [t([5, 0]), t([0, 0])]
    moe.global_gather(3 * moe.global_scatter(x, *counts), *counts).sum().backward()
    assert rank() == 0 or torch.equal(x.grad, torch.full((5, 2), 3.0))

    counts = t(COUNTS[rank()])
    for arguments, message in [
        ((ROWS[rank() :], counts, counts), "4 rows on rank 1, but its local_count sums to 5"),
        ((ROWS, counts, counts + rank()), "local_count on rank 0 has 1 rows for expert 0 of rank 1, .* expects 2"),
        ((ROWS[:, rank() :], counts, counts), "rows of one shape"),
        ((ROWS, counts - 2 * rank(), counts), "bad arguments on rank 1"),
        ((ROWS, counts[:3], counts[:3]), "expert slots for each of the 2 rank"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            moe.global_scatter(*arguments)
    scatter_and_gather(rank(), dist.group.WORLD)


def test_scatter_and_gather(ranks):
    ranks(2).run(on_two_ranks)


def in_a_group():
    group = dist.new_group([0, 2])
    if rank() != 1:
        scatter_and_gather(rank() // 2, group)


def test_scatter_and_gather_among_some_ranks(new_ranks):
    new_ranks(3).run(in_a_group)  # A job that has been passed a group can no longer connect again.


def test_scatter_in_one_process():
    assert torch.equal(moe.global_scatter(ROWS, t([2, 0, 3]), t([2, 0, 3])), ROWS)
