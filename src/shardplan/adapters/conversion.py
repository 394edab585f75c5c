"""transformers' own conversions between a model's tensors and those of its files, applied to sources."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.checkpoint.rearranging import rearranged
from shardplan.checkpoint.sources import Source
from shardplan.errors import ShardplanError, first_few


class Converted(NamedTuple):
    sources: dict[str, Source]
    """By the model's names."""
    unused: dict[str, str]
    """The keys that have no place in the model, each with the name that it would have."""
    transforms: Sequence[Any] = ()
    """Those that were needed."""


class _Group(NamedTuple):
    """Tensors that are converted together."""

    converter: Any
    """None if there is one tensor, which is only renamed."""
    patterns: dict[str, Any]
    """By key, the converter's pattern that it matches."""


class _Transforms:
    def __init__(self, transforms: Sequence[Any]) -> None:
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self.converters for pattern in each.source_patterns}
        self.groups: dict[str, _Group] = {}
        """By the name of their first result."""

    def collect(self, key: str, name: str, pattern: str | None) -> None:
        converter = None if pattern is None else self._by_pattern[pattern]
        self.groups.setdefault(name, _Group(converter, {})).patterns[key] = pattern


def from_stored(model: Any, stored: Mapping[str, Source]) -> Converted:
    """As in `from_pretrained`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    mapping, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    transforms, unused = _Transforms(mapping), {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, transforms.renamings, transforms.converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        if name in state:
            transforms.collect(key, name, pattern)
        else:
            unused[key] = name
    sources = {}
    for first, group in transforms.groups.items():
        for name, source in _results(model, first, group, stored, state[first].dtype).items():
            if name in state:
                sources[name] = source
            else:
                unused[next(iter(group.patterns))] = name
    return Converted(sources, unused, [each for each in mapping if each.was_used()])


def to_stored(model: Any, own: Mapping[str, Source]) -> dict[str, Source]:
    """As in `save_pretrained`: back to the form that the model was loaded from, or else to its type's usual one."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, dot_natural_key, rename_source_key

    mapping = vars(model).get("_weight_conversions")
    if mapping is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        mapping = [each for each in usual if not isinstance(each, PrefixChange)]
    transforms = _Transforms([each.reverse_transform() for each in reversed(mapping)])
    for name in sorted(own, key=dot_natural_key):
        transforms.collect(name, *rename_source_key(name, [], transforms.converters))
    stored = {}
    for first, group in transforms.groups.items():
        for name, source in _results(model, first, group, own, None).items():
            key, _ = rename_source_key(name, transforms.renamings, [])
            if key in stored:
                raise ShardplanError(f"transformers would store two tensors as {key}. Pass save_original_format=False.")
            stored[key] = source
    return stored


def remember(model: Any, transforms: Sequence[Any]) -> None:
    """So that `to_stored` undoes them."""
    model._weight_conversions = list(transforms)


def _results(
    model: Any, first: str, group: _Group, sources: Mapping[str, Source], dtype: torch.dtype | None
) -> dict[str, Source]:
    operands = [sources[key] for key in group.patterns]
    if group.converter is None:
        return {first: operands[0]}

    def convert(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(group.converter)
        for (key, pattern), x in zip(group.patterns.items(), tensors, strict=True):
            converter.add_tensor(first, key, pattern, x)
        results = converter.convert(first, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    try:
        return rearranged(convert, operands, [dtype or each.dtype for each in operands])
    except (RuntimeError, ValueError, LookupError) as error:
        raise ShardplanError(
            f"transformers can't make {first} of {first_few(list(group.patterns), 2)}: {error} Build the model from "
            "the config that the weights were saved with."
        ) from error
