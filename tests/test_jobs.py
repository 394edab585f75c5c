"""A job is a value: one process can play any rank of any mesh. And the rest of the process stays as it was."""

import gc
import itertools
import platform
import subprocess
import sys

import psutil
import pytest
import torch
from support import models
from support.compare import SLOW_CORES, assert_near, assert_same_step, pair
from torch import nn

import shardplan as sp
from shardplan.api.example import Call, rehearse
from shardplan.comm.default_job import default_job
from shardplan.comm.job import Job
from shardplan.comm.recorder import RecordingNetwork
from shardplan.eager.creation import allocate
from shardplan.interpreter.kernels import Kernels
from shardplan.interpreter.loop import Loop
from shardplan.layout.shards import local_shape
from shardplan.planner.application import apply_plan
from shardplan.program.lowering import lower_step
from shardplan.program.passes import finalize
from shardplan.program.phases import split_phases

CPU = torch.device("cpu")


def play(rank, graph, plan):
    """Lower the plan, run it on shards without their peers, and give the messages."""
    network = RecordingNetwork(rank, plan.mesh.size)
    job_mesh = Job(network).on(plan.mesh)
    layouts = {graph.parameters[name]: layout for name, layout in plan.layouts.items()}
    step = lower_step(graph, apply_plan(plan, graph, layouts), plan.mesh, plan.machine, {})
    phases, kernels = split_phases(step, plan.regathered, plan.recomputed), Kernels(job_mesh, CPU)

    def shape(register):
        return local_shape(graph.values[register.value].shape, register.layout, plan.mesh, job_mesh.coordinate)

    held = {each: torch.zeros(shape(each)) for each in (*step.inputs.values(), *step.tangents.values())}
    for phase in (phases.forward, phases.backward):
        program = finalize(phase, plan.mesh, "cpu")
        results = Loop(program).run(list(map(kernels, program.actions)), [held[each] for each in program.inputs])
        assert [x.shape for x in results] == list(map(shape, program.outputs))
        held.update(zip(program.outputs, results, strict=True))
    return network.messages


def test_the_collectives_of_a_plan_for_512_ranks_pair_up():
    model, x = nn.TransformerEncoderLayer(64, 8, 260, dropout=0.0, batch_first=True), torch.zeros(130, 6, 64)
    mesh, pins = sp.Mesh((64, 8)), {"linear1.weight": (sp.B, sp.S(0)), "linear2.weight": (sp.S(0), sp.S(1))}
    plan = sp.plan(model, x, mesh=mesh, machine=SLOW_CORES, pins=pins)
    graph = rehearse(model, Call((x,), {}), {}, CPU, mesh, ignore_pins=False).graph
    messages = {rank: play(rank, graph, plan) for rank in (0, 5, 504, 511)}

    assert {len(each.ranks) for each in messages[511]} == {8, 64}
    assert len({tuple((each.collective, each.what) for each in own) for own in messages.values()}) == 1
    pairs = 0
    for a, b in itertools.permutations(messages, 2):
        for ours, theirs in zip(messages[a], messages[b], strict=True):
            if b in ours.ranks:
                assert ours.ranks == theirs.ranks
                assert ours.sent[ours.ranks.index(b)] == theirs.received[ours.ranks.index(a)]
                pairs += 1
    assert pairs >= 2 * len(messages[0])


def test_a_global_tensor_uses_its_own_job():
    jobs = [Job(RecordingNetwork(rank, 3)) for rank in (0, 2)]
    for job, rows in zip(jobs, (3, 2), strict=True):
        x = allocate((7, 2), (sp.S(0),), job.all_ranks, torch.float32, CPU).zero_()
        assert (x + 1).to_local().shape == (rows, 2)
        x.to_global(sp.B)
        (message,) = job.network.messages
        assert max(message.sent) == rows * 2 * 4
    assert default_job().size == 1


def start_another_group(folder):
    model, x = models.mlp()
    parallel, plain = pair(model, x, strategy="tensor")
    y = sp.distribute(x, mesh=sp.Mesh(2), sbp=sp.S(1))
    for attempt in range(2):
        assert_same_step(parallel, plain, x)
        assert_near(y.softmax(1), x.softmax(1))
        rank = torch.distributed.get_rank()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("gloo", f"file://{folder}/{attempt}", rank=rank, world_size=2)


def test_a_job_outlives_a_process_group(new_ranks, tmp_path):
    new_ranks(2).run(start_another_group, tmp_path)


def returned_share(size):
    """Of a plain tensor's memory, how much leaves the process when it is freed."""
    x = torch.ones(size, dtype=torch.uint8)
    before = psutil.Process().memory_info().rss
    del x
    return (before - psutil.Process().memory_info().rss) / size


def use_and_drop_a_model():
    model, x = nn.Linear(4000, 4000), torch.randn(2, 4000)
    sp.parallelize(model, x, machine=sp.Machine(memory="8GiB"))(x).sum().backward()
    assert returned_share(1 << 30) > 0.99
    del model
    gc.collect()
    assert returned_share(1 << 27) > 0.99


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_other_memory_still_goes_back_to_the_system(new_ranks):
    new_ranks(1).run(use_and_drop_a_model)


BYSTANDER = """
import builtins, random, sys, time, numpy, torch
torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
other, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
owners = builtins, time, torch, torch.Tensor, torch.nn.Module, *torch.autograd.Function.__mro__
if sys.argv[1] == "with":
    import torch._dynamo, shardplan
    before = [dict(vars(each)) for each in owners]
    shardplan.parallelize(other, x, machine=shardplan.Machine())(x).sum().backward()
    torch.optim.AdamW(other.parameters()).step()
    for each, old in zip(owners, before):
        assert all(vars(each)[name] is item for name, item in old.items()), each
        assert each is torch or vars(each).keys() == old.keys(), each
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(x).square().sum().backward()
    optimizer.step()
print(model[0].weight.tolist(), random.random(), numpy.random.rand(), optimizer.param_groups[0]["fused"])
"""


def test_another_model_trains_as_if_shardplan_had_never_been_imported():
    runs = [
        subprocess.run([sys.executable, "-c", BYSTANDER, way], stdout=subprocess.PIPE, check=True).stdout
        for way in ("with", "without")
    ]
    assert runs[0] == runs[1]
