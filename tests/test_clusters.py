"""Launchers, preemption, the memory that a job is given, and meshes of many axes."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import socket
import time
from unittest import mock

import psutil
import pytest
import torch
from support import models
from support.compare import assert_same_step, pair, rank
from support.ranks import Ranks

import shardplan as sp
from shardplan.host import launchers, memory_limits
from shardplan.layout import routes
from shardplan.layout.shards import normalized, refine

GIB = 1 << 30


def variables(text):
    return dict(each.split("=") for each in text.split())


def environment(text):
    return mock.patch.dict(os.environ, variables(text), clear=True)


BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NNODES=2"
STEP = f"{BATCH} SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3"
PLACES = {
    "python": ("", (0, 1, 0)),
    "python in a batch script": (BATCH, (0, 1, 0)),
    "python in salloc's shell": (f"{BATCH} SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=1", (0, 1, 0)),
    "srun with one task": (f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", (0, 1, 0)),
    "srun": (STEP, (3, 4, 1)),
    "srun with PMI": (f"{STEP} PMI_RANK=3 PMI_SIZE=4 PMIX_RANK=3", (3, 4, 1)),
    "srun after the batch script has set WORLD_SIZE": (f"{STEP} WORLD_SIZE=4", (3, 4, 1)),
    "tasks that are meant to run alone": (f"{STEP} WORLD_SIZE=1", (0, 1, 0)),
    "torchrun under srun": (f"{STEP} RANK=9 WORLD_SIZE=16 LOCAL_RANK=5", (9, 16, 5)),
    "Open MPI under Slurm": (f"{STEP} {OPEN_MPI} PMIX_RANK=2", (2, 6, 2)),
    "MPICH under Slurm": (f"{STEP} PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2", (5, 6, 2)),
}


@pytest.mark.parametrize("case", PLACES)
def test_a_process_finds_its_place(case):
    text, place = PLACES[case]
    with environment(text):
        assert sp.launch_info() == place


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OPEN_MPI, "rank 2 of 6 by OMPI_COMM_WORLD_RANK.*Set MASTER_ADDR"),
        (f"{OPEN_MPI} MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "MASTER_PORT must be a port"),
        ("PMIX_RANK=0", "nothing tells how many ranks.*Set WORLD_SIZE"),
        ("RANK=1", "nothing tells how many ranks"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, but WORLD_SIZE is 2"),
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=1 WORLD_SIZE=2", "not MASTER_ADDR and MASTER_PORT"),
        (f"{STEP} SLURM_PTY_PORT=1", "srun --pty.*WORLD_SIZE=1"),
    ],
)
def test_a_task_that_cannot_join_its_job_does_not_train_alone(text, message):
    with environment(text), pytest.raises(sp.ShardplanError, match=message):
        sp.parallelize(*models.mlp())


@pytest.mark.parametrize(
    ("nodes", "first"), [("a1", "a1"), ("gpu[03-05,09],cpu1", "gpu03"), ("x,y[1-2]", "x"), ("r[1,3]n[07-09]", "r1n07")]
)
def test_steps_of_srun_meet_on_their_first_node_at_ports_of_their_own(nodes, first):
    points = []
    for step in range(2):
        with environment(f"{STEP} SLURM_STEP_NODELIST={nodes} SLURM_STEP_ID={step}"):
            points.append(launchers.meeting_point())
    assert {each.host for each in points} == {first} and points[0].port != points[1].port


LAUNCHERS = {
    "srun": "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank}",
    "Open MPI": "PMIX_NAMESPACE={job} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_RANK={rank}",
    "MPICH": "PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_RANK={rank} MPI_LOCALRANKID={rank}",
}


def launched(text):
    return contextlib.closing(Ranks(2, launcher=lambda rank: variables(text.format(rank=rank, job=os.getpid()))))


def train_a_step():
    before, (model, x) = dict(os.environ), models.mlp()
    assert_same_step(*pair(model, x, strategy="tensor"), x)
    assert not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} & (os.environ.keys() - before.keys())
    return sp.launch_info()[:2]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_tasks_are_one_job(launcher):
    with launched(LAUNCHERS[launcher]) as pool:
        assert pool.run(train_a_step, timeout=60) == [(0, 2), (1, 2)]


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        launch = environment(f"{LAUNCHERS['srun'].format(rank=0, job=1)} MASTER_PORT={port}")
        with launch, pytest.raises(sp.ShardplanError, match=rf"127.0.0.1:{port}.*MASTER_PORT to a free port"):
            sp.parallelize(*models.mlp())


def be_preempted(path):
    model, x = models.mlp()
    parallel, _ = pair(model, x, strategy="tensor")
    with sp.preemption() as should_stop:
        for step in range(10):
            if step == 3 + 2 * (rank() == 0):
                signal.raise_signal(signal.SIGTERM)
            parallel(x).sum().backward()
            if should_stop():
                sp.save(path, model=parallel, step=step)
                break
        assert should_stop()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with sp.preemption(signal.SIGUSR1) as should_stop:
        assert [should_stop(False), should_stop(rank() == 0)] == [False, True]
    return step, sp.load(path, model=parallel)["step"]


def test_ranks_that_get_a_signal_at_other_steps_stop_at_one_and_save(ranks, tmp_path):
    assert ranks(2).run(be_preempted, tmp_path / "run") == [(3, 3), (3, 3)]


def save_in_a_handler(path):
    x, errors = sp.ones(4, mesh=sp.Mesh(2), sbp=sp.S(0)), []

    def handle(*_):
        with pytest.raises(sp.ShardplanError, match=r"signal handler.*shardplan.preemption") as caught:
            sp.save(path, step=1)
        errors.append(caught)

    sp.gather(x)
    if rank() == 0:
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    time.sleep(2 * rank())
    assert sp.gather(x).sum() == 4
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return len(errors)


def test_a_save_in_a_handler_that_interrupts_a_wait_is_refused(ranks, tmp_path):
    assert ranks(2).run(save_in_a_handler, tmp_path / "run") == [1, 0]


def end_a_forked_worker():
    multiprocessing.current_process().daemon = False
    context = multiprocessing.get_context("fork")
    with sp.preemption():
        started = context.Event()
        (worker := context.Process(target=lambda: (started.set(), time.sleep(20)))).start()
        started.wait()
        worker.terminate()
        worker.join()
    return worker.exitcode


def test_a_worker_that_is_forked_in_the_block_can_be_terminated(new_ranks):
    assert new_ranks(1).run(end_a_forked_worker) == [-signal.SIGTERM]


def test_a_signal_that_cannot_be_handled_is_named():
    with pytest.raises(sp.ShardplanError, match="SIGKILL"), sp.preemption(signal.SIGTERM, signal.SIGKILL):
        pass
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def write_groups(folder, limits):
    for name, limit in limits.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{limit}\n")


def in_groups(folder, membership):
    (path := folder / f"membership-{os.getpid()}").write_text(membership)
    return mock.patch.multiple(memory_limits, _MEMBERSHIP=path, _GROUPS=folder)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/slurm/job/task", {"slurm/job/memory.max": GIB, "slurm/job/task/memory.max": "max", "x/memory.max": 1}),
        ("5:cpu:/\n4:memory:/job/task", {"memory/job/memory.limit_in_bytes": GIB, "memory/job/task/tasks": ""}),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": GIB}),
        ("4:memory:/docker/1f/a", {"memory/memory.limit_in_bytes": 1 << 63, "memory/a/memory.limit_in_bytes": GIB}),
    ],
    ids=["a container", "nested", "v1", "a container on v1", "nested in a container on v1"],
)
def test_a_cgroups_limit_is_read_though_the_machine_is_cached(tmp_path, membership, limits):
    with in_groups(tmp_path, membership):
        assert sp.Machine.measure().memory == psutil.virtual_memory().total
        write_groups(tmp_path, limits)
        assert sp.Machine.measure().memory == sp.plan(*models.mlp(), mesh=sp.Mesh(1)).machine.memory == GIB


def memory_of_a_task(folder):
    with in_groups(folder, f"0::/job/task{rank()}"):
        return sp.Machine.measure().memory


def test_ranks_share_a_jobs_limit_but_not_a_tasks(ranks, tmp_path):
    write_groups(tmp_path, {"job/memory.max": GIB, "job/task0/memory.max": "max", "job/task1/memory.max": GIB})
    assert ranks(2).run(memory_of_a_task, tmp_path) == [GIB // 2] * 2
    write_groups(tmp_path, {"job/task1/memory.max": GIB // 4})
    assert ranks(2).run(memory_of_a_task, tmp_path) == [GIB // 4] * 2


@pytest.mark.parametrize("axes", [4, 6])
def test_a_route_on_many_axes_is_short_and_legal(axes):
    chance, mesh, shape = random.Random(0), sp.Mesh((2, 3, 2, 2, 2, 2)[:axes]), (12, 8, 5)
    sbps = [sp.B, sp.P, sp.S(0), sp.S(0, outer=3), sp.S(0, inner=4), sp.S(1), sp.S(1, inner=2), sp.S(2)]
    layouts = (tuple(chance.choices(sbps, k=axes)) for _ in range(3000))
    for source, target in itertools.pairwise(each for each in layouts if refine(shape, each)):
        steps, layout = routes.route(shape, 4, source, target, mesh).steps, normalized(shape, source, mesh)
        for step in steps:
            before, after = layout[step.axis], step.target[step.axis]
            assert step.source == layout and sum(a is not b for a, b in zip(layout, step.target, strict=True)) == 1
            assert not any(isinstance(each, sp.S) and each in layout[step.axis + 1 :] for each in (before, after))
            layout = step.target
        assert layout == normalized(shape, target, mesh) and len(steps) <= 2 * axes


def convert_directly():
    chance, mesh, whole = random.Random(0), sp.Mesh((2, 2)), torch.arange(66.0).view(6, 11)
    sbps = [sp.B, sp.P, sp.S(0), sp.S(0, outer=3), sp.S(1)]
    x = sp.distribute(whole, mesh=mesh, sbp=(sp.B, sp.B))
    with mock.patch.object(routes, "MOST_SEARCHED_AXES", 1):
        for layout in (tuple(chance.choices(sbps, k=2)) for _ in range(60)):
            if refine(whole.shape, layout):
                assert torch.equal(sp.gather(x := x.to_global(layout)), whole)


def test_direct_routes_keep_the_value(ranks):
    ranks(4).run(convert_directly)
