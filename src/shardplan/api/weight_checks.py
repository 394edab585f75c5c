"""Whether stored weights are those of a model."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Mapping

import torch
from torch import nn

from shardplan._torch.shallow import children_of
from shardplan.adapters import loading
from shardplan.adapters.conversion import Converted
from shardplan.api.ties import names_by_tensor
from shardplan.checkpoint.sources import Source
from shardplan.errors import ShardplanError, ShardplanWarning, first_few

_log = logging.getLogger(__name__)

OTHER_CONFIG = "Build the model from the config that the weights were saved with."
_QUANTISED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def check_not_quantised(
    model: nn.Module, stored: Mapping[str, Source], found: Converted, where: str, says_so: bool
) -> None:
    """Narrow numbers are cast like any others, unless something may be their scale."""
    own = {x.dtype for x in (*model.parameters(), *model.buffers())}
    narrow = [key for key, source in stored.items() if source.dtype in _QUANTISED and source.dtype not in own]
    if (narrow and found.unused) or (says_so and (narrow or found.unused)):
        sign = f"{narrow[0]} is {stored[narrow[0]].dtype}" if narrow else "its config says so"
        scale = f", and the model has no use for {next(iter(found.unused))}" if found.unused else ""
        raise ShardplanError(f"{where} holds quantised weights: {sign}{scale}. Dequantise them, and save them again.")


def check_shapes(model: nn.Module, sources: Mapping[str, Source], where: str) -> None:
    state = model.state_dict()
    for name, source in sources.items():
        if source.shape != (shape := tuple(state[name].shape)):
            raise ShardplanError(
                f"{name} has the shape {source.shape} in {where}, but the model's {name} has {shape}. {OTHER_CONFIG}"
            )


def check_complete(model: nn.Module, found: Converted, where: str, warn: bool) -> None:
    """Only what serves one task may be missing, such as a new head."""
    lacking = [names for names in names_by_tensor(model) if found.sources.keys().isdisjoint(names)]
    unexpected, _ = loading.not_expected(model, [name for names in lacking for name in names], ())
    lacking = [names for names in lacking if unexpected.issuperset(names)]
    lacking = [names for names in lacking if not names[0].endswith("num_batches_tracked")]
    needed = [names[0] for names in lacking if not all(loading.serves_one_task(model, name) for name in names)]
    if needed:
        instead = f" It has {next(iter(found.unused))} instead." if found.unused else ""
        raise ShardplanError(f"{where} lacks {first_few(needed, 4)}.{instead} Pass this model's weights.")
    if lacking and warn:
        text = f"{where} lacks {first_few([names[0] for names in lacking], 4)}, so the model initialises them."
        warnings.warn(text, ShardplanWarning, stacklevel=5)


def check_all_used(model: nn.Module, stored: Mapping[str, Source], found: Converted, where: str) -> None:
    """Only a head that the model lacks may be left over, or something that is not learnt, such as a mask."""
    _, unexpected = loading.not_expected(model, (), found.unused.values())
    learnt = [key for key in found.unused if stored[key].dtype.is_floating_point or stored[key].dtype.is_complex]
    lost = [key for key in learnt if found.unused[key] in unexpected and not _may_be_spare(model, found.unused[key])]
    if lost:
        raise ShardplanError(f"{where} has {first_few(lost, 4)}, for which the model has no place. {OTHER_CONFIG}")
    if found.unused:
        _log.info("the model has no use for %s in %s", first_few(list(found.unused), 8), where)


def _may_be_spare(model: nn.Module, name: str) -> bool:
    if loading.may_be_spare(model, name):
        return True
    *path, leaf = loading.with_right_prefix(model, name).split(".")
    module, is_in_block = model, False
    for step in path:
        children = children_of(module)
        if step not in children:
            is_another_layer = step.isdigit() or _unnumbered(step) in map(_unnumbered, children)
            return not is_in_block and not is_another_layer
        module, is_in_block = children[step], is_in_block or step != _unnumbered(step)
    return leaf in dict(module.named_buffers(recurse=False))  # One that is no longer saved.


def _unnumbered(name: str) -> str:
    return re.sub(r"_?\d+", "", name)
