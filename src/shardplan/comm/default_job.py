"""The job that this process was started in. Only public functions ask for it."""

from __future__ import annotations

import os
from functools import cache

import torch.distributed as dist

from shardplan.comm.job import Job
from shardplan.comm.network import TorchNetwork


def default_job() -> Job:
    """That of the default process group; before there is one, that of torchrun's variables; or else one rank."""
    if dist.is_initialized():
        return _job(dist.get_rank(), dist.get_world_size())
    return _job(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


@cache
def _job(rank: int, size: int) -> Job:
    return Job(TorchNetwork(rank, size))
