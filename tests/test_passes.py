"""Programs are data: what each pass makes of a small one, and how graphs and programs are shown."""

import dataclasses
import logging

import pytest
import torch
from support.compare import SLOW_CORES
from torch import nn

import shardplan as sp
from shardplan.api.example import Call, rehearse
from shardplan.planner.application import apply_plan
from shardplan.program.instructions import Convert, Free, Fused, Fusion, InPlace, Start, Wait
from shardplan.program.lowering import lower_step
from shardplan.program.passes import finalize
from shardplan.program.phases import split_phases

MESH = sp.Mesh(2)


@pytest.fixture(scope="module", params=["data", "zero", "tensor"])
def phases(request):
    model = nn.Sequential(nn.Linear(600, 600), nn.GELU(), nn.Tanh(), nn.Linear(600, 600), nn.Hardtanh(), nn.ELU())
    x = torch.zeros(8, 600)
    plan = sp.plan(model, x, mesh=MESH, machine=SLOW_CORES, strategy=request.param)
    graph = rehearse(model, Call((x,), {}), {}, x.device, MESH, ignore_pins=False).graph
    layouts = {graph.parameters[name]: layout for name, layout in plan.layouts.items()}
    return split_phases(lower_step(graph, apply_plan(plan, graph, layouts), MESH, plan.machine, {}))


@pytest.mark.parametrize(("device_type", "fusion"), [("cpu", None), ("cpu", Fusion.INDUCTOR), ("cuda", None)])
def test_each_register_is_made_before_it_is_read_and_freed_once(phases, device_type, fusion):
    for lowered in (phases.forward, phases.backward):
        before, program = repr(lowered), finalize(lowered, MESH, device_type, fusion)
        alive = set(program.inputs)
        for each in program.instructions:
            assert alive >= set(each.inputs) and alive.isdisjoint(each.outputs), each
            alive = alive - set(each.inputs) if isinstance(each.action, Free) else alive | set(each.outputs)
        assert alive == set(program.outputs) == set(lowered.outputs)
        assert repr(lowered) == before
    assert any(isinstance(each.action, Fused) for each in program.instructions) == bool(fusion)


def test_each_collective_is_started_and_waited_for_once(phases):
    lowered = [each for phase in (phases.forward, phases.backward) for each in phase.instructions]
    final = [each for phase in (phases.forward, phases.backward) for each in finalize(phase, MESH, "cpu").instructions]
    wanted = [x.outputs[0] for x in lowered if isinstance(x.action, Convert) and x.action.step.kind.communicates]
    waits = [each for each in final if isinstance(each.action, Wait)]

    assert wanted and sorted(map(repr, wanted)) == sorted(repr(r) for each in waits for r in each.outputs)
    assert {each.inputs for each in waits} == {each.outputs for each in final if isinstance(each.effect, Start)}


def test_what_is_given_or_handed_over_is_never_overwritten(phases):
    program = finalize(phases.backward, MESH, "cpu")
    donated = {program.owner(each.inputs[0]) for each in program.instructions if isinstance(each.action, InPlace)}
    assert donated and donated.isdisjoint(map(program.owner, (*program.inputs, *program.outputs)))
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.instructions[0].inputs = ()


def test_the_log_tells_of_captures_searches_and_cache_misses(caplog):
    x = torch.randn(4, 3)
    with caplog.at_level(logging.INFO, "shardplan"):
        model = sp.parallelize(nn.Linear(3, 5), x, machine=SLOW_CORES)
        for rows in (4, 4, 6):
            model(torch.randn(rows, 3)).sum().backward()
    assert [message.split()[0] for message in caplog.messages] == ["captured", "searched", "lowering", "resized"]
