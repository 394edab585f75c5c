"""A model's weights as ordinary whole tensors: in memory, or exported from a checkpoint."""

from __future__ import annotations

import contextlib
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from shardplan.checkpoint import tensor_file, tree
from shardplan.checkpoint.manifest import Checkpoint, folder_at
from shardplan.checkpoint.objects import unwrapped
from shardplan.checks import check_names, listed
from shardplan.comm.agreement import broadcast_object, failing_together, require_same
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.errors import RankLost, ShardplanError
from shardplan.host.memory import return_freed_memory
from shardplan.host.memory_limits import memory_limits
from shardplan.ir import files

_MOST_HELD = 0.25
"""Of the memory that is free."""


def full_state_dict(job: Job, model: nn.Module) -> dict[str, Any]:
    require_same(job, {"the call": "full_state_dict"}, "Every rank must gather the model.")
    with failing_together(job, "full_state_dict"):
        if not isinstance(model, nn.Module):
            raise ShardplanError(f"full_state_dict takes a torch.nn.Module, not a {type(model).__name__}.")
    return gathered(job, unwrapped(model).state_dict(keep_vars=True), keep=True)


def memory_of(x: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    if isinstance(x, GlobalTensor):
        return x._local.untyped_storage(), x._meta
    if x.layout != torch.strided or type(x.data) is not torch.Tensor:
        return id(x)
    return x.untyped_storage(), x.dtype, x.storage_offset(), x.shape, x.stride()


def _require_same_keys(job: Job, state: Mapping[str, Any]) -> None:
    facts = {"the call": "gathering a model", "its keys": list(state)}
    require_same(job, facts, "Every rank must gather the same model.")


def on_first_rank(
    job: Job, state: Mapping[str, torch.Tensor], what: str, work: Callable[[Callable[[str], torch.Tensor]], None]
) -> None:
    """Every rank calls this, and rank 0 runs `work`. That gets a function that gathers one tensor of `state`."""
    _require_same_keys(job, state)
    last: dict[str, torch.Tensor] = {}

    def whole(key: str) -> torch.Tensor:
        if key not in last:
            last.clear()
            return_freed_memory()
            last[key] = gather(state[broadcast_object(job, key)].detach())
        return last[key]

    failure = None
    with job.network.while_first_rank_works():
        if job.rank == 0:
            try:
                work(whole)
            except RankLost:
                raise
            except Exception as error:
                failure = error
            broadcast_object(job, None)
        else:
            while (key := broadcast_object(job, None)) is not None:
                gather(state[key].detach())
                return_freed_memory()
    with failing_together(job, what, alone=True):
        if failure is not None:
            raise failure


def with_wholes_on_first_rank(
    job: Job,
    tensors: Sequence[torch.Tensor],
    folder: Path,
    what: str,
    work: Callable[[Mapping[int, torch.Tensor]], None],
) -> None:
    """For a library that writes all tensors at once. Rank 0 runs `work`, which gets them by their ids, on the CPU.

    If they would fill its memory, they lie in mapped files under `folder`.
    """
    firsts: dict[Hashable, str] = {}
    keys = [firsts.setdefault(memory_of(x), str(at)) for at, x in enumerate(tensors)]
    state = {key: tensors[int(key)] for key in keys}

    def run(whole: Callable[[str], torch.Tensor]) -> None:
        with contextlib.ExitStack() as exits:
            scratch = None
            room = min(psutil.virtual_memory().available, *memory_limits().values())
            if sum(x.nbytes for x in state.values()) > _MOST_HELD * room:
                folder.mkdir(parents=True, exist_ok=True)
                scratch = exits.enter_context(
                    tempfile.TemporaryDirectory(prefix=".draft-", dir=folder, ignore_cleanup_errors=True)
                )
            held = {key: _mapped(whole(key), Path(scratch, key)) if scratch else whole(key).cpu() for key in state}
            work({id(x): held[key] for x, key in zip(tensors, keys, strict=True)})

    on_first_rank(job, state, what, run)


def _mapped(x: torch.Tensor, path: Path) -> torch.Tensor:
    with open(path, "wb") as file:
        file.writelines(tensor_file.chunks_of(x))
    return torch.from_file(str(path), False, x.numel(), dtype=x.dtype).view(x.shape) if x.numel() else x.cpu()


def gathered(job: Job, state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """Tied weights stay one tensor."""
    _require_same_keys(job, state)
    wholes: dict[object, Any] = {}
    result: Any = OrderedDict()
    vars(result).update(getattr(state, "__dict__", {}))  # The modules' versions.
    for key, x in state.items():
        if isinstance(x, torch.Tensor):
            memory = memory_of(x)
            if memory not in wholes:
                whole = gather(x.detach())
                wholes[memory] = whole.to("cpu", copy=not isinstance(x, GlobalTensor)) if keep else None
            x = wholes[memory]
        result[key] = x
    return result


def export(path: files.PathLike, out: files.PathLike, name: str | None = None) -> Path:
    """Write a checkpoint's model as one safetensors file, holding one tensor at a time. `out` may be a folder."""
    checkpoint = Checkpoint(path)
    models = [each for each, saved in checkpoint.objects.items() if saved["kind"] == "module"]
    if name is None and len(models) != 1:
        advice = f"Choose one of {listed(models)} with --object." if models else "Save one, as in model=model."
        raise ShardplanError(f"{checkpoint.folder} holds {len(models)} models. {advice}")
    check_names([name := name or models[0]], models, "model")
    state = tree.entries(checkpoint.objects[name]["states"][0])
    stored = {key: found for key, data in state.items() if (found := tree.tensor_name(data))}
    specs = {key: checkpoint.tensors[each].spec for key, each in stored.items()}
    checkpoint.verify()
    target = folder_at(out)
    target = target / "model.safetensors" if target.is_dir() or target.suffix != ".safetensors" else target
    with files.replacing(target) as draft:
        tensor_file.write(
            draft,
            specs,
            lambda key: checkpoint.read(stored[key], torch.empty(specs[key].shape, dtype=specs[key].dtype), None),
        )
    return target
