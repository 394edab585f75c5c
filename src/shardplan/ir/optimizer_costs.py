"""What torch's stock optimizers cost, for each entry of a parameter."""

from __future__ import annotations

from typing import NamedTuple


class OptimizerCost(NamedTuple):
    states: int
    """Tensors of the parameter's size that it keeps."""
    temporaries: int
    """Tensors of that size that its step makes, for one parameter at a time on CPU."""
    work: float
    """Entries read and written in a step, as a share of AdamW's 20."""
    fused_work: float | None = None
    """The same for its fused form, if that is what runs on CPU."""


FUSED_ITEMSIZES = (4, 8)
"""In half precision, the fused form would round differently."""


OPTIMIZERS = {
    "adamw": OptimizerCost(2, 3, 1.0, 0.35),
    "adam": OptimizerCost(2, 3, 0.9, 0.35),
    "sgd": OptimizerCost(0, 0, 0.15),
    "momentum": OptimizerCost(1, 0, 0.4),
    "adagrad": OptimizerCost(1, 2, 0.55),
    "rmsprop": OptimizerCost(1, 2, 0.65),
    "adafactor": OptimizerCost(0, 2, 0.8),
}
