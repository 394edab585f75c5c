"""Train an unmodified PyTorch model on many devices with one call, and get the results of one device."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardplan import dgc, moe
    from shardplan.api.joining import join
    from shardplan.api.parallelize import parallelize
    from shardplan.api.planning import plan, plan_of
    from shardplan.api.profiling import profile
    from shardplan.api.verify import verify
    from shardplan.checkpoint.loading import load
    from shardplan.checkpoint.saving import save
    from shardplan.checkpoint.whole import full_state_dict
    from shardplan.core.config import Config
    from shardplan.core.errors import NoPlanFits, ShardplanError, ShardplanWarning
    from shardplan.core.machine import Machine
    from shardplan.core.mesh import Mesh
    from shardplan.core.plan import Plan
    from shardplan.core.rule import Rule, TensorSpec
    from shardplan.core.sbp import B, P, S
    from shardplan.kernels.argmax.op import argmax, argmin
    from shardplan.kernels.number_count.op import number_count
    from shardplan.ops.oracle import check_rule
    from shardplan.ops.registry import rule
    from shardplan.ops.samples import sample
    from shardplan.tensor.creation import empty, empty_like, full, ones, rand, randn, zeros
    from shardplan.tensor.distribution import distribute, from_dtensor, from_local, to_dtensor
    from shardplan.tensor.global_tensor import GlobalTensor, gather

__all__ = [
    "B",
    "Config",
    "GlobalTensor",
    "Machine",
    "Mesh",
    "NoPlanFits",
    "P",
    "Plan",
    "Rule",
    "S",
    "ShardplanError",
    "ShardplanWarning",
    "TensorSpec",
    "argmax",
    "argmin",
    "check_rule",
    "dgc",
    "distribute",
    "empty",
    "empty_like",
    "from_dtensor",
    "from_local",
    "full",
    "full_state_dict",
    "gather",
    "join",
    "load",
    "moe",
    "number_count",
    "ones",
    "parallelize",
    "plan",
    "plan_of",
    "profile",
    "rand",
    "randn",
    "rule",
    "sample",
    "save",
    "to_dtensor",
    "verify",
    "zeros",
]

# Names are imported when first used, so that the `shardplan` command starts without torch.
_HOMES = {
    "api.joining": "join",
    "api.parallelize": "parallelize",
    "api.planning": "plan plan_of",
    "api.profiling": "profile",
    "api.verify": "verify",
    "checkpoint.loading": "load",
    "checkpoint.saving": "save",
    "checkpoint.whole": "full_state_dict",
    "core.config": "Config",
    "core.errors": "NoPlanFits ShardplanError ShardplanWarning",
    "core.machine": "Machine",
    "core.mesh": "Mesh",
    "core.plan": "Plan",
    "core.rule": "Rule TensorSpec",
    "core.sbp": "B P S",
    "kernels.argmax.op": "argmax argmin",
    "kernels.number_count.op": "number_count",
    "ops.oracle": "check_rule",
    "ops.registry": "rule",
    "ops.samples": "sample",
    "tensor.creation": "empty empty_like full ones rand randn zeros",
    "tensor.distribution": "distribute from_dtensor from_local to_dtensor",
    "tensor.global_tensor": "GlobalTensor gather",
}


def __getattr__(name: str) -> Any:
    if name in ("dgc", "moe"):
        return importlib.import_module(f"shardplan.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(f"shardplan.{home}"), name))
    raise AttributeError(f"module 'shardplan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
