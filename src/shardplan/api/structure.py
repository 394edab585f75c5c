"""Taking the tensors out of a model's arguments or results, and putting others in their place.

Results come in classes that no pytree knows, such as a transformer's cache. The pickle protocol can take any of them
apart and build it again, so it does the walking. Its bytes never leave this process.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_SHARED = (type, FunctionType, BuiltinFunctionType, MethodType, Enum, torch.nn.Module, torch.Generator)


class Structure(NamedTuple):
    """An object without its leaves. Two are equal if the objects differ in their leaves alone."""

    data: bytes
    shared: tuple[Any, ...]
    """What is referred to and not copied: classes, functions and modules."""

    def fill(self, leaves: Sequence[Any]) -> Any:
        reader: Any = _Reader(io.BytesIO(self.data))
        reader.leaves, reader.shared = leaves, self.shared
        return reader.load()


class _Writer(pickle.Pickler):
    leaves: list[Any]
    shared: list[Any]

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, _LEAVES):
            self.leaves.append(item)
            return len(self.leaves) - 1
        if isinstance(item, _SHARED):
            self.shared.append(item)
            return -len(self.shared)
        return None


class _Reader(pickle.Unpickler):
    leaves: Sequence[Any]
    shared: Sequence[Any]

    def persistent_load(self, number: int) -> Any:
        return self.leaves[number] if number >= 0 else self.shared[-number - 1]


def take_apart(item: Any) -> tuple[Structure, list[Any]]:
    """The structure of `item`, and its tensors and symbolic numbers in order."""
    data = io.BytesIO()
    writer = _Writer(data)
    writer.fast = True  # No memo, or the bytes would depend on which equal strings are one object.
    writer.leaves, writer.shared = [], []
    writer.dump(item)
    return Structure(data.getvalue(), tuple(writer.shared)), writer.leaves
