"""Python values as JSON, without pickle. What JSON lacks is an object with one field, whose name gives the type."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardplan._torch.subclass import sparse_parts
from shardplan.errors import ShardplanError

_COLLECTIONS = {"tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "path": Path,
    "device": torch.device,
    "bytes": base64.b64decode,
}


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ShardplanError(f"This torch has no dtype {name!r}. Upgrade it.")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(item: Any, path: str, store: Callable[[str, Tensor], str]) -> Any:
    """`store(path, tensor)` gives the name under which a tensor will be found."""

    def inner(each: Any, key: object) -> Any:
        return encode(each, f"{path}/{key}", store)

    kind = type(item)
    if item is None or kind in (bool, int, str) or (kind is float and math.isfinite(item)):
        return item
    if kind is list:
        return [inner(each, index) for index, each in enumerate(item)]
    if kind in (dict, OrderedDict, defaultdict, Counter):
        return {"counter" if kind is Counter else "dict": [[inner(k, "key"), inner(v, k)] for k, v in item.items()]}
    for name, collection in _COLLECTIONS.items():
        if kind is collection:
            return {name: inner(sorted(item, key=repr) if "set" in name else list(item), name)}
    if isinstance(item, Tensor) and item.is_sparse:
        return {"sparse": inner([*sparse_parts(item), item.shape], "sparse")}
    if isinstance(item, Tensor):
        return {"tensor": store(path, item)}
    if isinstance(item, np.generic):
        return encode(item.item(), path, store)
    if kind is np.ndarray and item.dtype.kind in "biufc":
        return {"array": store(path, torch.from_numpy(item.copy()))}
    if kind is torch.dtype:
        return {"dtype": dtype_name(item)}
    if kind is bytes:
        return {"bytes": base64.b64encode(item).decode()}
    if kind in (float, complex, torch.device) or isinstance(item, PurePath):
        return {"path" if isinstance(item, PurePath) else kind.__name__: str(item)}
    raise ShardplanError(
        f"{path} is a {kind.__name__}, which can't be stored without pickle. Pass numbers, text, tensors, and lists, "
        "tuples and dicts of them, as vars(x) may give; or give it state_dict and load_state_dict methods."
    )


def decode(data: Any, fetch: Callable[[str], Any]) -> Any:
    """`fetch(name)` gives a stored tensor."""
    if isinstance(data, list):
        return [decode(each, fetch) for each in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in ("dict", "counter"):
        pairs = dict(decode(content, fetch))
        return Counter(pairs) if kind == "counter" else pairs
    if kind in ("tensor", "array"):
        return fetch(content).numpy() if kind == "array" else fetch(content)
    if kind == "sparse":
        return torch.sparse_coo_tensor(*decode(content, fetch), check_invariants=True)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(content, fetch))
    return dtype_named(content) if kind == "dtype" else _FROM_TEXT[kind](content)


def entries(data: Any) -> dict[Any, Any]:
    """An encoded dict's values, still encoded, by key."""
    return {decode(key, str): value for key, value in data["dict"]}


def leaves(data: Any, path: str) -> dict[str, Any]:
    """What lies in encoded dicts and lists, still encoded, by its path."""
    if not isinstance(data, list) and not (isinstance(data, dict) and "dict" in data):
        return {path: data}
    children = enumerate(data) if isinstance(data, list) else entries(data).items()
    return {name: leaf for key, each in children for name, leaf in leaves(each, f"{path}/{key}").items()}


def tensor_name(data: Any) -> str | None:
    return data.get("tensor") if isinstance(data, dict) else None
