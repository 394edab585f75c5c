"""Caches of functions whose arguments hold tensors' sizes. They fill up as a script meets new ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper

Result = TypeVar("Result")

_caches: list[_lru_cache_wrapper[Any]] = []


def size_cache(most: int) -> Callable[[Callable[..., Result]], _lru_cache_wrapper[Result]]:
    """An `lru_cache` that `forget_sizes` clears."""

    def decorate(function: Callable[..., Result]) -> _lru_cache_wrapper[Result]:
        _caches.append(cached := lru_cache(most)(function))
        return cached

    return decorate


def forget_sizes() -> None:
    for each in _caches:
        each.cache_clear()
