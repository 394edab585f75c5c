"""The insides of `DistributedDataParallel` and FSDP."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def running_wrapper() -> nn.Module | None:
    """The `DistributedDataParallel` whose forward is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def set_ignored_names(module: nn.Module, names: Iterable[str]) -> None:
    """The parameters that DDP around `module` leaves alone. Its constructor reads them before any collective."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def set_applied(module: nn.Module, names: type[dict[str, Any]]) -> None:
    """The class of the module's table of what has been applied to it. Both FSDPs look for `APPLIED` there, first."""
    from torch.distributed._composable.contract import REGISTRY_KEY

    vars(module)[REGISTRY_KEY] = names(vars(module).get(REGISTRY_KEY, {}))


APPLIED = "fully_shard", "replicate"
