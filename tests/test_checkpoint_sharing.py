"""A checkpoint's folder that other jobs use too, or that lies on a cluster's file system."""

import contextlib
import errno
import os
import shutil
import stat
import time
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from support.checkpoints import (
    after,
    after_reading_a_tensor,
    after_writing,
    data_folder,
    error,
    file_system,
    number_in,
    number_of,
    state,
)
from support.compare import rank

import shardplan as sp
from shardplan.checkpoint import manifest, schema, transaction
from shardplan.ir import files

with_and_without_locks = pytest.mark.parametrize("locks", [True, False], ids=["locks", "no-locks"])
REFUSED = r"^Another job is saving to .*run, so this save was refused\. Stop one"


def is_tidy(path):
    return sorted(path.parent.iterdir()) == [path] and set(path.iterdir()) == {
        path / "manifest.json",
        data_folder(path),
    }


def save(path, number, locks=True):
    with file_system(locks):
        sp.save(path, **state(number))


def refused_save(path, number):
    with pytest.raises(sp.ShardplanError, match=REFUSED):
        save(path, number)


@pytest.mark.parametrize("is_first", [True, False], ids=["first-save", "later-save"])
def test_a_second_writer_is_refused(ranks, tmp_path, is_first):
    path = tmp_path / "run"
    if not is_first:
        save(path, 1)
    with after_writing(lambda: ranks(2).run(refused_save, path, 3)):
        save(path, 2)
    assert number_in(path) == 2 and is_tidy(path)


@pytest.mark.parametrize("is_first", [True, False], ids=["first-save", "later-save"])
@pytest.mark.parametrize(
    "moment",
    [(transaction.Transaction, "__enter__"), (schema, "manifest_bytes"), (files, "sync_folder")],
    ids=["begun", "written", "about-to-commit"],
)
def test_without_locks_the_earlier_writer_is_refused(ranks, tmp_path, is_first, moment):
    path = tmp_path / "run"
    if not is_first:
        save(path, 1)
    with after(*moment, lambda: ranks(2).run(save, path, 3, locks=False)):
        refused_save(path, 2)
    assert number_in(path) == 3 and is_tidy(path)


def test_without_locks_a_writer_keeps_a_save_that_was_committed_after_its_own(ranks, tmp_path):
    save(path := tmp_path / "run", 1)
    with after(files, "replace", lambda: ranks(2).run(save, path, 3, locks=False)):
        save(path, 2)
    assert number_in(path) == 3 and is_tidy(path)


def fork_and_die(path):
    def fork():
        if not os.fork():
            (path.parent / "forked").touch()
            while (path.parent / "forked").exists():
                time.sleep(0.01)
        os._exit(0)

    if not (child := os.fork()):
        with after(transaction.Transaction, "__enter__", fork):
            transaction.Transaction(path).__enter__()
    os.waitpid(child, 0)
    while not (path.parent / "forked").exists():
        time.sleep(0.01)


def test_a_helper_that_outlives_its_rank_does_not_hold_the_lock(ranks, tmp_path):
    ranks(1).run(fork_and_die, path := tmp_path / "run")
    try:
        save(path, 1)
    finally:
        (tmp_path / "forked").unlink()
    assert number_in(path) == 1 and is_tidy(path)


@with_and_without_locks
def test_a_load_that_has_begun_gives_the_old_save(ranks, tmp_path, locks):
    ranks(2).run(save, path := tmp_path / "run", 1)
    old = data_folder(path)
    with after_reading_a_tensor(lambda: ranks(2).run(save, path, 2, locks)):
        assert number_in(path) == 1
    assert old.exists() == locks and number_in(path) == 2
    save(path, 3)
    assert is_tidy(path)


def test_a_load_outlives_the_deletion_of_its_checkpoint(tmp_path):
    save(path := tmp_path / "run", 1)
    with after_reading_a_tensor(lambda: shutil.rmtree(path)):
        assert number_in(path) == 1 and not path.exists()


def test_a_load_whose_files_are_gone_before_it_opens_them_gives_the_new_save(ranks, tmp_path):
    save(path := tmp_path / "run", 1)
    with after(files, "read_bytes", lambda: ranks(2).run(save, path, 2)):
        assert number_in(path) == 2


def replaced_between_the_ranks(path, newer):
    def replace():
        old = data_folder(path)
        data_folder(newer).rename(path / data_folder(newer).name)
        (newer / "manifest.json").replace(path / "manifest.json")
        shutil.rmtree(old)

    save(path, 1)
    save(newer, 2)
    with contextlib.nullcontext() if rank() else after(manifest.Checkpoint, "__init__", replace):
        assert number_in(path) == 2


def test_all_ranks_load_the_same_save(ranks, tmp_path):
    ranks(2).run(replaced_between_the_ranks, tmp_path / "run", tmp_path / "newer")


@with_and_without_locks
def test_a_load_gives_one_save_where_a_deleted_file_cannot_be_read(ranks, tmp_path, locks):
    """As on NFS, when another machine deletes it."""
    save(path := tmp_path / "run", 1)
    with mock.patch.object(manifest, "_MOST_HELD_OPEN", 0):
        with after_reading_a_tensor(lambda: ranks(2).run(save, path, 2, locks)):
            assert number_in(path) == (1 if locks else 2)
        deleting = after_reading_a_tensor(lambda: shutil.rmtree(path))
        with deleting, pytest.raises(sp.ShardplanError, match=r"Can't read .* The objects are partly filled"):
            number_in(path)


