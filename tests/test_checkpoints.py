"""Checkpoints resume a run, under any plan, and turn into ordinary files."""

import collections
import contextlib
import copy
import functools
import json
import math
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from support import models
from support.checkpoints import Average, Holder
from support.compare import SLOW_CORES, assert_near, pair, rank, whole_mesh
from support.runs import Run
from support.shards import scatter
from torch import nn

import shardplan as sp
from shardplan import B, P, S, dgc

STORED = Path(__file__).parent / "stored"


def resume_exactly(path, kind, parallel):
    if not parallel:
        torch.manual_seed(rank())
    unbroken = Run(kind, dropout=0.2, parallel=parallel).train(2)
    sp.save(path, **unbroken.objects(), step=2)
    unbroken.train(2)
    torch.manual_seed(99)
    resumed = Run(kind, dropout=0.2, parallel=parallel, **{"plan": path} if parallel else {}).train(kind == "adafactor")
    assert sp.load(path, **resumed.objects()) == {"step": 2}
    torch.testing.assert_close(resumed.train(2).tensors(), unbroken.tensors(), rtol=0, atol=0)
    assert resumed.scheduler.state_dict() == unbroken.scheduler.state_dict()
    assert not parallel or bool(sp.plan_of(resumed.model).compressed) == (kind in ("dgc", "feedback"))


@pytest.mark.parametrize(
    ("kind", "parallel"), [("adamw", True), ("adafactor", True), ("dgc", True), ("dgc", False), ("feedback", True)]
)
def test_resuming_is_bit_identical(ranks, tmp_path, kind, parallel):
    ranks(2).run(resume_exactly, tmp_path / "run", kind, parallel)


def save_half_way(path, kind, parallel=True):
    run = Run(kind, parallel=parallel).train(2)
    before = run.tensors(), torch.get_rng_state()
    sp.save(path, **run.objects())
    torch.testing.assert_close((run.tensors(), torch.get_rng_state()), before, rtol=0, atol=0)
    return before[0], run.train(2).tensors()


def resume_elsewhere(path, kind, saved, final=None, **settings):
    run = Run(kind, **settings)
    sp.load(path, **run.objects())
    torch.testing.assert_close(run.tensors(), saved, rtol=0, atol=0 if final else 1e-14)
    run.train(2)
    if final:
        torch.testing.assert_close(run.tensors(), final, rtol=1e-8, atol=1e-10)
    elif not settings.get("parallel", True):
        assert all(x.isfinite().all() for x in run.tensors().values())


@pytest.mark.parametrize("kind", ["adamw", "adafactor"])
def test_resuming_on_other_ranks_matches_to_rounding(ranks, tmp_path, kind):
    (saved, final), _ = ranks(2).run(save_half_way, tmp_path, kind)
    resume_elsewhere(tmp_path, kind, saved, final, parallel=False)
    ranks(3).run(resume_elsewhere, tmp_path, kind, saved, final, pins={"*.experts": S(1)})
    if kind == "adamw":
        ranks(4).run(
            resume_elsewhere, tmp_path, kind, saved, final, mesh=sp.Mesh((2, 2)), pins={"*.experts": (S(0), S(2))}
        )


@pytest.mark.parametrize("parallel", [False, True], ids=["plain", "parallelized"])
def test_on_other_ranks_the_residuals_keep_their_mean(ranks, tmp_path, parallel):
    (saved, _), _ = ranks(2).run(save_half_way, tmp_path, "dgc", parallel)
    assert any("residual" in name and x.any() for name, x in saved.items())
    for each in (False, True):
        ranks(3).run(resume_elsewhere, tmp_path, "dgc", saved, parallel=each)


def no_longer_compressed(path):
    w = nn.Parameter(torch.zeros(100))
    optimizer, w.grad = dgc.DGCMomentum([w], 1.0, 0.0, sparsity=0.9, min_numel=0), torch.arange(100.0) + 2 * rank()
    optimizer.step()
    sp.save(path, w=w, optimizer=optimizer)
    w = sp.zeros(100, mesh=whole_mesh(), sbp=S(0)).requires_grad_()
    sp.load(path, w=w, optimizer=(optimizer := dgc.DGCMomentum([w], 1.0)))
    w.grad = torch.zeros_like(w)
    optimizer.step()
    assert torch.equal(sp.gather(-w), torch.arange(100.0) + 1)


