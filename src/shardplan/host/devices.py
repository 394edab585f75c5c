"""This rank's device."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from shardplan.errors import ShardplanError
from shardplan.host.launchers import local_rank


def default_device() -> torch.device:
    """This rank's GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", local_rank() % torch.cuda.device_count())


def checked_device(wanted: Any) -> torch.device:
    """The device that a user names, with "cuda" as this rank's GPU."""
    with contextlib.suppress(RuntimeError, TypeError):
        if (device := torch.device(wanted)).type == "cpu":
            return torch.device("cpu")
        if device.type == "cuda" and torch.cuda.is_available():
            return default_device() if device.index is None else device
    raise ShardplanError(f'The device {wanted} can\'t be used here. Choose "cpu", or with a GPU, "cuda".')