def on_local_disks(folder):
    disks = [folder / "disk0", folder / "disk1"]
    for number, disk in enumerate(disks):
        save(disk / "run", number + 1)

    def load_fails(message):
        dist.barrier()
        with contextlib.chdir(disks[rank()]), pytest.raises(sp.ShardplanError, match=message):
            sp.load("run", **(ours := state(0)))
        assert number_of(ours) == 0

    load_fails(r"On rank 1: .*disk1/run holds another checkpoint here.* a file system that all ranks share")
    if rank():
        shutil.rmtree(disks[1] / "run")
    with mock.patch("shardplan.checkpoint.file_system._LAG_SECONDS", 0):
        load_fails("On rank 1: .* holds no checkpoint here")
        unshared = mock.patch("shardplan.checkpoint.file_system.appears", return_value=False)
        refusal = pytest.raises(sp.ShardplanError, match=r"On rank 1: .* does not exist here\. Save to a file system")
        with unshared if rank() else contextlib.nullcontext(), refusal:
            save(disks[0] / "run", 3)
    if rank():
        shutil.copytree(disks[0] / "run", disks[1] / "run")
    with contextlib.chdir(disks[rank()]):
        assert number_in("run") == 1
    if rank():
        with open(data_folder(disks[1] / "run") / "rank-0.safetensors", "r+b") as file:
            file.seek(50_000)
            file.write(b"damage")
    load_fails(r"On rank 1: .*rank-0\.safetensors has been altered")


def test_ranks_that_see_different_checkpoints_behind_one_path_raise(ranks, tmp_path):
    ranks(2).run(on_local_disks, tmp_path)


@contextlib.contextmanager
def no_renamed_folders():
    """As on gcsfuse."""
    rename = os.rename

    def of_files(source, target):
        if os.path.isdir(source):
            raise error(errno.EMFILE)
        rename(source, target)

    with mock.patch("os.rename", of_files), mock.patch("os.replace", of_files):
        yield


def no_synced_folders():
    """As on CIFS."""

    def of_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise error(errno.EINVAL)

    return mock.patch("os.fsync", of_files)


@contextlib.contextmanager
def remembered_absence(seconds=None):
    """As on NFS, where a machine other than the maker's remembers an absent name until it lists its folder.

    With `seconds`, it remembers that long whatever it lists.
    """
    absent, look_up, list_folder = {}, os.stat, os.listdir

    def remembering(function):
        def wrapped(path, *args, **kwargs):
            if not isinstance(path, str | Path):
                return function(path, *args, **kwargs)
            for each in reversed((Path(path), *Path(path).parents)):
                if absent.get(each, 0) > time.monotonic():
                    raise error(errno.ENOENT)
                try:
                    look_up(each)
                except FileNotFoundError:
                    if each.suffix != ".safetensors":  # This rank is about to make that.
                        absent[each] = time.monotonic() + (seconds or 60)
                    break
            return function(path, *args, **kwargs)

        return wrapped

    def listing(path):
        names = remembering(list_folder)(path)
        for each in [each for each in absent if each.parent == Path(path) and not seconds]:
            del absent[each]
        return names

    with contextlib.ExitStack() as patches:
        if rank():
            for name, function in {"os.stat": os.stat, "os.lstat": os.lstat, "builtins.open": open}.items():
                patches.enter_context(mock.patch(name, remembering(function)))
            patches.enter_context(mock.patch("os.listdir", listing))
        yield


CLUSTERS = {
    "gcsfuse": no_renamed_folders,
    "CIFS": no_synced_folders,
    "NFS": remembered_absence,
    "NFS without close-to-open": lambda: remembered_absence(seconds=0.5),
    "Lustre": lambda: file_system(locks=False),
}


def on_a_cluster(path, kind):
    with CLUSTERS[kind](), mock.patch("shardplan.checkpoint.file_system._LAG_SECONDS", 0):
        assert not os.path.exists(path)
        for number in (1, 2):
            save(path, number)
            assert number_in(path) == number


@pytest.mark.parametrize("kind", CLUSTERS)
def test_saving_and_loading_on_a_clusters_file_system(ranks, tmp_path, kind):
    ranks(2).run(on_a_cluster, path := tmp_path / "checkpoints/run", kind)
    assert is_tidy(path)


def test_a_folder_that_is_made_during_the_first_save_is_kept(tmp_path):
    path = tmp_path / "run"
    with after_writing(lambda: (path / "logs").mkdir(parents=True)):
        save(path, 1)
    (path / "logs").rmdir()
    assert number_in(path) == 1 and is_tidy(path)


def test_writers_with_one_process_id_replace_a_file_in_turn(tmp_path):
    with files.replacing(path := tmp_path / "plan.json") as draft:
        draft.write_bytes(b"\xff first")
        files.write(path, "second")
        assert path.read_text() == "second"
    assert path.read_bytes() == b"\xff first" and list(tmp_path.iterdir()) == [path]


def test_a_file_is_not_replaced_by_half_of_one(tmp_path):
    files.write(path := tmp_path / "plan.json", "whole")
    with pytest.raises(sp.ShardplanError, match=r"Can't write .*plan\.json: No space"), files.replacing(path) as draft:
        draft.write_text("half")
        raise error(errno.ENOSPC)
    assert path.read_text() == "whole" and list(tmp_path.iterdir()) == [path]