def test_a_residual_is_applied_where_a_new_plan_does_not_compress(ranks, tmp_path):
    ranks(2).run(no_longer_compressed, tmp_path)


def between_layouts(path):
    mesh, whole = sp.Mesh((2, 2)), torch.arange(12 * 10 * 3.0).view(12, 10, 3)
    layouts = [(S(0), S(1)), (S(1, outer=2), P), (S(2), S(2)), (B, S(0, 2, 2)), (P, B)]
    sp.save(path, **{f"x{i}": scatter(whole, each, mesh) for i, each in enumerate(layouts)})
    assert [x.sbp for x in sp.load(path).values()] == layouts
    for limit in (1 << 20, 100):
        for layout in layouts:
            targets = {f"x{i}": sp.empty(whole.shape, mesh=mesh, sbp=layout, dtype=torch.float64) for i in range(5)}
            with mock.patch("shardplan.checkpoint.pieces._BYTES_AT_ONCE", limit):
                sp.load(path, **targets)
            assert all(torch.equal(sp.gather(x), whole.double()) for x in targets.values())
    return whole


def test_any_layout_loads_into_any_other(ranks, tmp_path):
    whole, *_ = ranks(4).run(between_layouts, tmp_path)
    assert all(torch.equal(x, whole) for x in sp.load(tmp_path).values())


class WithExtraState(nn.Linear):
    seen = None

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_values_and_objects_of_every_kind(tmp_path, monkeypatch):
    values = {
        "path": "a keyword may have this name",
        "numbers": [7, 1 << 80, 0.1, math.inf, True, None, 1j, "naïve \ud800"],
        "nested": {1: (2, 3), (4, "5"): {6}, "dict": collections.Counter("aab"), "tensor": b"\0\xff"},
        "others": [torch.bfloat16, torch.Size([2]), torch.device("cpu"), Path("a/b")],
    }
    tensors = [
        torch.randn(3, 5).T,
        torch.empty(0, 2),
        torch.tensor(True),
        torch.randn(2, dtype=torch.complex128).conj(),
    ]
    tensors += [
        torch.randn(3).bfloat16(),
        torch.eye(3).to_sparse(),
        torch.randn(1).expand(3),
        torch.randn(1200, 1000)[:, 1:],
    ]
    model, generator, scaler = WithExtraState(2, 2), torch.Generator().manual_seed(5), torch.amp.GradScaler("cpu", 8.0)
    model.seen = torch.ones(2)
    sp.save(
        tmp_path,
        model=torch.compile(model),
        generator=generator,
        scaler=scaler,
        tensors=tensors,
        array=np.arange(3),
        **values,
    )
    drawn = random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=generator)

    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    loaded = sp.load(
        tmp_path,
        model=(model := WithExtraState(2, 2)),
        generator=generator,
        scaler=(scaler := torch.amp.GradScaler("cpu")),
    )
    assert drawn == (random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=generator))
    torch.testing.assert_close(loaded.pop("tensors"), tensors, rtol=0, atol=0)
    assert (loaded.pop("array").tolist(), model.seen.tolist(), scaler.get_scale()) == ([0, 1, 2], [1, 1], 8.0)
    assert loaded == values and type(loaded["nested"]["dict"]) is collections.Counter
    (file,) = tmp_path.rglob("*.safetensors")
    assert torch.equal(safetensors.torch.load_file(file)["model/weight"], model.weight)


def test_tensors_that_are_passed_are_filled_in_place(tmp_path):
    sp.save(tmp_path, ema={"decay": 0.9, "weights": [torch.ones(2)]})
    loaded = sp.load(tmp_path, ema={"weights": [target := torch.zeros(2)]})["ema"]
    assert target.tolist() == [1, 1] and loaded["weights"][0] is target and loaded["decay"] == 0.9
    with pytest.raises(sp.ShardplanError, match="ema/biases is no tensor there"):
        sp.load(tmp_path, ema={"biases": target})


