"""An error that only some ranks have reaches all, with its cause; and a loop that catches it trains on."""

import os
import pickle
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import current_process, get_context
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import models
from support.compare import SLOW_CORES, assert_near, assert_same_state, pair, rank, whole_mesh
from torch import nn

import shardplan as sp
from shardplan.comm import board, unix_sockets
from shardplan.comm.default_job import default_job
from shardplan.comm.failures import Cause
from shardplan.interpreter.loop import Loop

SOON = 30
"""Seconds. The timeout is ten times that."""


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 300), nn.Linear(300, 300)

    def forward(self, ids, labels=None):
        logits = self.head(self.embed(ids))
        return logits if labels is None else F.cross_entropy(logits, labels)


def batches(spoiled):
    """Of four, the second and third have a bad entry: in the last row, then in the first."""
    for step in range(4):
        batch = {"ids": torch.randint(10, (8,)), "labels": torch.randint(300, (8,))}
        if step in (1, 2):
            batch[spoiled][step - 2] = -1
        yield batch["ids"], batch["labels"]


LOSSES = {
    "in the model": lambda model, ids, labels: model(ids, labels),
    "in the script": lambda model, ids, labels: F.cross_entropy(model(ids), labels),
}


def train(model, loss, data):
    optimizer, errors = torch.optim.SGD(model.parameters(), lr=0.1), []
    for ids, labels in data:
        optimizer.zero_grad()
        try:
            LOSSES[loss](model, ids, labels).backward()
        except IndexError as error:
            errors.append(str(error))
            continue
        optimizer.step()
    return errors


def skip_bad_batches(loss, spoiled, shape=None, strategy="data"):
    data = list(batches(spoiled))
    example = data[0] if loss == "in the model" else data[0][0]
    parallel, plain = pair(Classifier(), example, strategy=strategy, mesh=sp.Mesh(shape or dist.get_world_size()))
    start = time.monotonic()
    errors = train(parallel, loss, data)
    assert time.monotonic() - start < SOON
    assert len(train(plain, loss, data)) == 2
    assert_same_state(parallel, plain)
    return errors


@pytest.mark.parametrize(
    ("size", "loss", "spoiled", "settings"),
    [
        (2, "in the model", "labels", {}),
        (2, "in the script", "labels", {}),
        (2, "in the script", "ids", {}),
        (3, "in the model", "ids", {"strategy": "zero"}),
        (4, "in the model", "labels", {"shape": (2, 2)}),
    ],
    ids=str,
)
def test_a_loop_that_skips_bad_batches_trains_as_one_process_does(ranks, size, loss, spoiled, settings):
    cause = "Target -1 is out of bounds" if spoiled == "labels" else "index out of range"
    for own, errors in enumerate(ranks(size).run(skip_bad_batches, loss, spoiled, **settings, timeout=120)):
        for error, culprit in zip(errors, (size - 1, 0), strict=True):
            assert cause in error
            assert own == culprit or (f"Rank {culprit} raised IndexError" in error and __file__ in error)


def skip_bad_local_batches():
    data = list(batches("labels"))
    own = [(ids.chunk(2)[rank()], labels.chunk(2)[rank()]) for ids, labels in data]
    parallel, plain = pair(Classifier(), own[0][0], strategy="data", inputs="local")
    assert len(train(parallel, "in the script", own)) == len(train(plain, "in the script", data)) == 2
    assert_same_state(parallel, plain)


def test_an_error_in_a_loss_on_a_ranks_own_rows_reaches_all(ranks):
    ranks(2).run(skip_bad_local_batches, timeout=60)


def test_ranks_on_other_machines_are_reached_too(new_ranks):
    def without_sockets():
        with mock.patch.object(unix_sockets, "_MOST_MEMBERS", 0):
            return skip_bad_batches("in the model", "labels")

    assert [len(errors) for errors in new_ranks(3).run(without_sockets, timeout=120)] == [2, 2, 2]


def failing_at(shares):
    """On rank 1, the next program runs out of memory at the share of its instructions that has been put in the list."""
    run = Loop.run

    def fail(*_, **__):
        raise MemoryError("no room")

    def failing(loop, kernels, *more):
        kernels = list(kernels)
        if shares:
            kernels[loop._lines[int(shares.pop() * (len(loop._lines) - 1))].kernel] = fail
        return run(loop, kernels, *more)

    return mock.patch.object(Loop, "run", failing if rank() == 1 else run)


def fail_in_a_backward():
    model, x = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(3))), torch.randn(6, 1500)
    with failing_at(shares := []):
        parallel, plain = pair(model, x, strategy="data")
        for share in (0, 0.7):
            loss = parallel(x).sum().clone()
            shares.append(share)
            with pytest.raises(MemoryError, match="no room"):
                loss.backward()
    for each in (parallel, plain):
        each(x).sum().backward()
    assert_near(parallel[0].weight.grad, plain[0].weight.grad)


