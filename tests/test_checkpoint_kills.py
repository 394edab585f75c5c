"""A job is killed while it saves. No checkpoint is lost or mixed, and no load beside it is left half done."""

import collections
import contextlib
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from support.checkpoints import file_system, number_in, number_of, state
from support.compare import rank
from support.ranks import Ranks

import shardplan as sp


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill(function, *args):
    """The other rank may be the first to report it, from a save or from a broadcast of the test's."""
    with pytest.raises(AssertionError, match=r"^rank \d: the process died|RankLost|Connection \w+ by peer|Broken pipe"):
        Ranks(2, patience=0.02).run(function, *args)


def save_and_die(path, number, victim, call):
    """The victim is killed just after its `call`-th fsync."""
    fsync, calls = os.fsync, itertools.count()
    if rank() == victim:
        os.fsync = lambda descriptor: (fsync(descriptor), next(calls) == call and die())
    sp.save(path, **state(number))


def test_a_kill_at_each_step_leaves_the_old_checkpoint_or_the_new_one(tmp_path):
    path, found = tmp_path / "run", []
    # A first save: with data written, committed in its draft, and renamed. A later one: before and after its commit.
    for number, moment in enumerate([(1, 0), (0, 4), (0, 5), (0, 3), (0, 4)]):
        kill(save_and_die, path, number, *moment)
        found.append(number_in(path) if path.exists() else None)
        assert len(list(tmp_path.rglob("rank-0.safetensors"))) <= 2
    assert found == [None, None, 2, 2, 4]
    sp.save(path, step=1)
    assert list(tmp_path.iterdir()) == [path] and len(list(path.iterdir())) == 2


def on_rank_0(value):
    dist.broadcast_object_list(values := [value])
    return values[0]


def save_in_the_background(path, **objects):
    """Training goes on meanwhile."""
    saving = sp.save_async(path, **objects)
    for _ in range(3):
        sp.gather(objects["x0"].add_(1))
    saving.result()


def logged_save(path, log, save=sp.save):
    """A save's number is the time at which it began. The log has how and when it ended."""
    number = on_rank_0(time.monotonic_ns())
    try:
        save(path, **state(number))
        outcome = "saved"
    except sp.ShardplanError as error:
        if "Another job is saving" not in str(error):
            raise
        outcome = "refused"
    if not rank():
        with open(log, "a") as file:
            file.write(f"{outcome} {number} {time.monotonic_ns()}\n")


def save_until_killed(path, scratch, locks, victim, share, save):
    """The victim is killed after a `share` of a save's time."""
    for _ in range(2):
        start = time.perf_counter()
        logged_save(scratch / "timing", os.devnull, save)
    seconds = time.perf_counter() - start
    if not rank():
        (scratch / "seconds").write_text(str(seconds))
        (scratch / "go").touch()
    if rank() == victim:
        threading.Timer(share * seconds, die).start()
    with file_system(locks):
        while True:
            logged_save(path, scratch / "log", save)


def wait_for_the_start(scratch):
    while not (scratch / "go").exists() and not (scratch / "stop").exists():
        time.sleep(0.002)


def save_beside(path, scratch, locks, share):
    wait_for_the_start(scratch)
    time.sleep(share * float((scratch / "seconds").read_text()))
    with file_system(locks):
        logged_save(path, scratch / "log")


def load_beside(path, scratch, locks):
    """Every load must succeed, once the path exists."""
    wait_for_the_start(scratch)
    loads = 0
    with file_system(locks):
        while not on_rank_0((scratch / "stop").exists()):
            if on_rank_0(path.exists()):
                assert number_of(sp.load(path, **state(-1))) > 0
                loads += 1
            else:
                time.sleep(0.002)
    return loads


def test_kills_beside_a_second_writer_and_a_reader(ranks, tmp_path, request):
    first, rounds = (request.config.getoption(name) for name in ("--first-kill", "--kills"))
    counts = collections.Counter()
    with contextlib.closing(Ranks(2)) as reader, ThreadPoolExecutor() as threads:
        writer = ranks(1)
        reader.run(rank)
        writer.run(rank)
        for seed in range(first, first + rounds):
            chance, locks = random.Random(seed), seed % 8 < 4
            if seed == first or seed % 4 == 0:  # A new path.
                path, held = tmp_path / f"path{seed}/run", None
            (scratch := tmp_path / f"round{seed}").mkdir()
            (scratch / "log").touch()
            saving = threads.submit(writer.run, save_beside, path, scratch, locks, chance.uniform(0, 3))
            loading = threads.submit(reader.run, load_beside, path, scratch, locks)
            try:
                save = save_in_the_background if seed % 2 else sp.save
                kill(save_until_killed, path, scratch, locks, chance.randrange(2), chance.uniform(0, 5), save)
                saving.result()
            finally:
                (scratch / "stop").touch()
            counts["loads"] += loading.result()[0]

            ends = {"saved": {}, "refused": {}}
            for outcome, number, end in map(str.split, (scratch / "log").read_text().splitlines()):
                ends[outcome][int(number)] = int(end)
                counts[outcome] += 1
            found = number_in(path) if path.exists() else None
            assert found not in ends["refused"], seed
            if found == held:
                assert not ends["saved"], seed
            else:  # No save that began after this one had ended may have been lost.
                assert found is not None and found > (held or 0), seed
                assert all(number < ends["saved"].get(found, float("inf")) for number in ends["saved"]), seed
            held = found
            if held and (seed % 4 == 3 or seed == first + rounds - 1):
                sp.save(path, step=1)
                assert list(path.parent.iterdir()) == [path] and len(list(path.iterdir())) == 2, seed
    print(f"\n{rounds} kills, beside {counts['saved']} saves, {counts['refused']} refusals and {counts['loads']} loads")
