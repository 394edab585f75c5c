"""Finding a model's tensors in the files that transformers writes."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn

from shardplan.adapters.libraries import is_transformers_model
from shardplan.checkpoint.weights import Weights
from shardplan.comm.job import Job
from shardplan.errors import ShardplanError, ShardplanWarning, first_few
from shardplan.ir import files
from shardplan.layout.shards import Range

_OLD_NAMES = {"weight": "gamma", "bias": "beta"}
# transformers stores each expert's matrices apart, and stacks them when it loads.
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(\w+)\.weight")
_STACKED = {
    **dict.fromkeys(["w1", "gate_proj"], ("gate_up_proj", 0)),
    **dict.fromkeys(["w3", "up_proj"], ("gate_up_proj", 1)),
    **dict.fromkeys(["w2", "down_proj"], ("down_proj", 0)),
}
"""The tensor that each matrix goes to, and which part of it."""


class PretrainedWeights(Weights):
    def __init__(self, path: files.PathLike) -> None:
        super().__init__(path)
        self._stack_experts()

    def _stack_experts(self) -> None:
        found: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        for key, shape in self.shapes.items():
            if (match := _EXPERT.fullmatch(key)) and match[3] in _STACKED and len(shape) == 2:
                name, part = _STACKED[match[3]]
                found[f"{match[1]}.{name}"][int(match[2]), part] = key
        for name, keys in found.items():
            experts, parts = (max(each) + 1 for each in zip(*keys, strict=True))
            (rows, columns), *others = {self.shapes[key] for key in keys.values()}
            if len(keys) == experts * parts and not others and name not in self.shapes:
                self.shapes[name] = experts, parts * rows, columns
                self._pieces[name] = [
                    self._pieces[key][0]._replace(
                        runs=[[Range(expert, 1)], [Range(part * rows, rows)], [Range(0, columns)]]
                    )
                    for (expert, part), key in keys.items()
                ]

    def key_for(self, names: Sequence[str], prefix: str) -> str | None:
        """The key of the tensor that has these names. As in transformers, either may lack the base model's `prefix`."""
        names = [*names, *(name.removeprefix(f"{prefix}.") for name in names), *(f"{prefix}.{name}" for name in names)]
        old = [f"{owner}.{_OLD_NAMES.get(leaf)}" for owner, _, leaf in (name.rpartition(".") for name in names)]
        old += [name.replace(".mlp.", ".block_sparse_moe.") for name in names]
        return next((key for key in (*names, *old) if key in self.shapes), None)


def match_weights(
    job: Job, model: nn.Module, tensors: Mapping[str, list[str]], weights: PretrainedWeights
) -> dict[str, str]:
    """The key of each parameter and persistent buffer. Only a head on a Hugging Face base model may be missing."""
    prefix = model.base_model_prefix if is_transformers_model(model) else ""
    stored, keys, missing = model.state_dict(), {}, []
    for name, names in tensors.items():
        if name in stored and (key := weights.key_for(names, prefix)):
            if weights.shapes[key] != (shape := tuple(stored[name].shape)):
                raise ShardplanError(
                    f"{key} has the shape {weights.shapes[key]} in {weights.path}, but the model's {name} has {shape}. "
                    "Build the model from the config that the weights were saved with."
                )
            keys[name] = key
        elif name in stored and not name.endswith("num_batches_tracked"):
            missing.append(name)
    headless = (
        prefix and hasattr(model, prefix) and not any(n.startswith(prefix) and "pooler" not in n for n in missing)
    )
    text = f"{weights.path} lacks {first_few(missing, 4)}"
    if missing and not (headless and keys):
        spare = [key for key in weights.shapes if key not in keys.values()]
        raise ShardplanError(f"{text}.{f' It has {spare[0]} instead.' if spare else ''} Pass this model's weights.")
    if missing and job.rank == 0:
        warnings.warn(f"{text}, so the model initialises them.", ShardplanWarning, stacklevel=3)
    return keys
