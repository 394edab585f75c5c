"""What `from_pretrained` does beside converting tensors. For any other model, each function here does nothing."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardplan.adapters import hub
from shardplan.adapters.libraries import is_transformers_model
from shardplan.ir import files

_FOR_SOME_TASKS = re.compile(r"(^|[._])(pooler|mask|masked)([._]|$)")
"""Parts of a base model that come and go with the head: a pooler, and the embedding of masked inputs."""


def extra_files(model: nn.Module) -> tuple[str, ...]:
    """Files of weights that may lie beside the usual ones."""
    return type(model.config).extra_files if is_transformers_model(model) else ()


def says_quantised(path: Path) -> bool:
    if not (path / hub.CONFIG).is_file():
        return False
    with files.reading(path / hub.CONFIG) as fields:
        return bool(fields.get("quantization_config"))


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The model's own table: for a name, the one whose tensor it takes unless the files tell the two apart."""
    return model.all_tied_weights_keys if is_transformers_model(model) else {}


def not_expected(model: nn.Module, missing: Collection[str], unused: Collection[str]) -> tuple[set[str], set[str]]:
    """Those of the names that the model does not declare harmless."""
    report: Any = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    if is_transformers_model(model):
        model._adjust_missing_and_unexpected_keys(report)
        report.missing_keys -= set(model._keys_to_ignore_on_save or ())
    return report.missing_keys, report.unexpected_keys


def serves_one_task(model: nn.Module, name: str) -> bool:
    """Whether the tensor is no part of the base model that all tasks share."""
    if not is_transformers_model(model):
        return False
    if _FOR_SOME_TASKS.search(name):
        return True
    bases = tuple(f"{prefix}." for prefix, module in model.named_modules() if prefix and is_transformers_model(module))
    return bool(bases) and not name.startswith(bases)


def may_be_spare(model: nn.Module, name: str) -> bool:
    """Whether a tensor of this name may be left over from another task, though its module is there."""
    return is_transformers_model(model) and ("." not in name or bool(_FOR_SOME_TASKS.search(name)))


def with_right_prefix(model: nn.Module, name: str) -> str:
    """Where in the model a stored tensor would lie. Either may be a base model, whose names lack its prefix."""
    if not is_transformers_model(model) or not (prefix := model.base_model_prefix):
        return name
    children, first = dict(model.named_children()), name.partition(".")[0]
    if prefix not in children:
        return name.removeprefix(f"{prefix}.")
    return f"{prefix}.{name}" if first not in children and first in dict(children[prefix].named_children()) else name


def kept_in_float32(model: nn.Module, names: Collection[str]) -> list[str]:
    """Those of the names that are not to be rounded to the model's half precision."""
    if not is_transformers_model(model) or model.dtype not in (torch.float16, torch.bfloat16):
        return []
    from transformers.core_model_loading import build_glob_alternation

    if not (patterns := model._get_dtype_plan(model.dtype)):
        return []
    matcher, *_ = build_glob_alternation(list(patterns))
    return list(filter(matcher.search, names))


def generation_config(model: nn.Module, path: Path) -> Any:
    """The folder's settings for `generate`. None if it has none, or if the script has changed the model's."""
    if not is_transformers_model(model) or not model.can_generate() or not (path / hub.GENERATION_CONFIG).is_file():
        return None
    kind: Any = model.generation_config_class
    try:
        untouched = kind.from_model_config(model.config)
    except NotImplementedError:
        untouched = kind()
    return kind.from_pretrained(path) if model.generation_config == untouched else None
