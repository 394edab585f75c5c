"""Methods that are given to one model, and not to its class."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import nn

from shardplan._torch import modules


class _Attributes(dict[str, Any]):
    """A model's `__dict__`, to which there can be weak references."""


class WeakMethod:
    """A function as an attribute of one model, which it is given first. A bound method would keep the model alive.

    In `load().save_pretrained(path)`, the model is gone before the call begins. So a method that outlives its model
    takes over the model's attributes, in a new object.
    """

    __signature__: Any

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        if not isinstance(vars(model), _Attributes):
            model.__dict__ = _Attributes(vars(model))
        self._function, self._heir = function, None
        self._model = weakref.ref(model, partial(_bequeath, type(model), weakref.ref(vars(model)), weakref.ref(self)))

    @property
    def model(self) -> nn.Module:
        model = self._model()
        return cast(nn.Module, self._heir) if model is None else model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> WeakMethod:
        return WeakMethod(*copy.deepcopy((self.model, self._function), memo))


def _bequeath(
    cls: type,
    attributes: Callable[[], Any],
    method: Callable[[], Any],
    _: object,
    is_exiting: Callable[[], bool] = sys.is_finalizing,
) -> None:
    """Called as the model is freed, while its attributes are still there. At exit, this module's names may be gone."""
    table, own = attributes(), method()
    if table is not None and own is not None and not is_exiting():
        heir: nn.Module = object.__new__(cls)
        own._heir = heir
        vars(heir).update({name: x for name, x in table.items() if not isinstance(x, WeakMethod)})
        modules.take_over_calls(heir, None)
