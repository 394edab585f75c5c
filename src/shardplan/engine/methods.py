"""Methods that are given to one model, and not to its class."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from shardplan.core.errors import ShardplanError


class WeakMethod:
    """A function as an attribute of one model, which it is given first. A bound method would keep the model alive."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        self._model, self._function = weakref.ref(model), function

    @property
    def model(self) -> nn.Module:
        if (model := self._model()) is None:
            raise ShardplanError("This method's model has been freed. Keep the model in a variable while you use it.")
        return model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> WeakMethod:
        return WeakMethod(*copy.deepcopy((self.model, self._function), memo))
