"""Telling the objects of transformers and peft from others, without importing either."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HOOK_PACKAGES = ("transformers", "peft")
"""Their hooks are part of how a model computes, and keep to the call that they serve."""


def is_instance(item: object, module: str, class_name: str) -> bool:
    """Nothing is an instance of a class whose module has not been imported."""
    return module in sys.modules and isinstance(item, getattr(sys.modules[module], class_name))


def is_transformers_model(item: object) -> TypeGuard[PreTrainedModel]:
    return is_instance(item, "transformers.modeling_utils", "PreTrainedModel")
