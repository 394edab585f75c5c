"""States that say which save they are from, and ways to step into a save or a load."""

import contextlib
import errno
import json
import os
from unittest import mock

import torch
import torch.distributed as dist

import shardplan as sp
from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.manifest import Checkpoint


def state(number):
    """Every entry is `number`."""
    mesh = sp.Mesh(dist.get_world_size() if dist.is_initialized() else 1)
    shards = {f"x{i}": sp.full((300, 100), number, mesh=mesh, sbp=sp.S(i % 2)) for i in range(4)}
    return {"number": number, **shards}


def number_of(objects):
    """The one number that all entries have."""
    found = {objects["number"]}
    for i in range(4):
        whole = sp.gather(objects[f"x{i}"])
        found |= {whole.min().item(), whole.max().item()}
    assert len(found) == 1, f"a mix of {found}"
    return found.pop()


def number_in(path):
    return number_of(sp.load(path, **state(-1)))


def data_folder(path):
    return path / os.path.dirname(json.loads((path / "manifest.json").read_text())["files"][0]["path"])


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Average:
    """It loads in place, as moving averages of weights do."""

    def __init__(self):
        self.tensors = [torch.randn(3), torch.randn(100, 100)]

    def state_dict(self):
        return {"tensors": self.tensors}

    def load_state_dict(self, state):
        for x, saved in zip(self.tensors, state["tensors"], strict=True):
            x.copy_(saved)


@contextlib.contextmanager
def after(owner, name, action):
    """Run `action` once, when the first call of that function has returned."""
    function, pending = getattr(owner, name), [action]

    def wrapped(*args, **kwargs):
        result = function(*args, **kwargs)
        if pending:
            pending.pop()()
        return result

    with mock.patch.object(owner, name, wrapped):
        yield
    assert not pending, f"{name} was not called"


def after_writing(action):
    return after(tensor_file, "write", action)


def after_reading_a_tensor(action):
    """The first that a load fills: the random state is read earlier, into new tensors."""
    function, pending = Checkpoint.read, [action]

    def wrapped(checkpoint, name, *args):
        result = function(checkpoint, name, *args)
        if name == "x0" and pending:
            pending.pop()()
        return result

    return mock.patch.object(Checkpoint, "read", wrapped)


def error(number):
    return OSError(number, os.strerror(number))


def file_system(locks):
    """Without `locks`, as Lustre is when it is mounted with noflock."""
    return contextlib.nullcontext() if locks else mock.patch("fcntl.flock", side_effect=error(errno.ENOSYS))
