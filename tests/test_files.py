"""Machines and plans as JSON."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import models
from support.compare import SLOW_CORES, assert_same_step, pair

import shardplan as sp
from shardplan import B, Mesh, S
from shardplan.ir import files
from shardplan.planner import search

STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module")
def plan():
    return sp.plan(*models.gpt2(layers=1), mesh=Mesh(2), machine=SLOW_CORES, memory_limit="400kB")


@pytest.mark.parametrize(
    "machine", [sp.Machine.preset("H100"), sp.Machine(collectives={"local all-reduce": (1e-3, 1e8)})]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_machine_loads_however_it_was_saved(tmp_path, machine, encoding):
    machine.save(path := tmp_path / "machine.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert sp.Machine.load(path) == machine


def test_a_machine_written_by_hand(tmp_path):
    (path := tmp_path / "machine.json").write_text('{"memory": "24 GiB", "collectives": {"local all-to-all": [1, 2]}}')
    machine = sp.Machine.load(path)
    assert machine.memory == 24 * 2**30
    assert [machine.link(Mesh(2), 0, kind) for kind in ("all-to-all", "all-reduce")] == [(1, 2), (300e-6, 1e9)]


def test_presets_say_that_they_are_not_measured():
    assert all("published figures" in sp.Machine.preset(name).source for name in ("a100", "h100"))
    with pytest.raises(sp.ShardplanError, match=r"Unknown preset 'h1000'\. Did you mean 'h100'"):
        sp.Machine.preset("h1000")


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (sp.Machine, '{"matmul_rat": 1}', "Unknown field 'matmul_rat'. Did you mean 'matmul_rate'"),
        (sp.Machine, '{"matmul_rate": "fast"}', "matmul_rate must be a positive number"),
        (sp.Machine, '{"memory": "lots"}', 'memory must be a number of bytes, or text such as "24GiB"'),
        (sp.Machine, '{"memory": 1, "memory": 2}', "'memory' is given twice"),
        (sp.Machine, '{"memory": 1,\n}', "not JSON.*line .*trailing commas"),
        (sp.Machine, "[" * 100_000, "not JSON"),
        (sp.Machine, '{"version": 2}', "'version' is 2.*Upgrade"),
        (sp.Machine, '{"format": "shardplan plan"}', "Pass a saved machine"),
        (sp.Machine, f'{{"matmul_rate": {10**400}}}', "matmul_rate must be a positive number.*1e30, not 1000.*0.$"),
        (sp.Machine, '{"local_bandwidth": 5e-324}', "local_bandwidth must be a positive number.*from 1e-30"),
        (sp.Machine, f'{{"memory": {10**400}}}', r"memory is 1000.*the most is 2\^60 bytes"),
        (sp.Machine, f'{{"ranks_per_machine": {10**400}}}', "ranks_per_machine must be"),
        (sp.Machine, '{"device": "\\ud800"}', "device must be cpu or cuda"),
        (sp.Plan, f'{{"mesh": 2, "parameters": {{}}, "compute_time": {10**400}}}', "In 'compute_time'"),
        (sp.Plan, f'{{"mesh": {10**400}, "parameters": {{}}}}', "In 'mesh'.*at most"),
        (sp.Plan, '{"mesh": [2]}', "'parameters' is missing"),
        (sp.Plan, '{"mesh": [0], "parameters": {}}', "In 'mesh'"),
        (sp.Plan, '{"mesh": 2, "parameters": {"w": {"shape": [4], "layout": "S(1)"}}}', "In 'w': In 'layout'.*range"),
        (sp.Plan, '{"mesh": 2, "parameters": {"w": {"shape": [4], "layout": "S0"}}}', "not a layout.*such as"),
        (sp.Plan, '{"mesh": 2, "parameters": {}, "peak_memory": -1}', "In 'peak_memory'.*int.* >= 0"),
    ],
    ids=lambda item: item[:30] if isinstance(item, str) else "",
)
def test_a_wrong_file_gets_the_file_the_field_and_the_fix(tmp_path, kind, text, message):
    (tmp_path / "wrong.json").write_text(text)
    with pytest.raises(sp.ShardplanError, match=f"wrong.json: .*{message}"):
        kind.load(tmp_path / "wrong.json")


def test_a_file_that_is_absent_or_too_large_is_refused(tmp_path):
    with pytest.raises(sp.ShardplanError, match=r"plan\.json: No such file"):
        sp.Plan.load(path := tmp_path / "plan.json")
    with open(path, "wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(sp.ShardplanError, match=r"larger than the limit of 64\.0 MiB"):
        sp.Plan.load(path)


def test_a_plan_comes_back_whole(tmp_path, plan):
    plan.save(tmp_path / "plan.json")
    loaded = sp.Plan.load(tmp_path / "plan.json")
    assert (loaded, loaded.choices, loaded.comparison(), str(loaded)) == (
        plan,
        plan.choices,
        plan.comparison(),
        str(plan),
    )
    assert [name.partition("(")[0] for name in loaded.comparison()] == ["data", "zero", "tensor", "replicate", "Fixed"]


@pytest.mark.parametrize("rate", [1e-30, 1e30])
def test_a_plan_for_the_oddest_machine_loads(tmp_path, rate):
    machine = sp.Machine(matmul_rate=rate, local_bandwidth=rate, local_latency=1 / rate**0.99, reserved_memory=1 << 60)
    sp.plan(*models.mlp(), mesh=Mesh(2), machine=machine, computation_cost_ratio=1e30).save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json").machine == machine


def use(path, solves):
    model, batch = models.gpt2(layers=1)
    with mock.patch.object(search, "solve", wraps=search.solve) as solve:
        parallel, plain = pair(model, batch, plan=sp.Plan.load(path), machine=None)
    assert solve.called == (solves and not torch.distributed.get_rank())
    assert {name: p.sbp for name, p in parallel.named_parameters()} == sp.Plan.load(path).layouts
    assert_same_step(parallel, plain, batch)


def test_a_saved_plan_skips_the_search_unless_its_ops_are_other_ones(ranks, tmp_path, plan):
    plan.save(path := tmp_path / "plan.json")
    ranks(2).run(use, path, solves=False)
    data = json.loads(path.read_text())
    data["parameters"]["transformer.wpe.weight"]["layout"] = "s(0, inner=8)"
    path.write_text(json.dumps({**data, "choices": {}, "memory_limit": None}))
    ranks(2).run(use, path, solves=True)


def refuse(plan):
    for given, message in [
        ({"plan": dataclasses.replace(plan, mesh=Mesh(4))}, r"is for Mesh\(4\), but this job has 2"),
        ({"plan": plan, "pins": {"*.wte": S(1, 2)}}, "against its pin"),
        ({"plan": plan, "memory_limit": "1kB"}, "over memory_limit"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.parallelize(*models.gpt2(layers=1), **given)
    with pytest.raises(sp.ShardplanError, match=r"transformer.h.1.ln_1.weight is absent there and \(24,\) here"):
        sp.parallelize(*models.gpt2(layers=2), plan=plan)


def test_a_plan_for_something_else_is_refused_with_the_reason(ranks, plan):
    ranks(2).run(refuse, plan)


def use_a_stored_plan(path):
    model, x = models.mlp()
    parallel, plain = pair(model, x, plan=path)
    assert [p.sbp for p in parallel.parameters()][:2] == [(S(0),), (B,)]
    assert_same_step(parallel, plain, x)


def test_files_of_format_version_1_still_open(ranks):
    assert sp.Machine.load(STORED / "machine-1.json").memory == 80 * 10**9
    ranks(2).run(use_a_stored_plan, STORED / "plan-1.json")
