"""Walking through the lists, tuples, mappings and dataclasses that a model takes and returns."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Path = tuple[Any, ...]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def children_of(item: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for anything else."""
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    return None


def leaves(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything in `item` that is not a container, with the keys that lead to it."""
    children = children_of(item)
    if children is None:
        yield path, item
    for key, child in children or ():
        yield from leaves(child, (*path, key))


def with_leaves(replace: Callable[[Path, Any], Any], item: Any, path: Path = ()) -> Any:
    """`item` with `replace(path, leaf)` for each leaf. A container is copied only if something in it changes."""
    children = children_of(item)
    if children is None:
        return replace(path, item)
    return with_children(item, {key: with_leaves(replace, old, (*path, key)) for key, old in children})


def with_children(item: Any, values: Mapping[Any, Any]) -> Any:
    """A container like `item` that holds `values`, by key. It is `item` itself if that holds them already."""
    children = children_of(item) or []
    changed = {key: values[key] for key, old in children if values[key] is not old}
    if not changed:
        return item
    if isinstance(item, tuple):
        items = [changed.get(key, old) for key, old in children]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    result = copy.copy(item)
    for key, new in changed.items():
        if isinstance(item, Mapping | list):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    """A call's arguments, by position or keyword."""
    return {**dict(enumerate(args)), **kwargs}


def with_argument_leaves(
    replace: Callable[[Path, Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Arguments:
    return with_leaves(replace, tuple(args)), with_leaves(replace, dict(kwargs))


def argument_name(path: Path) -> str:
    return f"argument {path[0]}{indices_text(path[1:])}"


def indices_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)
