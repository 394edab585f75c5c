"""A model's weights as ordinary whole tensors: in memory, or exported from a checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardplan.checkpoint import tensor_file, tree
from shardplan.checkpoint.manifest import Checkpoint, folder_at
from shardplan.checkpoint.objects import unwrapped
from shardplan.checks import check_names, listed
from shardplan.comm.agreement import failing_together, require_same
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.errors import ShardplanError
from shardplan.ir import files


def full_state_dict(job: Job, model: nn.Module) -> dict[str, Any]:
    with failing_together(job, "full_state_dict"):
        if not isinstance(model, nn.Module):
            raise ShardplanError(f"full_state_dict takes a torch.nn.Module, not a {type(model).__name__}.")
    return gathered(job, unwrapped(model).state_dict(keep_vars=True), keep=True)


def gathered(job: Job, state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """Tied weights stay one tensor."""
    require_same(
        job, {"the call": "gathering a model", "its keys": list(state)}, "Every rank must gather the same model."
    )
    wholes: dict[object, Any] = {}
    result: Any = OrderedDict()
    vars(result).update(getattr(state, "__dict__", {}))  # The modules' versions.
    for key, x in state.items():
        if isinstance(x, torch.Tensor):
            memory = (x._local.untyped_storage(), x._meta) if isinstance(x, GlobalTensor) else id(x)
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
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        tensor_file.write(
            draft,
            specs,
            lambda key: checkpoint.read(stored[key], torch.empty(specs[key].shape, dtype=specs[key].dtype), None),
        )
        draft.replace(target)
    except OSError as error:
        raise ShardplanError(f"Can't write {target}: {error.strerror}. Choose another path.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return target
