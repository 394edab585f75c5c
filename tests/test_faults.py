"""Ranks that disagree, die, stop or go their own way: a clear error on the others, and never a hang."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import models
from support.compare import SLOW_CORES, assert_same_state, assert_same_step, pair, rank
from support.ranks import Ranks

import shardplan as sp
from shardplan.comm.agreement import failing_together
from shardplan.comm.default_job import default_job

JOB = Path(__file__).with_name("support") / "job.py"


def other_graph(model, x):
    model[1].approximate = ["none", "tanh"][rank()]
    try:
        model(x)
    finally:
        model[1].approximate = "none"


def frozen_on_one_rank(model, x):
    model[2].bias.requires_grad_(rank() == 0)
    try:
        model(x)
    finally:
        model[2].bias.requires_grad_()


def under(context, model, x):
    with context:
        model(x)


DISAGREEMENTS = {
    "data": (lambda model, x: model(x + rank()), 'values of argument 0.*rank 0;.*rank 1.*inputs="local"'),
    "order of rows": (lambda model, x: model(x.roll(rank(), 0)), "values of argument 0"),
    "shapes": (
        lambda model, x: model(x[rank() :]),
        r"argument 0: shape \(3, 7\).* on rank 0; shape \(2, 7\).* on rank 1",
    ),
    "no_grad": (lambda model, x: under(torch.set_grad_enabled(rank() == 0), model, x), "whether gradients are on"),
    "autocast": (lambda model, x: under(torch.autocast("cpu", enabled=rank() == 0), model, x), "on autocast"),
    "frozen": (frozen_on_one_rank, r"2\.bias\.requires_grad: True on rank 0; False on rank 1"),
    "graph": (other_graph, "the ops that the model runs"),
    "submodule": (lambda model, x: model[0](x) if rank() else model(x), "forward of Sequential on rank 0.*Linear"),
    "backward": (
        lambda model, x: (model(x), model(x))[rank()].backward(torch.ones(3, 1)),
        "a backward from.*on rank 0",
    ),
    "skipped backward": (
        lambda model, x: (y := model(x), y.backward(torch.ones(3, 1)) if rank() else model(x)),
        "a forward of Sequential on rank 0; a backward .* on rank 1",
    ),
}


def disagree(case):
    model, x = models.mlp()
    parallel, plain = pair(model, x, strategy="tensor")
    attempt, message = DISAGREEMENTS[case]
    with pytest.raises(sp.ShardplanError, match=f"Ranks disagree.*{message}") as caught:
        attempt(parallel, x)
    assert all(p.grad is None for p in parallel.parameters())
    assert_same_state(parallel, plain, tolerance=0)
    assert_same_step(parallel, plain, x)
    return str(caught.value)


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_a_disagreement_is_named_and_harms_nothing(ranks, case):
    first, second = ranks(2).run(disagree, case)
    assert first == second


def pass_other_plans():
    model, x = models.mlp()
    plan = sp.plan(model, x, mesh=sp.Mesh(2), strategy=["data", "tensor"][rank()], machine=SLOW_CORES)
    with pytest.raises(sp.ShardplanError, match=r"the plan for 0.weight: \(B,\) on rank 0; \(S.* on rank 1"):
        sp.parallelize(model, x, plan=plan)


def test_ranks_that_pass_other_plans_are_named(ranks):
    ranks(2).run(pass_other_plans)


@pytest.fixture
def fresh_ranks():
    """These tests break their pool."""
    pool = Ranks(3)
    yield pool
    pool.close()


def prepare():
    global MODEL, X
    MODEL, X = models.mlp()
    sp.parallelize(MODEL, X, strategy="tensor", machine=SLOW_CORES)
    sp.parallelize(*models.mlp(), machine=SLOW_CORES, timeout=6)
    MODEL(X)


def train_until_it_fails(fault, when):
    """Rank 1 has the fault. Returns the error, its delay, and the warnings before it."""
    start = time.monotonic()
    with warnings.catch_warnings(record=True) as caught, pytest.raises(sp.ShardplanError) as error:
        warnings.simplefilter("always")
        for stage in ("before a call", "before a gather"):
            if rank() == 1 and stage == when:
                os.kill(os.getpid(), fault)
            y = MODEL(X) if stage == "before a call" else sp.gather(MODEL[0].weight)
        raise AssertionError(y)
    delay = time.monotonic() - start
    with pytest.raises(sp.ShardplanError, match="after an earlier failure"):
        MODEL(X)
    return str(error.value), delay, [str(each.message) for each in caught]


@pytest.mark.parametrize("when", ["before a call", "before a gather"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_others_name_a_rank_that_is_lost(fresh_ranks, fault, when):
    fresh_ranks.run(prepare)
    for message, delay, warned in fresh_ranks.run(train_until_it_fails, fault, when, only=[0, 2], timeout=60):
        assert ("rank 1 died" if fault == signal.SIGKILL else "rank 1 did not come within timeout=6 s") in message
        assert "test_faults.py" in message
        assert delay < 30
        if fault == signal.SIGSTOP:
            assert "rank 1 did not come yet" in warned[0]


def evaluate_alone():
    if rank() == 0:
        with pytest.raises(sp.ShardplanError, match=r"`MODEL\(X\)`.*ranks 1, 2 did not come.*if rank == 0"):
            MODEL(X)
    dist.barrier()


def test_one_rank_that_evaluates_alone_is_told_who_is_absent(fresh_ranks):
    fresh_ranks.run(prepare)
    fresh_ranks.run(evaluate_alone, timeout=60)


def gather_other_tensors():
    time.sleep(0.8 * (rank() == 1))  # So it gives up when the others have already left.
    with pytest.raises(sp.ShardplanError, match=r"all-gather of a \(\d+, \d+\) tensor.*wait too, but in other calls"):
        sp.gather(MODEL[2 * rank()].weight)


def test_ranks_in_other_collectives_never_take_each_others_data(fresh_ranks):
    fresh_ranks.run(prepare)
    fresh_ranks.run(gather_other_tensors, timeout=60)


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a veth pair."""
    names = [f"shardplan-{os.getpid()}-{side}" for side in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs `ip` and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("link", "add", "veth", "netns", names[0], "type", "veth", "peer", "name", "veth", "netns", names[1])
        for side, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.0.0.{side + 1}/24", "dev", "veth")
            for device in ("veth", "lo"):
                ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            pids = subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split()
            subprocess.run(["kill", "-KILL", *pids], capture_output=True)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "rank 1 died, raised.*ValueError at .*a bad batch"),
        ("stop", "rank 1 did not come within timeout=10 s"),
    ],
    ids=["raise", "stop"],
)
def test_two_machines_under_torchrun(namespaces, tmp_path, fault, message):
    launchers = []
    for side, name in enumerate(namespaces):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {side} --master-addr 10.0.0.1".split()
        with open(tmp_path / name, "w") as log:
            command = ["ip", "netns", "exec", name, sys.executable, *torchrun, JOB, fault]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "veth", "OMP_NUM_THREADS": "1"}
            if fault == "raise":  # The host's name leads to no address here, so gloo would choose loopback.
                del environment["GLOO_SOCKET_IFNAME"]
            launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    assert launchers[0].wait(180) != 0
    output = (tmp_path / namespaces[0]).read_text()
    assert "verified, with 1 rank a machine" in output
    assert re.search(message, output)


def wait_for_a_slow_first_rank(stops):
    job = default_job()
    job.everyone()
    job.network.timeout = 2
    with failing_together(job, "planning", alone=True):
        if job.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP) if stops else time.sleep(4)
    return True


def test_work_that_the_first_rank_does_for_all_may_outlast_the_timeout(new_ranks):
    pool = new_ranks(2)
    assert pool.run(wait_for_a_slow_first_rank, False) == [True, True]
    with pytest.raises(AssertionError, match="rank 0 did not come within timeout=2 s"):
        pool.run(wait_for_a_slow_first_rank, True, only=[1], timeout=30)
