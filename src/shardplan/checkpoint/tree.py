"""Python values as JSON, without pickle. What JSON lacks is an object with one field, whose name gives the type."""

from __future__ import annotations

import base64
import math
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardplan._torch.subclass import sparse_parts
from shardplan.errors import ShardplanError

Keys = tuple[Any, ...]
"""The way from a value to one inside it, through dicts and lists."""
_MOST_DEPTH = 100
"""Each level takes up to five of Python's frames to decode."""
_MOST_INT = 10**sys.int_info.default_max_str_digits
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


def encode(item: Any, path: str, store: Callable[[str, Tensor], str], depth: int = 0) -> Any:
    """`store(path, tensor)` gives the name under which a tensor will be found."""

    def inner(each: Any, key: object) -> Any:
        return encode(each, f"{path}/{key}", store, depth + 1)

    def listed(items: Iterable[Any], key: str) -> list[Any]:
        return [inner(each, f"{key}/{index}") for index, each in enumerate(items)]

    kind = type(item)
    if depth > _MOST_DEPTH:
        raise ShardplanError(
            f"{path[:60]}... is nested over {_MOST_DEPTH} deep, or holds itself, and could not be loaded. Flatten it."
        )
    if kind is int and abs(item) >= _MOST_INT:
        raise ShardplanError(f"{path} has too many digits for JSON, and could not be loaded. Pass its to_bytes().")
    if item is None or kind in (bool, int, str) or (kind is float and math.isfinite(item)):
        return item
    if kind is list:
        return [inner(each, index) for index, each in enumerate(item)]
    if kind in (dict, OrderedDict, defaultdict, Counter):
        return {"counter" if kind is Counter else "dict": [[inner(k, "key"), inner(v, k)] for k, v in item.items()]}
    for name, collection in _COLLECTIONS.items():
        if kind is collection:
            return {name: listed(sorted(item, key=repr) if "set" in name else item, name)}
    if isinstance(item, Tensor) and item.is_sparse:
        return {"sparse": listed([*sparse_parts(item), item.shape], "sparse")}
    if isinstance(item, Tensor):
        return {"tensor": store(path, item)}
    if isinstance(item, np.generic) and not isinstance(item.item(), np.generic):
        return encode(item.item(), path, store, depth)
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


def decode(data: Any, fetch: Callable[[str], Any], dry: bool = False) -> Any:
    """`fetch(name)` gives a stored tensor. With `dry` it may give anything: no array or sparse tensor is made of it."""
    if isinstance(data, list):
        return [decode(each, fetch, dry) for each in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in ("dict", "counter"):
        pairs = dict(decode(content, fetch, dry))
        return Counter(pairs) if kind == "counter" else pairs
    if kind in ("tensor", "array"):
        return fetch(content).numpy() if kind == "array" and not dry else fetch(content)
    if kind == "sparse":
        parts = decode(content, fetch, dry)
        return tuple(parts) if dry else torch.sparse_coo_tensor(*parts, check_invariants=True)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(content, fetch, dry))
    return dtype_named(content) if kind == "dtype" else _FROM_TEXT[kind](content)


def _is_dict(data: Any) -> bool:
    return isinstance(data, dict) and ("dict" in data or "counter" in data)


def entries(data: Any) -> dict[Any, Any]:
    """An encoded dict's values, still encoded, by key. Anything else has none."""
    (pairs,) = data.values() if _is_dict(data) else [[]]
    return {decode(key, str, dry=True): value for key, value in pairs}


def leaves(data: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """What lies in encoded dicts and lists, still encoded."""
    if isinstance(data, list) or _is_dict(data):
        for key, each in enumerate(data) if isinstance(data, list) else entries(data).items():
            yield from leaves(each, (*keys, key))
    else:
        yield keys, data


def tensors_in(item: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    """The tensors in dicts and lists that are not encoded."""
    if isinstance(item, Tensor):
        yield keys, item
    elif isinstance(item, dict) or type(item) is list:
        for key, each in item.items() if isinstance(item, dict) else enumerate(item):
            yield from tensors_in(each, (*keys, key))


def tensor_name(data: Any) -> str | None:
    return data.get("tensor") if isinstance(data, dict) else None
