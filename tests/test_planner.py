"""Properties of the plans that the search finds. Planning needs no ranks and no weights."""

import dataclasses
import itertools

import pytest
import torch
import transformers
from support import models
from support.compare import SLOW_CORES
from torch import nn

import shardplan as sp
from shardplan import B, Mesh, S
from shardplan.planner import search, solver

MACHINE = sp.Machine()


def plan(workload, mesh=2, **settings):
    return sp.plan(*workload, mesh=Mesh(mesh), **{"machine": MACHINE, **settings})


def mlp(width, rows):
    with torch.device("meta"):
        layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.ReLU())]
        return nn.Sequential(*layers[:-1]), torch.empty(rows, width)


def gpt2(layers=2, rows=4, length=64):
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, use_cache=False))
    ids = torch.zeros(rows, length, dtype=torch.int64)
    return model, {"input_ids": ids, "labels": ids}


def matrices(found):
    return [layout for name, layout in found.layouts.items() if len(found.shapes[name]) >= 2]


@pytest.mark.parametrize("workload", [mlp(4096, 32), mlp(64, 65536), models.unet()], ids=["wide", "tall", "unet"])
def test_auto_is_no_slower_than_any_fixed_strategy(workload):
    best = plan(workload).step_time
    for strategy in ("data", "zero", "tensor", "replicate"):
        assert best <= plan(workload, strategy=strategy).step_time * (1 + 1e-6), strategy


def test_wide_layers_split_their_weights_and_a_large_batch_its_rows():
    wide, tall = plan(mlp(4096, 32)), plan(mlp(64, 65536))
    assert (B,) not in matrices(wide)
    assert wide.peak_memory < 0.55 * plan(mlp(4096, 32), strategy="data").peak_memory
    assert tall.compute_time < 0.55 * plan(mlp(64, 65536), mesh=1).compute_time
    assert set(matrices(tall)) == {(B,)}


def test_a_dear_optimizer_gives_a_zero_style_plan():
    found = plan(mlp(64, 65536), machine=dataclasses.replace(MACHINE, optimizer_rate=1e5))
    assert (B,) not in matrices(found)
    assert found.conversions.keys() == {"all-gather", "reduce-scatter"}


def test_fixed_strategies_keep_their_word():
    found = {name: plan(models.mlp(), strategy=name) for name in ("data", "zero", "tensor", "replicate")}
    assert set(found["data"].layouts.values()) == set(found["replicate"].layouts.values()) == {(B,)}
    assert (B,) not in matrices(found["zero"]) + matrices(found["tensor"])
    assert found["data"].conversions.keys() == {"all-reduce"}
    assert found["zero"].conversions["all-gather"] >= 3
    assert not found["replicate"].conversions


def test_computation_cost_ratio_favours_splitting():
    assert not plan(models.mlp()).conversions
    assert (B,) not in matrices(plan(models.mlp(), computation_cost_ratio=1e7))
    assert not plan(mlp(4096, 32), computation_cost_ratio=0).conversions


def test_gpt2_splits_heads_and_vocabulary_without_gathering_them():
    found = plan(gpt2(), strategy="tensor")
    assert found.layouts["transformer.h.1.attn.c_attn.weight"] == (S(1, outer=3),)
    assert found.layouts["transformer.wte.weight"] == (S(0),)
    half_the_logits = 4 * 64 * 50257 * 4 / 2
    assert found.communication_time < half_the_logits / MACHINE.local_bandwidth


def test_one_long_row_is_split_along_the_sequence():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(64, 1, 64, dropout=0.0, batch_first=True)
        workload = layer, torch.empty(1, 8192, 64)
    assert plan(workload).compute_time < 0.55 * plan(workload, mesh=1).compute_time


def test_tying_repeated_blocks_costs_nothing(monkeypatch):
    monkeypatch.setattr(search, "TIE_ABOVE", 0)
    tied = plan(gpt2(layers=3))
    monkeypatch.setattr(search, "TIE_ABOVE", 10**9)
    assert tied.step_time == pytest.approx(plan(gpt2(layers=3)).step_time, rel=0.005)


def test_weights_are_split_inside_a_machine_and_the_batch_between_machines():
    cluster = sp.Machine(ranks_per_machine=2, local_bandwidth=20e9, local_latency=1e-5, remote_bandwidth=0.1e9)
    flat, grid = (plan(mlp(1024, 16384), mesh=mesh, machine=cluster) for mesh in (4, (2, 2)))
    assert grid.communication_time < 0.75 * flat.communication_time


def test_a_dear_collective_is_avoided():
    usual = plan(mlp(1024, 32))
    assert usual.conversions
    for setting in ("transfer_cost", "wait_time"):
        assert not plan(mlp(1024, 32), overlap=False, **{setting: 1.0}).conversions
        assert plan(mlp(1024, 32), **{setting: 0.0}).communication_time < usual.communication_time


