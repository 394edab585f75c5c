"""A checkpoint that is written while training goes on. Kills are in test_checkpoint_kills.py."""

import errno
import os
import socket
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from support import models
from support.checkpoints import error, number_in, state
from support.compare import assert_same_state, assert_same_step, pair, rank

import shardplan as sp
from shardplan.checkpoint import tensor_file


def held_up(until):
    write = tensor_file.write
    return mock.patch.object(tensor_file, "write", lambda *args: until.wait() and write(*args))


def train_while_it_writes(path):
    model, batch = models.llama()
    both, go = pair(model, batch, strategy="zero"), threading.Event()
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-2) for each in both]

    def step():
        assert_same_step(*both, batch)
        for optimizer in optimizers:
            optimizer.step()

    step()
    sp.save(path / "at once", model=both[0], optimizer=optimizers[0], seen=[1])
    with held_up(go):
        saving = sp.save_async(path / "later", model=both[0], optimizer=optimizers[0], seen=(seen := [1]))
        seen.append(2)
        step()
        assert not saving.done() and not saving.cancel() and not (path / "later").exists()
        go.set()
        assert sp.load(path / "later", model=both[0], optimizer=optimizers[0]) == {"seen": [1]} and saving.done()
    sp.load(path / "at once", model=both[1], optimizer=optimizers[1])
    step()
    assert_same_state(*both)


@pytest.mark.parametrize("size", [1, 3])
def test_it_holds_the_state_of_the_call(ranks, tmp_path, size):
    ranks(size).run(train_while_it_writes, tmp_path)


def fail_on_one_rank(path):
    def failing():
        with mock.patch.object(tensor_file, "write", side_effect=error(errno.ENOSPC) if rank() else tensor_file.write):
            saving, ended = sp.save_async(path, **state(2)), threading.Event()
            saving.add_done_callback(lambda _: ended.set())
            ended.wait()
        return saving

    sp.save_async(path, **state(1))
    assert number_in(path) == 1
    with pytest.raises(sp.ShardplanError, match=r"On rank 1.*left as it was.*No space"):
        failing().result()
    for call in (sp.save, sp.save_async):
        saving = failing()
        assert rank() or saving.exception()  # One rank's knowing is not enough.
        with pytest.raises(sp.ShardplanError, match=r"save_async to .* has failed.*No space"):
            call(path, **state(3))
        assert number_in(path) == 1
    with pytest.raises(sp.ShardplanError, match="function"):
        sp.save_async(path, step=rank)
    sp.save_async(path, **state(4)).result()
    assert number_in(path) == 4


def test_an_error_is_raised_once_on_every_rank(ranks, tmp_path):
    ranks(2).run(fail_on_one_rank, tmp_path / "run")


def lose_a_rank(path):
    sp.parallelize(torch.nn.Linear(2, 2), torch.ones(2, 2), machine=sp.Machine(), timeout=2)
    with mock.patch.object(tensor_file, "write", (lambda *_: os._exit(1)) if rank() else tensor_file.write):
        return str(sp.save_async(path, **state(1)).exception())


def test_a_rank_that_dies_is_named(new_ranks, tmp_path):
    (message,) = new_ranks(2).run(lose_a_rank, tmp_path / "run", only=[0])
    assert "rank 1 died" in message and not list(tmp_path.iterdir())


LEAVING = """
import sys, time, torch, shardplan
from shardplan.checkpoint import tensor_file
write = tensor_file.write
tensor_file.write = lambda *args: time.sleep(0.5) or (write(*args) if sys.argv[1] == "run" else 1 / 0)
shardplan.save_async(sys.argv[1], step=7)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("path", ["run", "failing"])
def test_the_process_ends_after_the_save_and_with_its_status(tmp_path, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    variables = [os.environ | job | {"RANK": str(each), "GLOO_SOCKET_IFNAME": "lo"} for each in range(2)]
    command = [sys.executable, "-c", LEAVING, path]
    started = [
        subprocess.Popen(command, cwd=tmp_path, env=each, stderr=subprocess.PIPE, text=True) for each in variables
    ]
    for process in started:
        _, errors = process.communicate(timeout=100)
        assert (process.returncode, "ZeroDivisionError" in errors) == (path == "failing",) * 2, errors
    assert sp.load(tmp_path / path) == {"step": 7} if path == "run" else not list(tmp_path.iterdir())