def test_unusual_names_and_states_come_back(tmp_path):
    def objects(number):
        model = nn.Linear(2, 2)
        model.register_buffer("graph", (number * torch.eye(2)).to_sparse())
        with torch.inference_mode():
            inferred = torch.full((2, 3), number).T
        alike = {1: torch.full((2,), number), "1": torch.full((2,), 2 * number), "\ud800": torch.tensor(number)}
        counts = Holder(collections.Counter(a=number))
        return {"model": model, "counts": counts, "__metadata__": inferred, "alike": alike}

    deep = functools.reduce(lambda inner, _: {"a": inner}, range(100), 7)
    sp.save(tmp_path, **(saved := objects(1.0)), deep=deep)
    ours = objects(5.0)
    assert sp.load(tmp_path, **ours)["deep"] == deep
    assert ours.pop("counts").state == saved.pop("counts").state
    torch.testing.assert_close(ours.pop("model").state_dict(), saved.pop("model").state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(saved)


def test_a_load_reuses_the_optimizers_memory_and_fills_an_average(tmp_path):
    def trained():
        model = nn.Linear(100, 100)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(100)).square().sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer, "average": Average()}

    sp.save(tmp_path, **(saved := trained()))
    ours = trained()
    before = ours["optimizer"].state[ours["model"].weight]["exp_avg"]
    sp.load(tmp_path, **ours)
    assert ours["optimizer"].state[ours["model"].weight]["exp_avg"] is before
    for name in saved:
        torch.testing.assert_close(ours[name].state_dict(), saved[name].state_dict(), rtol=0, atol=0)


def values_by_rank(path):
    own = {"position": rank(), "seen": torch.arange(rank() + 1), "noise": torch.full((2,), rank())}
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1 + rank())
    sp.save(path, own=own, loader=Holder({"position": rank()}), optimizer=optimizer, step=7)
    torch.testing.assert_close(sp.load(path, own=None, loader=(loader := Holder({})))["own"], own)
    assert loader.state == {"position": rank()}


def without_values_by_rank(path):
    loader, optimizer = Holder({}), torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=5)
    for objects, names in [
        ({}, "own=None"),
        ({"loader": loader}, "loader=None, own=None"),
        ({"own": None, "optimizer": optimizer}, "optimizer=None"),
    ]:
        with pytest.raises(sp.ShardplanError, match=rf"differed between the 2 ranks.* leave it out with .*, {names}\)"):
            sp.load(path, **objects)
    assert (loader.state, optimizer.param_groups[0]["lr"]) == ({}, 5)
    assert sp.load(path, own=None) == sp.load(path, own=None, loader=None) == {"step": 7}


def test_each_rank_gets_its_own_values_back_and_other_ranks_must_leave_them_out(ranks, tmp_path):
    ranks(2).run(values_by_rank, tmp_path)
    without_values_by_rank(tmp_path)
    ranks(3).run(without_values_by_rank, tmp_path)


def with_buffers():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("seen", torch.zeros(()))
    return model


def buffers_by_rank(folder):
    wrapped = nn.parallel.DistributedDataParallel(model := with_buffers())
    wrapped(torch.randn(4, 2) + rank()).sum().backward()
    sp.save(folder / "statistics", model=model)
    model.seen += rank()
    sp.save(folder / "wrapped", model=wrapped)
    sp.save(folder / "bare", model=model)
    return model.state_dict()


def test_of_buffers_that_ddp_would_broadcast_rank_0s_count(ranks, tmp_path):
    first, _ = ranks(2).run(buffers_by_rank, tmp_path)
    for name in ("statistics", "wrapped"):
        sp.load(tmp_path / name, model=(model := with_buffers()))
        torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)
    with pytest.raises(sp.ShardplanError, match=r"model differed .* export"):
        sp.load(tmp_path / "bare", model=with_buffers())