def test_gradients_travel_beside_the_backward_and_small_ones_as_one_message():
    def seconds(workload, **settings):
        return plan(workload, strategy="data", **settings).communication_time

    for setting in ("wait_time", "transfer_cost"):
        assert seconds(models.mlp(), **{setting: 1.0}) == pytest.approx(1, abs=0.01)
    hidden, exposed = (seconds(mlp(1024, 4096), wait_time=0.1, overlap=each) for each in (True, False))
    assert hidden < exposed - 0.099
    assert (
        plan(mlp(64, 65536), wait_time=1.0).compute_time
        < plan(mlp(64, 65536), wait_time=1.0, overlap=False).compute_time
    )


def test_the_optimizer_sets_the_state_and_the_time():
    adamw, momentum, sgd = (
        plan(mlp(1024, 8), strategy="data", optimizer=x) for x in ("adamw", "momentum", torch.optim.SGD)
    )
    size = 4 * 4 * 1025 * 1024
    assert [each.peak_parts.get("optimizer state") for each in (adamw, momentum, sgd)] == [2 * size, size, None]
    # Entries read and written: 8 with momentum, 7 by AdamW's fused form, and 3.
    assert momentum.optimizer_time > adamw.optimizer_time > sgd.optimizer_time


def test_pins_take_patterns_of_parameters_and_modules():
    pins = {"*.mlp": S(1), "lm_head": B, "transformer.h.1.mlp.c_fc.*": S(0, inner=64)}
    found = plan(gpt2(), pins=pins)
    assert found.layouts["transformer.wte.weight"] == (B,), "lm_head is its other name"
    assert [found.layouts[f"transformer.h.{name}"] for name in ("0.mlp.c_proj.weight", "1.mlp.c_fc.weight")] == [
        (S(1),),
        (S(0, inner=64),),
    ]
    assert plan(gpt2(), pins=pins, ignore_pins=True).step_time == plan(gpt2()).step_time < found.step_time
    assert plan(models.mlp(), (2, 2), strategy="data", pins={"0.weight": (B, S(1))}).layouts["0.weight"] == (B, S(1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pins": {"0.wieght": B}}, "The pin '0.wieght' matches no parameter.*Did you mean '0.weight'"),
        ({"pins": {"0.bias": S(1)}}, "does not fit 0.bias.*out of range"),
        ({"pins": {"0": (B, B)}}, "one SBP for each axis"),
        ({"pins": {"0": sp.P}}, "can't be a partial sum"),
        ({"pins": ["0"]}, "pins must be a mapping"),
        ({"optimizer": "lion"}, "Choose from 'adamw'"),
        ({"memory_limit": "24 gigs"}, 'text such as "24GiB"'),
        ({"wait_time": -1}, "wait_time must be a finite number"),
        ({"overlap": "no"}, "True or False"),
    ],
)
def test_a_bad_setting_is_explained(settings, message):
    with pytest.raises(sp.ShardplanError, match=message):
        plan(models.mlp(), **settings)


def test_the_plan_of_a_small_graph_costs_what_brute_force_finds(monkeypatch):
    def checked(costs, flows):
        picks, bound = solver.solve(costs, flows)
        every = itertools.product(*(range(len(each)) for each in costs))
        best.append((solver.total_cost(costs, flows, picks), min(solver.total_cost(costs, flows, x) for x in every)))
        return picks, bound

    best = []
    monkeypatch.setattr(search, "solve", checked)
    for rows, width in [(4, 4), (4096, 64), (8, 4096)]:
        with torch.device("meta"):
            found = plan((nn.Linear(width, width, bias=False), torch.empty(rows, width)))
        assert best[-1][0] == pytest.approx(best[-1][1])
        assert found.gap < 1e-6


def test_a_model_past_the_size_limit_is_refused():
    with pytest.raises(sp.ShardplanError, match="more than 20,000 modules"):
        plan((nn.Sequential(*(nn.ReLU() for _ in range(20_001))), torch.ones(1)))


def test_planning_changes_nothing():
    model, batch = models.resnet()
    state, generator = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    attributes = [dict(vars(module)) for module in model.modules()]
    sp.plan(model, batch, mesh=Mesh(8))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [vars(module) for module in model.modules()] == attributes


def test_a_plan_prints_with_repeated_blocks_folded():
    text = str(plan(models.gpt2(layers=3), machine=SLOW_CORES, strategy="tensor"))
    assert text.startswith('Plan for Mesh(2), strategy "tensor"')
    (line,) = (each.split() for each in text.splitlines() if "c_fc.weight" in each)
    assert line == ["transformer.h.{0..2}.mlp.c_fc.weight", "24×96", "S(1)"]
    assert all(word in text for word in ("predicted", "memory", "converts"))
