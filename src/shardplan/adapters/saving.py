"""`save_pretrained` for a parallelized model. Rank 0 writes, and asks the others for one tensor at a time."""

from __future__ import annotations

import inspect
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplan.adapters import conversion, peft_models
from shardplan.adapters.libraries import is_transformers_model
from shardplan.capture.copies import copies
from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.sources import Computed, Source
from shardplan.checkpoint.whole import gathered, memory_of, on_first_rank, with_wholes_on_first_rank
from shardplan.comm.agreement import broadcast_object, failing_together, require_same
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.layout.rule import TensorSpec


def has_save_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained")


def is_sentence_model(module: nn.Module) -> bool:
    """Those of sentence-transformers are written by `save`."""
    return hasattr(module, "save") and any(
        each.__module__.startswith("sentence_transformers.") for each in type(module).__mro__
    )


class _Options(NamedTuple):
    """The arguments of transformers' `save_pretrained`, by name."""

    given: dict[str, Any]
    defaults: dict[str, Any]

    def get(self, name: str) -> Any:
        return self.given[name] if name in self.given else self.defaults[name]


def save_pretrained(
    job: Job, model: Any, /, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any
) -> None:
    """Every rank must call it."""
    require_same(job, {"the call": "save_pretrained"}, "Every rank must call save_pretrained.")
    takes_state = "state_dict" in inspect.signature(type(model).save_pretrained).parameters
    if state_dict is None and not (takes_state or is_transformers_model(model) or peft_models.is_peft_model(model)):
        save_as_plain_model(job, model, "save_pretrained", args, kwargs)
        return
    with failing_together(job, "save_pretrained"):
        options = _options(model, args, kwargs) if is_transformers_model(model) else None
        state = model.state_dict(keep_vars=True) if state_dict is None else state_dict
    is_adapter = model._hf_peft_config_loaded if options else peft_models.is_peft_model(model)
    # transformers uploads only the folder that it has written itself.
    if options and not is_adapter and not broadcast_object(job, options.get("push_to_hub")):
        on_first_rank(job, state, "save_pretrained", partial(_write_folder, model, state, options))
        return
    left_out = {memory_of(x) for x in peft_models.never_saved(model)} if is_adapter else set()
    blanks = {key: _blank(x) for key, x in state.items() if isinstance(x, Tensor) and memory_of(x) in left_out}
    whole = gathered(job, {key: x for key, x in state.items() if key not in blanks}, keep=job.rank == 0)
    with failing_together(job, "save_pretrained", alone=True):
        if job.rank == 0:
            type(model).save_pretrained(model, *args, state_dict=whole | blanks, **kwargs)


def save_as_plain_model(
    job: Job, model: nn.Module, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Every rank must call it. Rank 0 calls the library's `method` on a copy of the model with whole weights."""
    parameters = [p for p in model.parameters() if isinstance(p, GlobalTensor)]

    def work(wholes: Mapping[int, Tensor]) -> None:
        given = {id(p): nn.Parameter(wholes[id(p)], p.requires_grad) for p in parameters}
        twin, _ = copies(model, ((), {}), True, (), given)
        getattr(twin, method)(*args, **kwargs)

    folder = next((x for x in (*args, *kwargs.values()) if isinstance(x, str | os.PathLike)), ".")
    with_wholes_on_first_rank(job, parameters, Path(folder), method, work)


def _options(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Options:
    from transformers import PreTrainedModel

    signature = inspect.signature(PreTrainedModel.save_pretrained)
    given = dict(signature.bind(model, *args, **kwargs).arguments)
    del given["self"]
    given |= given.pop("kwargs", {})
    if "state_dict" in given:
        raise ShardplanError("Pass state_dict to save_pretrained as a keyword.")
    if given.get("distributed_checkpoint"):
        raise ShardplanError("distributed_checkpoint=True is for models that torch shards. Use shardplan.save.")
    return _Options(given, {name: each.default for name, each in signature.parameters.items()})


def _blank(x: Tensor | Source) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _write_folder(model: Any, state: Mapping[str, Tensor], options: _Options, whole: Callable[[str], Tensor]) -> None:
    """The new files replace the old only once all have been written."""
    from huggingface_hub import split_torch_state_dict_into_shards

    if not options.get("is_main_process"):
        return
    stored: Mapping[str, Source] = {
        key: Computed(tuple(state[key].shape), state[key].dtype, partial(whole, key)) for key in _saved(model, state)
    }
    if options.get("save_original_format"):
        stored = conversion.to_stored(model, stored)
    variant = f".{options.get('variant')}" if options.get("variant") else ""
    split = split_torch_state_dict_into_shards(
        {key: _blank(source) for key, source in stored.items()},
        filename_pattern=f"model{variant}{{suffix}}.safetensors",
        max_shard_size=options.get("max_shard_size"),
    )
    folder, index = Path(options.get("save_directory")), f"model.safetensors.index{variant}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as name:
        draft, others = Path(name), {key: x for key, x in options.given.items() if key != "save_directory"}
        type(model).save_pretrained(model, name, state_dict={}, **others)
        (draft / f"model{variant}.safetensors").unlink(missing_ok=True)
        for file, keys in split.filename_to_tensors.items():
            specs = {key: TensorSpec(stored[key].shape, stored[key].dtype) for key in keys}
            tensor_file.write(draft / file, specs, lambda key: stored[key].whole())
        if split.is_sharded:
            metadata = {"total_parameters": model.num_parameters(), **split.metadata}
            fields = {"metadata": metadata, "weight_map": split.tensor_to_filename}
            (draft / index).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        weights = re.compile(rf"model{re.escape(variant)}(-\d{{5}}-of-\d{{5}})?\.safetensors|{re.escape(index)}")
        _move_in(draft, folder, weights)


def _saved(model: Any, state: Mapping[str, Tensor]) -> list[str]:
    """The keys that transformers would write: of tied tensors, only one."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    tokens: dict[object, Tensor] = {}
    for x in state.values():
        tokens.setdefault(memory_of(x), torch.empty(1, device="cpu"))
    ignored = model._keys_to_ignore_on_save or ()
    stand_ins = {key: tokens[memory_of(x)] for key, x in state.items() if key not in ignored}
    return list(remove_tied_weights_from_state_dict(stand_ins, model))


def _move_in(draft: Path, folder: Path, weights: re.Pattern[str]) -> None:
    """An earlier save's files of weights go, as a load might prefer them."""
    written = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    for path in written:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (draft / path).replace(folder / path)
    for path in folder.iterdir():
        if weights.fullmatch(path.name) and Path(path.name) not in written:
            path.unlink()
