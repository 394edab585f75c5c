"""Looks at values, layouts set by hand, and what `profile` and a terminal show of them."""

import io
import random
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.compare import SLOW_CORES, assert_near, assert_same_step, each_strategy, pair, rank, whole_mesh
from torch import nn

import shardplan as sp
from shardplan import B, S


class Routed(nn.Module):
    """It looks at its arguments, and then at an activation."""

    def __init__(self, width=16, depth=4):
        super().__init__()
        self.embed, self.project = nn.Embedding(11, width), nn.Linear(3, width)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))

    def forward(self, ids, patches, look=False):
        h, is_image = self.embed(ids), ids == 0
        if int(is_image.sum()) != len(patches):
            raise ValueError("Each image token needs a patch.")
        h[is_image] = self.project(patches)
        h = self.blocks[:2](h)
        if look and h.mean() > -10:
            h = h * 2
        return self.blocks[2:](h)


def routed_batch(rows=4, length=6, look=False):
    ids = torch.randint(11, (rows, length))
    ids[:, 0] = 0
    return ids, torch.randn(int((ids == 0).sum()), 3), look


def look_at_values(strategy):
    parallel, plain = pair(Routed(), routed_batch(), strategy=strategy)
    with sp.profile(parallel) as profile:
        for rows in (4, 3):
            assert_same_step(parallel, plain, routed_batch(rows))
        assert profile.segments == 2
        assert_same_step(parallel, plain, routed_batch(look=True))
    assert (profile.calls, profile.segments, profile.wholly_planned) == (3, 4, True)
    return str(profile)


@each_strategy
def test_a_look_at_the_arguments_costs_nothing_and_one_at_an_activation_ends_a_segment(ranks, strategy):
    table = ranks(2).run(look_at_values, strategy)[0]
    assert table.startswith("Profile of 3 call(s): wholly planned")
    assert re.search(r"planned +1 +\d+ +it looks at a tensor's values at .*test_segments.py:\d+ \(`if look and", table)
    assert re.search(r"predicted [\d.]+ \w+ .*\n +measured +[\d.]+ \w+", table)


def limit_memory():
    batch = routed_batch(64, 32, look=True)
    free = sp.plan(Routed(64, 16), batch, mesh=whole_mesh(), machine=sp.Machine(), strategy="data")
    limit = int(0.9 * free.peak_memory)
    parallel, plain = pair(Routed(64, 16), batch, machine=sp.Machine(), strategy="data", memory_limit=limit)
    assert 0 < sp.plan_of(parallel).peak_memory <= limit
    assert sp.plan_of(parallel).step_time > free.step_time
    assert_same_step(parallel, plain, batch)


def test_a_model_that_looks_at_values_can_have_a_memory_limit(new_ranks):
    new_ranks(2).run(limit_memory)


def test_a_model_without_weights_is_planned_through_its_looks():
    batch = routed_batch(look=True)
    with torch.device("meta"):
        model = Routed()
    plan = sp.plan(model, batch, mesh=sp.Mesh(4), machine=SLOW_CORES)
    assert plan.obstacle is None
    assert plan.module_times.keys() == sp.plan(Routed(), batch, mesh=sp.Mesh(4), machine=SLOW_CORES).module_times.keys()


def test_a_forward_that_needs_real_weights_gets_a_plan_without_figures_and_no_limit():
    class Strict(nn.Linear):
        def forward(self, x):
            assert super().forward(x).abs().sum() > 0
            return x

    model, settings = Strict(4, 4, device="meta"), {"mesh": sp.Mesh(2), "machine": SLOW_CORES}
    assert "needs values" in sp.plan(model, torch.ones(2, 4), **settings).obstacle
    with pytest.raises(sp.ShardplanError, match=r"memory_limit can't be kept.*test_segments.py"):
        sp.plan(model, torch.ones(2, 4), memory_limit="1GiB", **settings)


