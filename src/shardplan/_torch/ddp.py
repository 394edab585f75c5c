"""The insides of `DistributedDataParallel`."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def running_wrapper() -> nn.Module | None:
    """The wrapper whose forward is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def set_ignored_names(module: nn.Module, names: Iterable[str]) -> None:
    """The parameters that a wrapper of `module` leaves alone. Its constructor reads them before any collective."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names
