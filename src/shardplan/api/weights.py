"""From `weights=` to a source for each of a model's tensors. Nothing is read yet but headers and tied tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardplan.adapters import conversion, hub, loading, peft_models
from shardplan.adapters.conversion import Converted
from shardplan.adapters.libraries import is_transformers_model
from shardplan.api import weight_checks
from shardplan.api.held import tensor_at, tensor_names
from shardplan.api.ties import follow_stored_ties, names_by_tensor
from shardplan.checkpoint.sources import Source
from shardplan.checkpoint.weights import INDEX, ONE_FILE, files_at, tensors_in
from shardplan.errors import ShardplanError, first_few
from shardplan.ir.files import PathLike


class Weights(NamedTuple):
    sources: Mapping[str, Source]
    """By the first name of each tensor."""
    extra_state: Mapping[str, Source]
    """For keys of the state dict that are neither parameters nor buffers."""
    replaced: Collection[str] = ()
    """The tensors whose present values don't count: those with a source, and all else of a meta model."""
    transforms: Any = None
    """What transformers did to the files' tensors, if the model is one of its."""
    generation_config: Any = None

    def finish(self, model: nn.Module) -> None:
        """Once the tensors have been read."""
        base: Any = peft_models.base_of(model)
        if self.extra_state:
            model.load_state_dict({key: source.whole() for key, source in self.extra_state.items()}, strict=False)
        if self.transforms is not None:
            conversion.remember(base, self.transforms)
        if self.generation_config is not None:
            base.generation_config = self.generation_config


def find_weights(model: nn.Module, weights: PathLike, warn: bool, undo: ExitStack) -> Weights:
    """It ties, unties and widens the model's tensors as the files ask. `undo` gets what takes that back."""
    base = peft_models.without_adapters(model)
    extra_files = loading.extra_files(base)
    path, adapter = _base_and_adapter(model, hub.local_path(weights, extra_files), extra_files)
    beside = [path / name for name in extra_files if (path / name).is_file()]
    stored, where = tensors_in(dict.fromkeys([*files_at(path), *beside])), str(path)

    is_stored_with_adapters = not (model.state_dict().keys() - base.state_dict().keys()).isdisjoint(stored)
    target = model if is_stored_with_adapters else base
    is_converted = is_transformers_model(target) and not is_stored_with_adapters
    found = conversion.from_stored(target, stored) if is_converted else _by_name(target, stored)
    weight_checks.check_not_quantised(target, stored, found, where, loading.says_quantised(path))
    weight_checks.check_shapes(target, found.sources, where)
    follow_stored_ties(target, found.sources, where, undo)
    weight_checks.check_complete(target, found, where, warn)
    weight_checks.check_all_used(target, stored, found, where)
    for name in loading.kept_in_float32(target, found.sources):
        _widen(tensor_at(target, name), undo)

    state, held = target.state_dict(keep_vars=True), {name for names in names_by_tensor(target) for name in names}
    by_id = {id(state[name]): source for name, source in found.sources.items() if name in held}
    if target is not model:
        peft_models.check_adapters_can_start(model)
        for name, original in peft_models.copied_tensors(model).items():
            if source := by_id.get(id(tensor_at(model, original))):
                by_id[id(tensor_at(model, name))] = source
    if adapter is not None:
        by_id |= _adapter_sources(model, adapter)
    ids = {name: id(tensor_at(model, name)) for name in tensor_names(model)}
    is_meta = is_converted and any(p.is_meta for p in target.parameters())
    replaced = by_id.keys() | {id(p) for p in target.parameters() if is_meta}
    return Weights(
        {name: by_id[each] for name, each in ids.items() if each in by_id},
        {name: source for name, source in found.sources.items() if name not in held},
        {name for name, each in ids.items() if each in replaced},
        found.transforms if is_converted else None,
        loading.generation_config(base, path),
    )


def _base_and_adapter(model: nn.Module, path: Path, extra_files: tuple[str, ...]) -> tuple[Path, Path | None]:
    """A folder that holds only an adapter names the weights of its base."""
    adapter = path / hub.ADAPTER_FILE
    if not adapter.is_file():
        return path, None
    if (path / ONE_FILE).is_file() or (path / INDEX).is_file():
        return path, adapter if peft_models.is_peft_model(model) else None
    if not peft_models.is_peft_model(model):
        raise ShardplanError(
            f"{path} holds an adapter, and the model has none. Pass "
            f"peft.get_peft_model(model, peft.PeftConfig.from_pretrained({str(path)!r}))."
        )
    return hub.local_path(peft_models.base_named_in(path), extra_files), adapter


def _by_name(model: nn.Module, stored: Mapping[str, Source]) -> Converted:
    state = model.state_dict()
    sources = {key: source for key, source in stored.items() if key in state}
    return Converted(sources, {key: key for key in stored if key not in state})


def _widen(x: torch.Tensor, undo: ExitStack) -> None:
    if x.is_floating_point() and x.dtype.itemsize < 4:
        undo.callback(setattr, x, "data", x.data)
        x.data = x.data.float()


def _adapter_sources(model: nn.Module, path: Path) -> dict[int, Source]:
    """By the ids of the model's tensors."""
    stored, (needed, possible) = tensors_in([path]), peft_models.adapter_file_tensors(model)
    advice = "Give get_peft_model the config that the adapter was saved with."
    if missing := [key for key in needed if key not in stored]:
        raise ShardplanError(f"{path} lacks {first_few(missing, 4)}. {advice}")
    if unused := [key for key in stored if key not in possible]:
        raise ShardplanError(f"{path} has {first_few(unused, 4)}, for which the model has no place. {advice}")
    for key, source in stored.items():
        if source.shape != (shape := tuple(possible[key].shape)):
            raise ShardplanError(f"{key} has the shape {source.shape} in {path}, but {shape} in the model. {advice}")
    return {id(possible[key]): source for key, source in stored.items()}
