"""Bad input and damage are found before anything is changed, and the user's own files are kept."""

import errno
import functools
import itertools
import json
import os
import random
import resource
import traceback
from unittest import mock

import numpy as np
import optree
import pytest
import torch
import xxhash
from support.checkpoints import Average, after_writing, data_folder, number_in, number_of, state
from support.compare import rank
from torch import nn

import shardplan as sp


def failing_saves(path):
    sp.save(path, **state(1))
    before, limits = sorted(path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16 if rank() else limits[0], limits[1]))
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
        (lambda: (sp.load if rank() else sp.save)(path), "disagree on the call"),
        (lambda: sp.save({"step": 1}), "The path comes first"),
        (lambda: sp.save(path, x=torch.empty(1, device="meta")), "can't be stored"),
        (lambda: sp.save(path / "manifest.json", step=1), "File exists"),
        (lambda: sp.load(path, x0=torch.empty(300, 100 + rank())), r"On rank 1: .* \(300, 100\) there"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            call()
    torch.distributed.barrier()
    assert number_in(path) == 1 and sorted(path.rglob("*")) == before


def test_a_full_disk_or_bad_input_leaves_the_old_checkpoint(ranks, tmp_path):
    ranks(2).run(failing_saves, tmp_path / "run")


def nested(depth, around):
    return functools.reduce(lambda inner, _: around(inner), range(depth), 0)


class WithoutGroups(torch.optim.SGD):
    def state_dict(self):
        return {"state": {}}


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("shardplan.ir.files.MOST_BYTES", 1 << 20)
    sp.save(tmp_path, step=1)
    (loop := []).append(loop)
    for given, message in [
        ({"x": nested(200, lambda x: {"a": x})}, r"x/a/a.* nested over 100 deep.* Flatten it"),
        ({"x": nested(200, lambda x: (x,))}, "nested over 100 deep"),
        ({"x": loop}, "holds itself"),
        ({"x": [-(10**5000)]}, "x/0 has too many digits"),
        ({"x": "a" * (1 << 20)}, "over 1 MiB"),
        ({"x": WithoutGroups([torch.ones(1)])}, "could not be loaded.* state of x.*param_groups"),
        ({"torch's random state": 1}, "Choose another keyword"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.save(tmp_path, step=2, **given)
    assert sp.load(tmp_path) == {"step": 1} and len(list(tmp_path.iterdir())) == 2


def test_the_users_files_are_kept(tmp_path):
    path, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    theirs = ["run/notes.txt", "run/data-2026123001005400/rank-0.safetensors", ".new.draft/manifest.json"]
    theirs = [tmp_path / each for each in theirs]
    for each in theirs:
        each.parent.mkdir(exist_ok=True)
        each.write_text("mine")
    sp.save(tmp_path / "new", step=1)
    sp.save(path, step=1)
    theirs.append(data_folder(path) / "notes.txt")
    theirs[-1].write_text("mine")
    sp.save(path, step=2)
    data_folder(path).rename(elsewhere)
    data_folder(path).symlink_to(elsewhere)
    sp.save(path, step=3)
    assert sp.load(path) == {"step": 3} and {each.read_text() for each in theirs} == {"mine"}
    assert os.listdir(theirs[-1].parent) == ["notes.txt"] and os.listdir(elsewhere) == ["rank-0.safetensors"]


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"about": "shardplan checkpoint"}', "not JSON"])
def test_the_users_manifest_is_kept(tmp_path, text):
    sp.save(tmp_path, step=1)
    (tmp_path / "manifest.json").write_text(text)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(sp.ShardplanError, match=r"not a checkpoint's\. Choose another folder"):
        sp.save(tmp_path, step=2)
    assert (tmp_path / "manifest.json").read_text() == text and sorted(tmp_path.rglob("*")) == before


def test_a_manifest_that_the_user_writes_during_a_save_is_kept(tmp_path):
    writing = after_writing(lambda: (tmp_path / "manifest.json").write_text("mine"))
    with writing, pytest.raises(sp.ShardplanError, match="not a checkpoint's"):
        sp.save(tmp_path, step=1)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_a_reformatted_or_damaged_checkpoint_can_be_saved_over(tmp_path):
    sp.save(tmp_path, step=1)
    manifest = tmp_path / "manifest.json"
    text = json.dumps(json.loads(manifest.read_text()), indent=2, sort_keys=True)
    manifest.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert sp.load(tmp_path) == {"step": 1}
    sp.save(tmp_path, step=2)
    os.truncate(manifest, 99)
    sp.save(tmp_path, step=3)
    assert sp.load(tmp_path) == {"step": 3} and len(list(tmp_path.iterdir())) == 2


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


def forging(change):
    """An edit that also mends the checksum."""

    def with_checksum(fields):
        change(fields)
        fields["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps({**fields, "xxh3": None}, sort_keys=True).encode())

    return editing(with_checksum)


def forging_object(name, **fields):
    return forging(lambda m: m["objects"][name].update(fields))


def forging_weight(**fields):
    return forging(lambda m: m["tensors"]["model/1.weight"].update(fields))


def linking(part):
    def link(path):
        inside = part(path)
        inside.symlink_to(inside.rename(path.with_name("outside")))

    return link


def make_a_pipe(path):
    (file := data_file(path)).unlink()
    os.mkfifo(file)


def swapped(params):
    return [params[i] for i in (0, 3, 2, 1)]


ESCAPE, SHOWN = "\x1b[2J\x9b", r"\\x1b\[2J\\x9b"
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
    "a linked folder": (linking(data_folder), {}, "symbolic link puts outside its folder"),
    "a linked file": (linking(data_file), {}, "symbolic link puts outside its folder"),
    "a pipe for a file": (make_a_pipe, {}, r"rank-0\.safetensors is missing"),
    "a size as text": (forging(lambda m: m["files"][0].update(size="1")), {}, r"Expected `int`.*files\[0\]\.size"),
    "no writers field": (forging(lambda m: m["tensors"]["model/1.weight"].pop("writers")), {}, "field `writers`"),
    "no writers": (forging_weight(writers=[]), {}, r"writers of model/1\.weight"),
    "a writer twice": (forging_weight(writers=[0, 0]), {}, r"writers of model/1\.weight"),
    "a huge tensor": (forging_weight(shape=[1 << 40, 4]), {}, "larger than the files"),
    "another dtype": (forging_weight(dtype="int32"), {}, r"does not hold model/1\.weight"),
    "a lost tensor": (forging(lambda m: m["tensors"].pop("optimizer/state/3/exp_avg")), {}, "exp_avg is not listed"),
    "no random state": (forging(lambda m: m["objects"].pop("NumPy's random state")), {}, "lacks NumPy's random state"),
    "a wrong random state": (forging_object("NumPy's random state", states=[7]), {}, "load failed"),
    "no state": (forging_object("step", states=[]), {}, "length >= 1"),
    "a state too many": (forging_object("step", states=[7, 8]), {}, "step has 2 states"),
    "an unknown type": (forging_object("scheduler", states=[{"pickle": ""}]), {}, "state of scheduler.*pickle"),
    "no groups": (forging_object("optimizer", states=[{"dict": [["state", {"dict": []}]]}]), {}, "param_groups"),
    "escapes in a path": (forging(lambda m: m["files"][0].update(path=f"{ESCAPE}/rank-0.safetensors")), {}, SHOWN),
    "escapes in a class": (forging_object("model", **{"class": ESCAPE}), {"widths": (3, 4, 5)}, SHOWN),
    "escapes in a key": (forging(lambda m: m["objects"]["model"]["states"][0]["dict"].append([ESCAPE, 1])), {}, SHOWN),
    "escapes in a tensor": (forging(lambda m: m["tensors"].update({ESCAPE: m["tensors"]["model/0.bias"]})), {}, SHOWN),
    "escapes in a device": (forging_object("step", states=[{"device": ESCAPE}]), {}, SHOWN),
    "other shapes": (str, {"widths": (3, 4, 5)}, r"another model: 1\.weight is \(4, 4\) there and \(5, 4\) here"),
    "more layers": (str, {"widths": (3, 4, 4, 4)}, r"another model: 2\.bias and 1 more can be found only here"),
    "another optimizer": (str, {"kind": torch.optim.SGD}, "lacks the 'dampening' of a SGD"),
    "another order": (str, {"order": swapped}, r"parameter 1 is 0\.bias \(4,\) there and 1\.bias"),
}


def snapshot(objects):
    states = [each.state_dict() for each in objects.values()]
    states += [torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()]
    return optree.tree_map(lambda x: x.tolist() if isinstance(x, torch.Tensor) else x, states)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_load_names_the_fault_and_changes_nothing(tmp_path, fault):
    damage, settings, message = FAULTS[fault]
    sp.save(path := tmp_path / "run", step=7, **objects())
    damage(path)
    before = snapshot(ours := objects(**settings))
    with pytest.raises(sp.ShardplanError, match=message) as caught:
        sp.load(path, **ours)
    assert snapshot(ours) == before
    assert not set("\x1b\x9b") & set("".join(traceback.format_exception(caught.value)))


def without_a_shard(path):
    sp.save(path, **state(1))
    manifest = (path / "manifest.json").read_bytes()
    for change, message in [
        (lambda m: m["tensors"]["x3"]["writers"].pop(), "writers of x3 don't hold each of its shards"),
        (lambda m: m["files"][1].update(m["files"][0]), "rank 1's file is"),
    ]:
        torch.distributed.barrier()
        if not rank():
            (path / "manifest.json").write_bytes(manifest)
            forging(change)(path)
        with pytest.raises(sp.ShardplanError, match=message):
            sp.load(path, **(ours := state(0)))
        assert number_of(ours) == 0


def test_a_manifest_that_leaves_out_a_shard_is_refused(ranks, tmp_path):
    ranks(2).run(without_a_shard, tmp_path)


class Picky(nn.Linear):
    refuses = False

    def get_extra_state(self):
        return self.refuses

    def set_extra_state(self, state):
        if state != self.refuses:
            raise ValueError("not for me")


def refuse(*_):
    raise ValueError("not for me")


@pytest.mark.parametrize("refuser", ["scaler", "picky", "optimizer", "generator", "expanded"])
def test_an_object_that_refuses_its_state_undoes_the_load(tmp_path, refuser):
    def all_objects():
        others = {
            "picky": Picky(2, 2),
            "expanded": nn.Linear(2, 2),
            "scaler": torch.amp.GradScaler("cpu", enabled=False),
        }
        return {"average": Average(), **objects((3, 100, 100)), **others}

    sp.save(tmp_path, **all_objects(), generator=torch.Generator())
    ours, generator = all_objects(), torch.Generator()
    if refuser == "scaler":
        ours["scaler"] = torch.amp.GradScaler("cpu")
    elif refuser == "picky":
        ours["picky"].refuses = True
    elif refuser == "optimizer":
        ours["optimizer"].register_load_state_dict_pre_hook(refuse)
    elif refuser == "generator":
        forging_object("generator", states=[{"tensor": "picky/bias"}])(tmp_path)
    else:
        ours["expanded"].bias.data = torch.zeros(1).expand(2)
    before = snapshot(ours)
    with pytest.raises(sp.ShardplanError, match=r"source state dict is empty|not for me|RNG state|bias is .* expanded"):
        sp.load(tmp_path, **ours, generator=generator)
    assert snapshot(ours) == before


def test_a_misspelt_keyword_gets_a_guess(tmp_path):
    sp.save(tmp_path, **objects())
    with pytest.raises(sp.ShardplanError, match="Did you mean 'model'"):
        sp.load(tmp_path, modle=objects()["model"])
