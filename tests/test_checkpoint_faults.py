"""A checkpoint is whole after any crash, and damage is found before anything is changed."""

import copy
import errno
import itertools
import json
import os
import random
import resource
import signal
import threading
import time
from unittest import mock

import pytest
import torch
from support.compare import rank, whole_mesh
from support.ranks import Ranks
from torch import nn

import shardplan as sp


def state(number):
    """Every entry says which save it is from."""
    return {
        "number": number,
        **{f"x{i}": sp.full((300, 1000), number, mesh=whole_mesh(), sbp=sp.S(i % 2)) for i in range(4)},
    }


def number_in(path):
    loaded = sp.load(path)
    number = loaded.pop("number")
    assert len(loaded) == 4 and all(x.shape == (300, 1000) and (x == number).all() for x in loaded.values())
    return number


def save_and_die(path, number, victim, share, call):
    """The victim is killed after a `share` of a save's time, or else just after its `call`-th fsync."""
    objects, fsync, calls = state(number), os.fsync, iter(range(99))
    for _ in range(2):
        start = time.perf_counter()
        sp.save(path.with_name("timing"), **objects)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    if rank() == victim and call is None:
        threading.Timer(share * (time.perf_counter() - start), die).start()
    elif rank() == victim:
        os.fsync = lambda descriptor: (fsync(descriptor), next(calls) == call and die())
    sp.save(path, **objects)
    time.sleep(0.1)
    die()


def test_a_kill_leaves_the_old_checkpoint_or_the_new_one(tmp_path, request):
    chance, path, held, outcomes = random.Random(0), tmp_path / "run", None, []
    # The first three are in a first save: with data written, with the manifest in its draft, and after the rename.
    kills = [(1, 0, 0), (0, 0, 4), (0, 0, 5), (0, 0, 3), (0, 0, 4)]
    kills += [(chance.randrange(2), chance.uniform(0, 1.2), None) for _ in range(request.config.getoption("--kills"))]
    for number, kill in enumerate(kills):
        with pytest.raises(AssertionError, match=r"died|RankLost"):
            Ranks(2, patience=0.05).run(save_and_die, path, number, *kill)
        found = number_in(path) if path.exists() else None
        assert found in (held, number)
        outcomes.append(found == number)
        held = found
    assert outcomes[:5] == [False, False, True, False, True]
    print(
        f"\nOf {len(kills) - 5} kills at random times, {sum(outcomes[5:])} left the new checkpoint, and the rest the "
        "old one."
    )
    sp.save(path, step=1)
    assert len(list(path.iterdir())) == 2 and not path.with_name(".run.draft").exists()


def failing_saves(path):
    sp.save(path, **state(1))
    before, limits = sorted(path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20 if rank() else limits[0], limits[1]))
    with pytest.raises(sp.ShardplanError, match=r"On rank 1: Saving to .* left as it was.*too large"):
        sp.save(path, **state(2))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("os.fsync", side_effect=[None, full]), pytest.raises(sp.ShardplanError, match="No space left"):
        sp.save(path, **state(2))
    for call, message in [
        (lambda: sp.save(path, step=1, odd={"f": print if rank() else 0}), "On rank 1: odd/f is a builtin"),
        (lambda: sp.save(path / str(rank()), step=1), "disagree on the path"),
        (lambda: sp.save(path, **{f"step{rank()}": 1}), "disagree on the object step0"),
        (lambda: sp.save({"step": 1}), "The path comes first"),
        (lambda: sp.save(path, x=torch.empty(1, device="meta")), "can't be stored"),
        (lambda: sp.save(path / "manifest.json", step=1), "File exists"),
        (lambda: sp.load(path, x0=torch.empty(300, 1000 + rank())), r"On rank 1: .* \(300, 1000\) there"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            call()
    torch.distributed.barrier()
    assert number_in(path) == 1 and sorted(path.rglob("*")) == before


def test_a_full_disk_or_bad_input_leaves_the_old_checkpoint(ranks, tmp_path):
    ranks(2).run(failing_saves, tmp_path / "run")


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    sp.save(tmp_path, step=1)
    sp.save(tmp_path, step=2)
    assert sp.load(tmp_path) == {"step": 2} and (tmp_path / "notes.txt").read_text() == "mine"
    (other := tmp_path / "other").mkdir()
    (other / "manifest.json").write_text("{}")
    with pytest.raises(sp.ShardplanError, match="not a checkpoint's"):
        sp.save(other, step=1)


def objects(widths=(3, 4, 4), kind=torch.optim.Adam, order=list):
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))
    optimizer = kind(order(list(model.parameters())), lr=random.random())
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5), "model": model, "optimizer": optimizer}


