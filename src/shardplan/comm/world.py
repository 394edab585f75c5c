"""The ranks of this job, and their process groups."""

from __future__ import annotations

import atexit
import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardplan.comm.group import Group
from shardplan.comm.rendezvous import fresh_store
from shardplan.comm.watchdog import Watchdog
from shardplan.core.config import Config
from shardplan.core.errors import ShardplanError
from shardplan.core.mesh import Coordinate, Mesh

_groups: dict[tuple[Any, ...], Group] = {}
_owner: Any = None
_watchdog: Watchdog | None = None
_timeout = Config.timeout


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def coordinate(mesh: Mesh) -> Coordinate:
    """This rank's place on `mesh`, which must have as many ranks as the job."""
    if mesh.size != size():
        raise ShardplanError(
            f"mesh={mesh} has {mesh.size} rank(s), but this job has {size()}. "
            f"Pass a mesh of {size()}, such as Mesh({size()}), or start with `torchrun --nproc-per-node {mesh.size}`."
        )
    return mesh.coordinate(rank())


def default_device() -> torch.device:
    """This rank's GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def checked_device(wanted: Any) -> torch.device:
    """The device that a user names, with "cuda" as this rank's GPU."""
    with contextlib.suppress(RuntimeError, TypeError):
        if (device := torch.device(wanted)).type == "cpu":
            return torch.device("cpu")
        if device.type == "cuda" and torch.cuda.is_available():
            return default_device() if device.index is None else device
    raise ShardplanError(f'The device {wanted} can\'t be used here. Choose "cpu", or with a GPU, "cuda".')


def start(device: torch.device) -> None:
    """Start the default process group from torchrun's variables, if there are several ranks and no group yet."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if size() > 1 and not dist.is_initialized():
        # The script's own collectives get longer, so that the error that names the cause comes first.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        limit = timedelta(seconds=2 * _timeout)
        dist.init_process_group(backend, timeout=limit, store=fresh_store(limit), rank=rank(), world_size=size())
        atexit.register(_stop)


def _stop() -> None:
    if dist.is_initialized() and not (_watchdog and _watchdog.failure):
        _groups.clear()
        dist.destroy_process_group()


def set_timeout(seconds: float) -> None:
    global _timeout
    _timeout = seconds
    if _watchdog:
        _watchdog.timeout = seconds


def group(mesh: Mesh, axis: int, device: torch.device) -> Group:
    """This rank's group on `axis`. The first call for an axis makes its groups, so all ranks must reach it.

    The groups are Shardplan's own, so that its messages never mix with the user's.
    """
    key = (mesh, axis, device.type)
    if _owner is not dist.group.WORLD or key not in _groups:
        start(device)
        watchdog, backend = _current_watchdog(), dist.Backend.default_device_backend_map[device.type]
        for ranks in sorted({mesh.peers(each, axis) for each in range(mesh.size)}):
            if (ranks, backend) not in _groups:
                _groups[ranks, backend] = Group(ranks, rank(), backend, watchdog)
        _groups[key] = _groups[mesh.peers(rank(), axis), backend]
    return _groups[key]


def _current_watchdog() -> Watchdog:
    """Starts afresh if the script has started another default group."""
    global _owner, _watchdog
    if _watchdog is None or _owner is not dist.group.WORLD:
        if _watchdog:
            _watchdog.close()
        _groups.clear()
        _owner = dist.group.WORLD
        # A connection of its own: the shared one is busy while a group is being made.
        _watchdog = Watchdog(rank(), size(), _owner and _owner.get_group_store().clone(), _timeout)
    return _watchdog


def everyone(device: torch.device | str = "cpu") -> Group:
    """The group of all ranks."""
    return group(Mesh(size()), 0, torch.device(device))


def group_like(process_group: Any, device: torch.device | str) -> Group:
    """The group with the ranks of one of torch's; of all ranks for None. Only its members need call this."""
    if process_group is None or process_group is dist.group.WORLD:
        return everyone(device)
    if not isinstance(process_group, dist.ProcessGroup):
        raise ShardplanError(f"group must be None or a process group that has this rank, not {process_group!r}.")
    backends = dict(each.split(":") for each in dist.get_backend_config(process_group).split(","))
    watchdog, backend = _current_watchdog(), backends.get(torch.device(device).type) or backends["cuda"]
    if (key := (process_group, backend)) not in _groups:
        _groups[key] = Group(dist.get_process_group_ranks(process_group), rank(), backend, watchdog, process_group)
    return _groups[key]
