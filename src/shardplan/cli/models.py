"""From what the user names to a model on the meta device, with an example."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardplan.adapters.configs import model_and_example, with_lora
from shardplan.checks import check_names
from shardplan.errors import ShardplanError
from shardplan.host.source import where_raised

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def full_name(dtype: str) -> str:
    dtype = next((full for full, short in _DTYPES.items() if dtype == short), dtype)
    check_names([dtype], _DTYPES, "dtype")
    return dtype


def build(
    name: str, rows: int | None, length: int | None, dtype: str, ranks: int, lora: int | None = None
) -> tuple[nn.Module, Any]:
    dtype = full_name(dtype)
    path = Path(name).expanduser()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the JSON.
            if ":" not in name or path.exists():
                model, example = model_and_example(name, path, rows or ranks, length, getattr(torch, dtype))
            elif rows or length or dtype != "float32":
                raise ShardplanError("A factory gives its own example. Leave out --batch-size, --length and --dtype.")
            else:
                model, example = _from_factory(name)
            return with_lora(model, lora) if lora else model, example
    except ShardplanError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise ShardplanError(f"Can't build {name}: {type(error).__name__}: {cause}{where_raised(error)}") from None


def _from_factory(name: str) -> tuple[nn.Module, Any]:
    module, _, function = name.rpartition(":")
    sys.path.insert(0, os.getcwd())
    if module.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(module)))
        module = Path(module).stem
    factory = getattr(importlib.import_module(module), function)
    with torch.device("meta"):
        made = factory()
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ShardplanError(f"{name} returned a {type(made).__name__}. It must return a pair: (model, example).")
    return made[0], made[1]
