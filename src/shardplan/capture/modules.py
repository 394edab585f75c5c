"""Telling a recording which module is running."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from shardplan._torch import modules
from shardplan.capture.stand_in import thread


class ModuleCall:
    """Takes over a module's calls. It refers to the module weakly, so that a model is freed when it is dropped."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module: Any = weakref.ref(module)
        self.name = name
        modules.take_over_calls(module, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = thread.recording
        if recording is None:
            return self.unrecorded(self.module(), args, kwargs)
        self.recorded(recording)
        outer, recording.module = recording.module, self.name
        try:
            return modules.call_with_hooks(self.module())(*args, **kwargs)
        finally:
            recording.module = outer

    def recorded(self, recording: Any) -> None:
        """Called when the module is entered in the middle of a recording."""

    def unrecorded(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return modules.call_with_hooks(module)(*args, **kwargs)
