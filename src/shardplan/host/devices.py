"""This rank's device."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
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


def uploaded(numbers: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A copy from ordinary memory would wait for all that the GPU has yet to do."""
    on_host = torch.tensor(numbers, dtype=dtype, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)
