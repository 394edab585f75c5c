"""Making sure that all ranks make the same call of a model or of a submodule, before it can corrupt anything."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardplan._torch import modes
from shardplan.capture.invocation import autocast_state
from shardplan.comm import checksums, rng
from shardplan.comm.agreement import digest, require_same
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.eager.plain import assume_same_values
from shardplan.engine.fingerprints import set_fingerprint
from shardplan.engine.leaves import argument_name, by_key, leaves
from shardplan.engine.replicas import start_replicas_when_due
from shardplan.layout.strides import memory_order

_SCALARS = (bool, int, float, complex, str, type(None), torch.dtype, np.generic)
SAME_BATCH = (
    "Every rank must make the same call, with the same global batch. If each rank loads its own rows, as with a "
    'DistributedSampler, pass the model shardplan.join(batch), or parallelize inputs="local"; otherwise '
    "seed the data loader alike on all ranks."
)


def autocasting(dtype: str | None, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For the setting `autocast`."""
    return torch.autocast(device.type, getattr(torch, dtype)) if dtype else contextlib.nullcontext()


def call_facts(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """All that ranks must agree on in a call, but for the data."""
    return {argument_name(path): describe(item) for path, item in leaves(by_key(args, kwargs))}


def describe(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return f"an array of shape {item.shape}, {item.dtype}"
    if not isinstance(item, Tensor):
        return repr(item) if isinstance(item, _SCALARS) else type(item).__name__
    order = memory_order(item.shape, item.stride()) if item.layout == torch.strided else ()
    notes = [f"shape {tuple(item.shape)}", str(item.dtype)]
    if list(order) != sorted(order):
        notes.append(f"dims in the order {order}")
    if item.requires_grad:
        notes.append("requires grad")
    if isinstance(item, GlobalTensor):
        notes.append(f"sbp {item.sbp}")
    return ", ".join(notes)


def module_facts(module: nn.Module) -> dict[str, object]:
    """What a script may have changed in a model on some ranks only."""
    flags = {f"{name}.requires_grad": p.requires_grad for name, p in module.named_parameters()}
    return {**flags, **{f"{name or 'model'}.training": each.training for name, each in module.named_modules()}}


@contextlib.contextmanager
def agreeing_on_call(
    job: Job,
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Mapping[str, object],
    device: torch.device,
    remedy: str,
) -> Iterator[list[list[int]]]:
    """Raise on every rank unless all call `module` alike. When all is well, this is one small message.

    Values on a GPU are compared after the block, in a second one. Gives the digests of each rank's generators.
    """
    if job.size == 1:
        yield [[0, 0, 0]]
        return
    late: dict[str, Tensor] = {}
    facts = {
        "the call": f"a forward of {type(module).__name__}",
        "whether gradients are on": torch.is_grad_enabled(),
        "autocast": autocast_state(),
        **call_facts(args, kwargs),
    }
    with modes.unwatched():
        for path, x in leaves(by_key(args, kwargs)):
            if isinstance(x, GlobalTensor):
                set_fingerprint(x, digest(argument_name(path)))
            elif isinstance(x, Tensor) and checksums.is_late(x):
                set_fingerprint(x, digest(name := argument_name(path)))
                facts[f"the device of {name}"], late[name] = x.device.type, modes.unwrapped(x)
            elif isinstance(x, Tensor):
                set_fingerprint(x, number := checksums.checksum(modes.unwrapped(x)))
                facts[f"the values of {argument_name(path)}"] = f"checksum {number:08x}"
            elif isinstance(x, np.ndarray) and not x.dtype.hasobject:
                facts[f"the values of {argument_name(path)}"] = f"checksum {zlib.crc32(x.tobytes()):08x}"
        own = rng.state_digests(rng.generators_of(device), python=True)
        digests = require_same(job, {**facts, **state}, remedy, own, lambda: {**facts, **module_facts(module)})
        for name, x in late.items():
            assume_same_values(job, x, f"the values of {name}", remedy)
        compare_replicas = start_replicas_when_due(job, module)
    yield digests
    with modes.unwatched():
        if late or device.type == "cuda":
            job.assumptions.collect()
            require_same(job, {"the call": f"the end of {facts['the call']}"}, remedy)
        if compare_replicas:
            compare_replicas()
