"""What ranks take to be equal without asking is compared later, and a difference stops them all."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.compare import SLOW_CORES, assert_same_step, each_strategy, pair, rank, whole_mesh
from torch import nn

import shardplan as sp
from shardplan import B, S
from shardplan.comm import assumptions
from shardplan.comm.checksums import checksum
from shardplan.comm.group import Group


def classifier(strategy):
    x = torch.randn(8, 6)
    return *pair(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), x, strategy=strategy), x


def labels_that_differ(strategy):
    model, plain, x = classifier(strategy)
    y = torch.arange(8) % 4
    with pytest.raises(sp.ShardplanError, match=r"plain tensor in aten.nll_loss_forward.*cross_entropy.*join"):
        F.cross_entropy(model(x), y.roll(rank())).backward()
    assert all(p.grad is None for p in model.parameters())
    assert_same_step(model, plain, x, lambda logits: F.cross_entropy(logits, y))


@each_strategy
def test_labels_that_differ_stop_the_backward(ranks, strategy):
    ranks(2).run(labels_that_differ, strategy)


def scale_that_differs():
    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    model = sp.parallelize(Loss(6, 4), x := torch.randn(8, 6), strategy="data", machine=SLOW_CORES)
    with pytest.raises(sp.ShardplanError, match="disagree on a plain tensor in the gradient"):
        (model(x) * (1 + rank())).backward()


def test_a_plain_loss_must_be_scaled_alike(ranks):
    ranks(2).run(scale_that_differs)


MEETINGS = {
    "in the forward alone": lambda w, y: (w + y).square().sum(),
    "in a list": lambda w, y: torch.cat([w, y]).square().sum(),
    "in place": lambda w, y: w.clone().sub_(y).square().sum(),
    "copied in": lambda w, y: (w * torch.empty_like(w).copy_(y)).sum(),
    "as an index": lambda w, y: w[y.long()].sum(),
    "without a rule": lambda w, y: torch.cdist(w[None], y[None]).sum(),
    "in a foreach op": lambda w, y: torch._foreach_add([w], [y])[0].square().sum(),
    "after gather": lambda w, y: (sp.gather(w) * y).sum(),
    "as the target": lambda w, y: y.add_(w).square().sum(),
    "in one rank's backward": lambda w, y: (w * y[0] if y[0] else w).sum(),
}


def meet_op_by_op():
    for meet in MEETINGS.values():
        w = sp.distribute(torch.arange(6.0), mesh=whole_mesh(), sbp=S(0)).requires_grad_()
        plain, y = torch.arange(6.0, requires_grad=True), torch.tensor([0.0, 1, 2, 3, 5, 5])
        for each in (w, plain):
            meet(each, y.clone()).backward()
        torch.testing.assert_close(sp.gather(w.grad), plain.grad)
        with pytest.raises(sp.ShardplanError, match=r"disagree on a plain tensor.* on rank 2"):
            meet(w, y.flip(0) if rank() == 2 else y).backward()


def test_op_by_op_a_plain_tensor_that_differs_stops_the_backward(ranks):
    ranks(3).run(meet_op_by_op)


def differ_harmlessly():
    model, plain, x = classifier("replicate")
    logits = model(x).detach()
    if rank() == 0:
        assert (logits.argmax(1) == plain(x).argmax(1)).all()
    own = torch.full((8, 4), float(rank()))
    own[torch.arange(4)] = logits[:4].to_global(S(0))
    own += logits.to_global(S(0))
    torch.testing.assert_close(own, torch.cat([2 * plain(x)[:4], plain(x)[4:] + rank()]))
    own.copy_(logits)
    assert_same_step(model, plain, x)


def test_a_ranks_own_metric_and_own_buffers_may_differ(ranks):
    ranks(2).run(differ_harmlessly)


def count_checks():
    """One for the call, one for its segment and one for the backward."""
    random.seed(0)
    np.random.seed(0)
    model, _, x = classifier("data")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with mock.patch.object(Group, "numbers", autospec=True, side_effect=Group.numbers) as checks:
            F.cross_entropy(model(x), torch.arange(8) % 4).backward()
            optimizer.step()
    return checks.call_count


def test_a_planned_step_sends_no_message_for_its_plain_tensors(ranks):
    assert ranks(2).run(count_checks) == [3, 3]


def differ_after_many():
    w = sp.ones(2, mesh=whole_mesh(), sbp=B).requires_grad_()
    with mock.patch.object(assumptions, "_MOST", 4), pytest.raises(sp.ShardplanError, match="later plain tensors"):
        sum(w + torch.tensor(rank() * (step == 6)) for step in range(9)).sum().backward()


def test_a_difference_is_not_forgotten_in_a_long_list(ranks):
    ranks(2).run(differ_after_many)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64], ids=str)
@pytest.mark.parametrize("size", [12, 100_002])
def test_a_checksum_follows_the_values_and_not_the_memory(size, dtype):
    x = (torch.arange(size) % 97).to(dtype)
    swapped, negated = x.clone(), x.clone()
    swapped[[1, 2]], negated[[1, 3]] = x[[2, 1]], -x[[1, 3]]
    assert len({checksum(each) for each in (x, -x, x.flip(0), swapped, negated)}) == 5
    assert checksum(torch.cat([x[:1], x])[1:]) == checksum(x.view(2, -1).T.contiguous().T) == checksum(x)


def update_by_hand(mesh, pins, drifting):
    x = torch.randn(8, 6)
    model = sp.parallelize(nn.Linear(6, 4), x, strategy="data", mesh=sp.Mesh(mesh), pins=pins, machine=SLOW_CORES)
    lr = 0.02 if drifting and rank() == 1 else 0.01
    error = pytest.raises(sp.ShardplanError, match=r"replicas of weight on ranks \d, \d have drifted")
    with error if drifting else contextlib.nullcontext():
        for _ in range(100):
            model.zero_grad()
            model(x).square().mean().backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= lr * p.grad


@pytest.mark.parametrize("drifting", [False, True])
@pytest.mark.parametrize(("size", "mesh", "pins"), [(2, 2, {}), (4, (2, 2), {"weight": (B, S(0))})], ids=["B", "BS"])
def test_replicas_that_drift_stop_within_100_steps(ranks, size, mesh, pins, drifting):
    ranks(size).run(update_by_hand, mesh, pins, drifting)


def step_at_two_rates(strategy):
    model, _, x = classifier(strategy)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=(0.1, 0.2)[rank()]).step()
    with pytest.raises(sp.ShardplanError, match=r"settings of SGD.*lr=0.1.* on rank 0; lr=0.2.* on rank 1"):
        model(x)


@each_strategy
def test_an_optimizers_settings_are_compared_at_the_next_call(ranks, strategy):
    ranks(2).run(step_at_two_rates, strategy)
