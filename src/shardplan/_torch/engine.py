"""The backward that autograd's engine is running."""

from __future__ import annotations

from collections.abc import Callable

import torch

NO_BACKWARD = -1

backward_number: Callable[[], int] = torch._C._current_graph_task_id
"""A number that no other backward of this process has, or `NO_BACKWARD`."""


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a backward: call `callback` when it ends. What that raises, the backward raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
