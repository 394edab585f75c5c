"""How a planned step communicates, and what it does about misuse of its autograd node."""

from unittest import mock

import pytest
import torch
from support import models
from support.compare import SLOW_CORES, assert_same_gradients, loss_of, pair
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardplan as sp
from shardplan.comm import transfers


def events_of_a_backward(width):
    """In order: each matmul, and each start and finish of a collective, with how many tensors it carries."""
    model, x = nn.Sequential(*(nn.Linear(width, width) for _ in range(6))), torch.randn(4, width)
    loss = loss_of(pair(model, x, strategy="data")[0](x))
    events, start = [], transfers.start

    def starting(job_mesh, steps, *rest):
        events.append(f"start {len(steps)}")
        finish = start(job_mesh, steps, *rest)
        return lambda: (events.append("finish"), finish())[1]

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            events.extend(["mm"] * (op is torch.ops.aten.mm.default))
            return op(*args, **kwargs or {})

    with mock.patch.object(transfers, "start", starting), Matmuls():
        loss.backward()
    return events


def test_small_gradients_travel_as_one_message(ranks):
    events = ranks(2).run(events_of_a_backward, 8)[0]
    assert [each for each in events if "start" in each] == ["start 12"]


def test_large_gradients_travel_while_matmuls_run(ranks):
    events = ranks(2).run(events_of_a_backward, 1024)[0]
    assert "mm" in events[events.index("start 1") : events.index("finish")]


def misuse():
    model, x = models.mlp()
    parallel, plain = pair(model, x, strategy="tensor")
    for each in (parallel, plain):
        loss = loss_of(each(x))
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(parallel, plain)

    y = parallel(x)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.sum().backward()
    y = parallel(x)
    parallel[2].weight.detach().zero_()
    with pytest.raises(sp.ShardplanError, match=r"parameter 2\.weight.*modified by an inplace operation"):
        y.sum().backward()


def test_a_step_is_as_strict_as_autograd(ranks):
    ranks(2).run(misuse)


class InfiniteScale(nn.Linear):
    def forward(self, x, scale):
        return (-super().forward(x).sum() * scale).exp()


def scale_a_sum_by_infinity():
    """Rank 1's term of the sum is 0."""
    model, batch = InfiniteScale(1, 1, bias=False), (torch.tensor([[1.0], [0.0]]), torch.tensor(torch.inf))
    nn.init.ones_(model.weight)
    return sp.parallelize(model, batch, strategy="data", machine=SLOW_CORES)(*batch).item()


def test_terms_are_summed_before_they_meet_a_number_that_may_be_infinite(ranks):
    assert ranks(2).run(scale_a_sum_by_infinity) == [0.0, 0.0]