class ByHand(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.first, self.last, self.mesh = nn.Linear(6, 8), nn.Linear(8, 3), mesh

    def forward(self, x):
        h = self.first(x)
        if self.mesh is None:
            return self.last(h + 1.5), h
        h = sp.distribute(h, mesh=self.mesh, sbp=S(1))
        assert (h.sbp, h.mesh) == ((S(1),), self.mesh)
        blank = sp.empty(len(x), 8, mesh=self.mesh, sbp=S(0)).fill_(1)
        blank = blank + sp.full(h.shape, 0.5, mesh=self.mesh, sbp=B) + sp.zeros(size=(8,), mesh=self.mesh, sbp=S(0))
        return sp.gather(self.last((h + blank).to_global(S(0)))), h


def set_layouts_by_hand(ignore_pins):
    x = torch.randn(4, 6)
    parallel, plain = pair(ByHand(whole_mesh()), x, strategy="replicate", ignore_pins=ignore_pins)
    plain.mesh = None
    with sp.profile(parallel) as profile:
        for rows in (4, 5, 7):
            assert_same_step(parallel, plain, torch.randn(rows, 6))
    assert (profile.segments, profile.wholly_planned) == (3, True)
    y, h = parallel(x)
    assert type(y) is torch.Tensor
    return h.sbp, bool(sp.plan_of(parallel).conversions)


def test_a_layout_set_by_hand_is_a_pin_of_the_planned_graph(ranks):
    assert ranks(2).run(set_layouts_by_hand, False) == [((S(1),), True)] * 2
    assert ranks(2).run(set_layouts_by_hand, True) == [((B,), False)] * 2


def test_a_layout_by_hand_needs_no_ranks_to_be_planned_but_the_plans_mesh():
    assert sp.plan(ByHand(sp.Mesh(4)), torch.ones(4, 6), mesh=sp.Mesh(4), machine=SLOW_CORES).conversions
    with pytest.raises(sp.ShardplanError, match=r"sets a layout on Mesh\(4\), but the plan is for Mesh\(2\)"):
        sp.plan(ByHand(sp.Mesh(4)), torch.ones(4, 6), mesh=sp.Mesh(2), machine=SLOW_CORES)


class OnShards(nn.Linear):
    def forward(self, x):
        h, mesh = super().forward(x), whole_mesh()
        local = sp.distribute(h, mesh=mesh, sbp=S(0)).to_local()
        return sp.from_local(local.tanh(), mesh=mesh, sbp=S(0))


def work_on_shards():
    x = torch.randn(5, 6)
    parallel, plain = pair(OnShards(6, 4), x, strategy="data")
    assert "works on a rank's own shard" in sp.plan_of(parallel).obstacle
    assert_near(parallel(x).detach(), F.linear(x, plain.weight, plain.bias).tanh().detach())


def test_a_forward_may_work_on_its_own_shard(ranks):
    ranks(2).run(work_on_shards)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show_progress():
    shown, before = Terminal(), sys.stderr
    sys.stderr = shown
    try:
        model, batch = models.gpt2(layers=6)
        pair(model, batch, strategy="data")[0](**batch)
    finally:
        sys.stderr = before
    return shown.getvalue()


def test_long_work_shows_on_rank_zeros_terminal(ranks):
    first, second = ranks(2).run(show_progress)
    assert all(
        work in first for work in ("capturing the model", "searching for a plan", "preparing a new kind of step")
    )
    assert "shardplan" not in second


def draw_after_a_submodule():
    """Python's generators differ between the ranks, and torch's agree."""
    model, batch = models.gpt2(dropout=0.5, layers=1)
    model, _ = pair(model, batch, strategy="data")
    random.seed(rank())
    model.transformer(batch["input_ids"])
    with torch.no_grad():
        model.transformer(batch["input_ids"], past_key_values=model(**batch).past_key_values)
    return torch.rand(3).tolist()


def test_generators_that_agree_still_do_after_a_call(ranks):
    first, second = ranks(2).run(draw_after_a_submodule)
    assert first == second


def test_profile_takes_only_a_parallelized_model():
    with pytest.raises(sp.ShardplanError, match="This model has no plan"), sp.profile(nn.Linear(2, 2)):
        pass
