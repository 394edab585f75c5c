"""Letting a forward that is being recorded see Shardplan's own functions, as it sees torch's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.overrides import handle_torch_function

from shardplan._torch.modes import has_function_mode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def overridable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under a `TorchFunctionMode`, a call of the function goes to the mode as a whole."""

    @functools.wraps(function)
    def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if has_function_mode():
            return handle_torch_function(public, (), *args, **kwargs)
        return function(*args, **kwargs)

    return public
