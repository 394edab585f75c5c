"""Tiny models of transformers' types, each with two batches on which it trains in one process."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import tiny_batches as batches
import torch
import transformers
from tiny_batches import Batch
from tiny_configs import tiny_config
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 3_000_000
MOST_PLACES = 40
"""The most tokens that one image or sound may become."""


class Task(NamedTuple):
    group: str
    classes: Mapping[str, Any]
    """The name of the model's class, by model type."""
    make_batch: Callable[..., Batch]


def _task(group: str, mapping: str, make_batch: Callable[..., Batch]) -> Task:
    return Task(group, getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"), make_batch)


_SEQ2SEQ = _task("seq2seq", "SEQ_TO_SEQ_CAUSAL_LM", batches.seq2seq)
_SOUND = re.compile("audio|music|asr|speech|vox|transcribe")
_LISTENERS = {name: kind for name, kind in _SEQ2SEQ.classes.items() if _SOUND.search(name)}
"""Language models that take sound in their prompt."""
_TASKS = [
    _task("image-text", "IMAGE_TEXT_TO_TEXT", batches.image_text),
    Task("audio", _LISTENERS, batches.audio_text),
    _task("audio", "CTC", batches.transcription),
    _SEQ2SEQ,
    _task("audio", "SPEECH_SEQ_2_SEQ", batches.transcription),
    _task("audio", "AUDIO_CLASSIFICATION", batches.sound_classification),
    _task("masked", "MASKED_LM", batches.masked),
    _task("vision", "OBJECT_DETECTION", batches.detection),
    _task("vision", "IMAGE_CLASSIFICATION", batches.classification),
    _task("vision", "SEMANTIC_SEGMENTATION", batches.segmentation),
    _task("vision", "DEPTH_ESTIMATION", batches.depth),
    _task("causal", "CAUSAL_LM", batches.causal),
]
TYPES = {name: task for task in reversed(_TASKS) for name in task.classes}
"""A type that serves several tasks counts once, for the first of them."""
GROUPS = ["causal", "masked", "seq2seq", "image-text", "vision", "audio"]


class Tiny(NamedTuple):
    model: nn.Module
    batches: list[Batch]
    dtype: torch.dtype


def build(model_type: str) -> Tiny:
    """In float64 if the model runs in it, else in float32. Raises if it trains in neither."""
    torch.manual_seed(0)
    model = tiny_model(model_type)
    make_batch = TYPES[model_type].make_batch
    if make_batch in (batches.image_text, batches.audio_text):
        make_batch = partial(make_batch, places=_places(model, make_batch))
    data = [make_batch(model), make_batch(model)]
    try:
        return _checked(model, data, torch.float64)
    except Exception:
        return _checked(model, data, torch.float32)


def step(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """One forward and backward. Returns the tensors of the output, by name."""
    model.zero_grad()
    # Some models write into their inputs.
    outputs = {name: x for name, x in model(**copy.deepcopy(batch)).items() if isinstance(x, Tensor)}
    loss = outputs["loss"].mean() if "loss" in outputs else next(iter(outputs.values())).square().mean()
    loss.backward()
    return outputs


def tiny_model(model_type: str, most_parameters: int = MOST_PARAMETERS) -> nn.Module:
    names, config = TYPES[model_type].classes[model_type], tiny_config(model_type)
    kind = getattr(transformers, names if isinstance(names, str) else names[0])
    if TYPES[model_type].group == "causal" and not isinstance(config, kind.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        sizes = {name: p.numel() for name, p in kind(copy.deepcopy(config)).named_parameters()}
    if sum(sizes.values()) > most_parameters:
        raise ValueError(f"it has {sum(sizes.values()):,} parameters; the largest is {max(sizes, key=sizes.get)}")
    model = kind(config).float().train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # Not every rate is in the config.
            module.p = 0.0
    with torch.no_grad():  # A gate or a scale that starts at zero would hide the gradients behind it.
        for _, parameter in sorted(model.named_parameters()):
            if parameter.is_floating_point():
                parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def _places(model: nn.Module, make_batch: Callable[..., Batch]) -> int:
    """How many tokens an image or a sound becomes: a number that the model does not refuse."""
    for places in (*range(2, MOST_PLACES), 1):  # Some models take a lone token for a request to expand it themselves.
        try:
            with torch.no_grad():
                model(**make_batch(model, places))
            return places
        except (ValueError, RuntimeError) as error:
            if not re.search("tokens|shape mismatch", str(error)):
                raise
    return MOST_PLACES


def _checked(model: nn.Module, data: list[Batch], dtype: torch.dtype) -> Tiny:
    """Raises unless the steps are finite, free of randomness, and make use of the images or sounds."""
    model = copy.deepcopy(model).to(dtype)
    data = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, data)
    trial = copy.deepcopy(model)
    for batch in data:
        outputs = step(trial, batch)
        if not all(p.grad.isfinite().all() for p in trial.parameters() if p.grad is not None):
            raise ValueError("a gradient is not finite")

    def changes(batch: Batch) -> bool:
        twin = copy.deepcopy(model)
        step(twin, data[0])
        return any(not torch.equal(x, outputs[name]) for name, x in step(twin, batch).items())

    if changes(data[1]):
        raise ValueError("its results are random")
    media = {name: x for name, x in data[0].items() if name.startswith(batches.MEDIA) and x.is_floating_point()}
    if media and not changes(data[1] | media):
        raise ValueError(f"it ignores {', '.join(media)}")
    return Tiny(model, data, dtype)