def resume_as_the_docs_do(folder):
    page = (Path(__file__).parent.parent / "docs/checkpoints.md").read_text()
    unmeasured = mock.patch.object(sp, "parallelize", functools.partial(sp.parallelize, machine=SLOW_CORES))
    with contextlib.chdir(folder), mock.patch.dict(os.environ, WORLD_SIZE=str(dist.get_world_size())), unmeasured:
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    return names["done"], names["plan"] is not None, sp.full_state_dict(names["model"])


def test_the_docs_way_to_resume_works_on_any_number_of_ranks(ranks, tmp_path):
    first, same, other = (ranks(size).run(resume_as_the_docs_do, tmp_path)[0] for size in (2, 2, 3))
    assert [each[:2] for each in (first, same, other)] == [(0, False), (4, True), (4, False)]
    torch.testing.assert_close(other[2], first[2], rtol=0, atol=0)


def to_ordinary_files(folder):
    model, plain = pair(*models.gpt2(), strategy="tensor")
    whole = sp.full_state_dict(model)
    assert {type(x) for x in whole.values()} == {torch.Tensor} and whole["lm_head.weight"] is whole[
        "transformer.wte.weight"
    ]
    torch.testing.assert_close(whole, plain.state_dict(), rtol=0, atol=0)
    model.load_state_dict(new := models.gpt2()[0].state_dict())
    copy.deepcopy(model).save_pretrained(folder / "pretrained")
    torch.testing.assert_close(
        transformers.GPT2LMHeadModel.from_pretrained(folder / "pretrained").state_dict(), new, rtol=0, atol=0
    )
    sp.save(folder / "run", model=model)
    dcp.save(new, checkpoint_id=folder / "stock")
    for attempt in (
        lambda: torch.save(model.state_dict(), folder / "model.pt"),
        lambda: dcp.save(model.state_dict(), checkpoint_id=folder / "refused"),
        lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "stock"),
    ):
        with pytest.raises((sp.ShardplanError, dcp.CheckpointException), match=r"shardplan\.save\(path"):
            attempt()
    with pytest.raises(RuntimeError):
        safetensors.torch.save_file(model.transformer.h[0].state_dict(), folder / "refused.safetensors")
    return new


def test_ordinary_files_hold_the_whole_model(ranks, tmp_path):
    state, _ = ranks(2).run(to_ordinary_files, tmp_path)
    subprocess.run([sys.executable, "-m", "shardplan", "export", tmp_path / "run", tmp_path / "out"], check=True)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), state, rtol=0, atol=0)
    stored = json.loads((tmp_path / "run/manifest.json").read_text())["tensors"]
    assert sum(name.startswith("model/") for name in stored) == len(state) - 1  # The tied weight, once.


def test_two_tensors_are_not_loaded_into_a_tied_one(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    sp.save(tmp_path / "run", model=model)
    model[1].weight = model[0].weight
    with pytest.raises(sp.ShardplanError, match=r"0\.weight and 1\.weight are tied here"):
        sp.load(tmp_path / "run", model=model)


def open_version_1():
    expected = safetensors.torch.load_file(STORED / "checkpoint-1.safetensors")
    run = Run(
        "dgc", parallel=dist.is_initialized(), **{"plan": STORED / "checkpoint-1"} if dist.is_initialized() else {}
    )
    assert sp.load(STORED / "checkpoint-1", **run.objects()) == {"step": 2, "best": (math.inf, "none")}
    for name, x in run.tensors().items():
        assert_near(x, expected.pop(name), name, tolerance=1e-14)
    assert not expected and run.scheduler.last_epoch == run.optimizer.param_groups[0]["steps_taken"] == 2


def test_a_checkpoint_of_format_version_1_opens(ranks):
    open_version_1()
    ranks(2).run(open_version_1)


def test_a_checkpoint_of_format_version_1_can_be_saved_over(tmp_path):
    path = shutil.copytree(STORED / "checkpoint-1", tmp_path / "run")
    (old,) = path.glob("data-*")
    sp.save(path, step=3)
    assert sp.load(path) == {"step": 3} and not old.exists()
