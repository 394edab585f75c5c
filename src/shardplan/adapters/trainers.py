"""How a stock trainer makes itself known, without being imported."""

from __future__ import annotations

import sys
import traceback
from types import FrameType

PREPARED = "_is_accelerate_prepared"
"""The attribute that Accelerate asks a model for before it does anything to it. transformers' Trainer goes that way."""
_STRATEGIES = "lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy"


def is_in_stock_lightning(frame: FrameType) -> bool:
    """Whether one of Lightning's own strategies runs the training step that has led to `frame`."""
    if not any(name in sys.modules for name in _STRATEGIES):
        return False
    steps = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "training_step")
    return any(each.f_globals.get("__name__") in _STRATEGIES for each in steps)