def data_file(path):
    return next(path.rglob("*.safetensors"))


def flip_a_bit(path):
    data = bytearray(data_file(path).read_bytes())
    data[-9] ^= 1
    data_file(path).write_bytes(data)


def editing(change):
    def edit(path):
        change(fields := json.loads((path / "manifest.json").read_text()))
        (path / "manifest.json").write_text(json.dumps(fields))

    return edit


def swapped(params):
    return [params[i] for i in (0, 3, 2, 1)]


FAULTS = {
    "a flipped bit": (flip_a_bit, {}, r"rank-0\.safetensors has been altered"),
    "a truncated file": (lambda path: os.truncate(data_file(path), 99), {}, r"rank-0\.safetensors is truncated"),
    "a missing file": (lambda path: data_file(path).unlink(), {}, r"rank-0\.safetensors is missing"),
    "no manifest": (lambda path: (path / "manifest.json").unlink(), {}, "not a checkpoint: it has no manifest"),
    "half a manifest": (lambda path: os.truncate(path / "manifest.json", 99), {}, r"manifest\.json: This is not JSON"),
    "an altered value": (editing(lambda m: m["objects"]["step"].update(states=[8])), {}, r"manifest\.json: .* altered"),
    "a missing field": (editing(lambda m: m.pop("files")), {}, "not as Shardplan writes it"),
    "a newer format": (editing(lambda m: m.update(version=2)), {}, "'version' is 2.* newer format"),
    "a path upward": (editing(lambda m: m["files"][0].update(path="../x")), {}, "outside its folder"),
    "an absolute path": (editing(lambda m: m["files"][0].update(path="/x")), {}, "outside its folder"),
    "other shapes": (str, {"widths": (3, 4, 5)}, r"another model: 1\.weight is \(4, 4\) there and \(5, 4\) here"),
    "more layers": (str, {"widths": (3, 4, 4, 4)}, r"another model: 2\.bias and 1 more can be found only here"),
    "another optimizer": (str, {"kind": torch.optim.SGD}, "lacks the 'dampening' of a SGD"),
    "another order": (str, {"order": swapped}, r"parameter 1 is 0\.bias \(4,\) there and 1\.bias"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_load_names_the_fault_and_changes_nothing(tmp_path, fault):
    damage, settings, message = FAULTS[fault]
    sp.save(tmp_path, step=7, **objects())
    damage(tmp_path)
    ours = objects(**settings)

    def snapshot():
        return repr(copy.deepcopy([each.state_dict() for each in ours.values()])), torch.get_rng_state().tolist()

    before = snapshot()
    with pytest.raises(sp.ShardplanError, match=message):
        sp.load(tmp_path, **ours)
    assert snapshot() == before


def test_an_object_that_refuses_its_state_undoes_the_load(tmp_path):
    sp.save(tmp_path, **objects(), scaler=torch.amp.GradScaler("cpu", enabled=False))
    ours = objects()
    before = ours["scheduler"].state_dict(), ours["model"][0].weight.tolist()
    with pytest.raises(sp.ShardplanError, match="source state dict is empty"):
        sp.load(tmp_path, **ours, scaler=torch.amp.GradScaler("cpu"))
    assert (ours["scheduler"].state_dict(), ours["model"][0].weight.tolist()) == before
    with pytest.raises(sp.ShardplanError, match="Did you mean 'model'"):
        sp.load(tmp_path, modle=ours["model"])
