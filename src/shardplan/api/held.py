"""The tensors and NumPy arrays that a model's modules hold, at any depth, and giving every rank those of rank 0."""

from __future__ import annotations

import dataclasses
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardplan._torch import modules
from shardplan.comm.agreement import broadcast_object
from shardplan.comm.job import Job

_SCALARS = (bool, int, float, str, bytes, type(None))


def tensor_names(model: nn.Module) -> dict[str, list[str]]:
    """All the names of each tensor that the model's modules hold, under the first."""
    found: dict[int, list[str]] = {id(p): [name] for name, p in model.named_parameters()}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, x in (item for table in modules.tables(module) for item in table.items()):
            if isinstance(x, Tensor):
                found.setdefault(id(x), []).append(f"{prefix}.{name}".lstrip("."))
    return {names[0]: list(dict.fromkeys(names)) for names in found.values()}


def tensor_at(model: nn.Module, name: str) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(owner), leaf)


def held_data(model: nn.Module) -> dict[str, Tensor | np.ndarray]:
    """Each plain tensor and array once, under a name such as `block.masks[0]`, in the same order on every rank."""
    found: dict[str, Tensor | np.ndarray] = {name: p for name, p in model.named_parameters() if _is_plain(p)}
    found |= {name: buffer for name, buffer in model.named_buffers() if _is_plain(buffer)}
    seen: dict[int, object] = {id(x): x for x in found.values()}
    waiting: deque[tuple[str, Any]] = deque([("", model)])
    while waiting:
        name, item = waiting.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if _is_plain(item):
            found[name.lstrip(".")] = item
        else:
            waiting.extend((name + step, part) for step, part in _parts(item))
    return found


def _is_plain(item: object) -> bool:
    if isinstance(item, nn.Parameter):
        return not nn.parameter.is_lazy(item) and type(item.data) is Tensor
    if isinstance(item, np.ndarray):
        return not item.dtype.hasobject
    return type(item) is Tensor and not item.is_nested


def _parts(item: Any) -> list[tuple[str, Any]]:
    """What a container holds, each with the text that selects it. Keys are sorted, as ranks may insert in any order."""
    if isinstance(item, list | tuple | deque | np.ndarray):
        entries = enumerate(item.flat if isinstance(item, np.ndarray) else item)
        return [(f"[{index}]", part) for index, part in _without_scalars(entries)]
    if isinstance(item, dict):
        parts = [(f"[{_key_text(key, at)}]", part) for at, (key, part) in enumerate(_without_scalars(item.items()))]
    elif isinstance(item, nn.Module):
        tables = modules.tables(item)
        attributes = (entry for table in tables for entry in _without_scalars(table.items()))
        parts = [(f".{name}", part) for name, part in attributes if not any(part is table for table in tables)]
    elif isinstance(item, SimpleNamespace):
        parts = [(f".{name}", part) for name, part in vars(item).items()]
    elif dataclasses.is_dataclass(type(item)):
        # Not by `getattr`, which a config may refuse for some fields.
        fields = vars(item).items() if hasattr(item, "__dict__") else _slots(item)
        parts = [(f".{name}", part) for name, part in fields]
    else:
        return []
    return sorted(parts, key=lambda part: part[0])


def _slots(item: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]


def _without_scalars(entries: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    return (entry for entry in entries if not isinstance(entry[1], _SCALARS))


def _key_text(key: object, position: int) -> str:
    """A key that prints its address, or a rank's own device, goes by its position."""
    parts = key if isinstance(key, tuple) else (key,)
    return repr(key) if all(isinstance(part, _SCALARS) for part in parts) else f"entry {position}"


def held_facts(model: nn.Module) -> dict[str, str]:
    """What ranks must agree on before `take_first_ranks_values`."""
    facts = {}
    for name, x in held_data(model).items():
        notes = [f"shape {tuple(x.shape)}", str(x.dtype)]
        if isinstance(x, Tensor):
            notes += [str(x.layout), f"on the {x.device.type}"]
            if _unexpanded(x).shape != x.shape:
                notes.append(f"expanded from {tuple(_unexpanded(x).shape)}")
        elif not x.flags.writeable:
            notes.append(f"read-only, with checksum {zlib.crc32(x.tobytes()):08x}")
        facts[f"the model's {name}"] = ", ".join(notes)
    return facts


def take_first_ranks_values(job: Job, model: nn.Module) -> None:
    """In place, so that whatever else refers to the same memory sees them too."""
    if job.size == 1:
        return
    for x in held_data(model).values():
        if isinstance(x, np.ndarray):
            if x.flags.writeable and (first := broadcast_object(job, x)).tobytes() != x.tobytes():
                x[...] = first
        elif not x.is_meta:
            with torch.inference_mode(x.is_inference()), torch.no_grad():
                _take_first_ranks(job, x)


def _take_first_ranks(job: Job, x: Tensor) -> None:
    if x.layout != torch.strided or x.is_quantized:
        x.copy_(broadcast_object(job, x.detach().cpu()))
        return
    target = _unexpanded(x.data)
    first = target.clone(memory_format=torch.contiguous_format)
    job.everyone(x.device).broadcast(first, "a broadcast of rank 0's tensor")
    target.copy_(first)


def _unexpanded(x: Tensor) -> Tensor:
    if x.layout != torch.strided or all(x.stride()):
        return x
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]
