"""The job that this process was started in. Only public functions ask for it."""

from __future__ import annotations

from functools import cache

import torch.distributed as dist

from shardplan.comm.job import Job
from shardplan.comm.torch_network import TorchNetwork
from shardplan.host.launchers import find_launch


def default_job() -> Job:
    """That of the default process group; before there is one, that of the launcher's variables; or else one rank."""
    if dist.is_initialized():
        return _job(dist.get_rank(), dist.get_world_size())
    launch = find_launch()
    return _job(launch.rank, launch.world_size)


@cache
def _job(rank: int, size: int) -> Job:
    return Job(TorchNetwork(rank, size))
