"""The terms of a half-precision sum are added in float32."""

import pytest
import torch
import torch.distributed as dist
from support.compare import SLOW_CORES, rank, whole_mesh
from torch import nn

import shardplan as sp
from shardplan import B, P, S


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(x) + super().forward(x)


def split(x):
    return sp.distribute(x, mesh=whole_mesh(), sbp=S(0))


def sum_rows_under_autocast(strategy, planned_under_autocast):
    """bfloat16 holds 256 and 1, and rounds their sum to 256."""
    cases = [(nn.Linear(1, 1), (2, 1), 1), (Twice(1, 1), (2, 1), 2), (nn.Conv1d(1, 1, 1), (2, 1, 1), 1)]
    for model, shape, uses in [*cases, (nn.Linear(64, 64), (2, 64), 1)]:
        rows = torch.tensor([256.0, 1.0]).view(2, *[1] * (len(shape) - 1))
        x = rows.expand(shape).contiguous()
        with torch.autocast("cpu", torch.bfloat16, enabled=planned_under_autocast):
            sp.parallelize(model, x, strategy=strategy, machine=SLOW_CORES)
        for run in (model, lambda x, m=model: type(m).forward(m, split(x))):
            for given, factor, p in ((x, 1, model.weight), (torch.ones(shape), split(rows), model.bias)):
                model.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    out = run(given)
                (out * factor).sum().backward()
                assert sp.gather(p.grad).unique().tolist() == [257 * uses], (model, run, p.shape)


@pytest.mark.parametrize("planned_under_autocast", [False, True])
@pytest.mark.parametrize("strategy", ["data", "zero"])
def test_gradients_under_autocast_are_summed_after_their_cast(ranks, strategy, planned_under_autocast):
    ranks(2).run(sum_rows_under_autocast, strategy, planned_under_autocast)


def add_small_terms(dtype, large):
    """Added one at a time to `large`, each 1 would be rounded away."""
    for size in (2, 7, 200_003):
        holders = torch.arange(size) % dist.get_world_size()
        term = torch.where(holders == rank(), large, 1).to(dtype)
        for sbp in (B, S(0)):
            total = sp.from_local(term, mesh=whole_mesh(), sbp=P).to_global(sbp)
            assert sp.gather(total).unique().tolist() == [large + 2]


@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)], ids=str)
def test_a_sum_over_ranks_is_rounded_once(ranks, dtype, large):
    ranks(3).run(add_small_terms, dtype, large)
