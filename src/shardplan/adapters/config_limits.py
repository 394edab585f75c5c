"""Refusing a config of transformers whose model could not be built in good time."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from shardplan.errors import ShardplanError

_MOST_LAYERS, _MOST_LABELS, _MOST_MODULES = 1000, 100_000, 20_000
_COUNTS_LAYERS = re.compile(r"(.*_)?(num|n)_(.*_)?(layers?|blocks?|stages)|(.*_)?(en|de)coder_layers|(.*_)?depths?")


def check_fields(fields: Any, name: str = "") -> None:
    """At any depth, and before transformers sees them: a config makes a list of its layers and a dict of its labels."""
    if isinstance(fields, dict):
        for key, value in fields.items():
            if key not in ("id2label", "label2id"):  # Their keys are the user's own.
                check_fields(value, f"{name}.{key}".lstrip("."))
    elif isinstance(fields, list):
        for value in fields:
            check_fields(value, name)
    elif isinstance(fields, int | float):
        leaf = name.rpartition(".")[2]
        most = _MOST_LABELS if leaf == "num_labels" else _MOST_LAYERS if _COUNTS_LAYERS.fullmatch(leaf) else None
        if most is not None and fields > most:
            raise ShardplanError(f"{name} is {fields}, and the limit is {most}. Plan fewer.")
        if most is not None and fields < 0:
            raise ShardplanError(f"{name} is {fields}, but it is a count. Correct that field.")


@contextlib.contextmanager
def limiting_modules() -> Iterator[None]:
    """While a model is built. This catches what multiplies modules under any other name, such as experts."""
    count = itertools.count(1)

    def check(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise ShardplanError(
                f"The model has more than {_MOST_MODULES:,} modules, which is the limit. Plan fewer layers."
            )

    with register_module_module_registration_hook(check):
        yield