def test_an_error_in_a_backward_with_large_messages_under_way(ranks):
    ranks(3).run(fail_in_a_backward, timeout=120)


def fail_alike():
    x = sp.distribute(torch.ones(4, 4), mesh=whole_mesh(), sbp=sp.S(0))
    handle = default_job().everyone().handle
    for _ in range(3):
        time.sleep(0.6 * rank())
        with pytest.raises(RuntimeError, match="must match") as caught:
            x + torch.ones(5)
        assert not isinstance(caught.value, sp.ShardplanError)
        assert x.sum().item() == 16
    assert default_job().everyone().handle is handle


def test_an_error_that_all_ranks_have_leaves_the_connections_alone(ranks):
    ranks(2).run(fail_alike, timeout=60)


def succeed_without_the_store():
    parallel, _ = pair(Classifier(), data := next(batches("ids")), strategy="data")
    with mock.patch.object(board.Board, "post") as post, mock.patch.object(board.Board, "all_notices") as read:
        assert not train(parallel, "in the model", [data] * 3)
    assert not post.called and not read.called


def test_steps_that_succeed_post_and_read_no_notices(ranks):
    ranks(2).run(succeed_without_the_store)


def learn_of_it_a_call_late():
    data = [ids for ids, _ in batches("ids")]
    parallel, _ = pair(Classifier(), data[0], strategy="data")
    errors = []
    for ids in (data[1], data[0], data[0]):
        try:
            parallel(ids)  # Nothing is sent after the lookup, so rank 0 finishes this call.
        except Exception as error:
            errors.append(str(error))
    assert all("index out of range" in error for error in errors)
    assert "can't go on after an error: rank 0 had gone on" in errors[-1]


def test_a_job_ends_if_a_rank_has_gone_on_to_its_next_call(new_ranks):
    new_ranks(2).run(learn_of_it_a_call_late, timeout=60)


def die_after_the_error():
    parallel, _ = pair(Classifier(), (data := list(batches("labels")))[0], strategy="data")
    with pytest.raises(IndexError):
        parallel(*data[1])
    if rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with mock.patch.object(board, "_DEAD_AFTER", 1), pytest.raises(sp.ShardplanError, match=r"(?s)rank 0 died.*Target"):
        parallel(*data[0])


def test_a_rank_that_does_not_come_back_after_an_error_is_named(new_ranks):
    new_ranks(2).run(die_after_the_error, only=[1], timeout=60)


class Picky(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code} {reason}")


@pytest.mark.parametrize(
    "error",
    [KeyError("k"), OSError(2, "gone"), MemoryError("full"), torch.OutOfMemoryError("full"), Picky(1, reason="odd")],
    ids=repr,
)
def test_the_others_error_is_of_the_first_ones_class(error):
    theirs = Cause.of(3, error).error("Rank 0 learned of it.")
    assert isinstance(theirs, type(error)) and isinstance(theirs, sp.ShardplanError)
    assert str(theirs) == f"Rank 3 raised {type(error).__name__}: {error}\nRank 0 learned of it."
    assert str(pickle.loads(pickle.dumps(theirs))) == str(theirs)


def die_and_leave_a_helper(sockets, folder):
    with mock.patch.object(unix_sockets, "_MOST_MEMBERS", 64 * sockets):
        model, x = models.mlp()
        sp.parallelize(model, x, strategy="tensor", machine=SLOW_CORES)
    current_process().daemon = False  # Or it could have no children.
    if rank() == 1:
        pool = ProcessPoolExecutor(1, get_context("fork"))
        (folder / "helper").write_text(str(pool.submit(os.getpid).result()))
    model(x)
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sp.ShardplanError, match="rank 1 died"):
        model(x)


@pytest.mark.parametrize("sockets", [True, False], ids=["one machine", "gloo"])
def test_a_dead_ranks_forked_helper_does_not_hide_its_death(new_ranks, tmp_path, sockets):
    try:
        new_ranks(2).run(die_and_leave_a_helper, sockets, tmp_path, only=[0], timeout=SOON)
    finally:
        psutil.Process(int((tmp_path / "helper").read_text())).kill()


def use_one_file_for_two_jobs(path):
    own, old_group = rank(), dist.new_group([0, 1])
    for _ in range(2):
        dist.destroy_process_group()
        old_group.barrier().wait()
        assert not path.exists()
        old_group.barrier().wait()
        dist.init_process_group("gloo", f"file://{path}", rank=own, world_size=2)
        assert sp.gather(sp.ones(4, mesh=sp.Mesh(2), sbp=sp.S(0))).sum() == 4


def test_a_file_store_is_deleted_with_its_process_group(new_ranks, tmp_path):
    new_ranks(2).run(use_one_file_for_two_jobs, tmp_path / "store", timeout=60)
