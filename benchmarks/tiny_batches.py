"""Padded batches of 3 rows for tiny models of transformers, with the inputs that each model's forward names."""

import inspect
from typing import Any

import torch
from tiny_configs import FIRST_SPECIAL, FIRST_WORD, FRAMES, IMAGE, MEL_BINS, PATCH
from torch import Tensor, nn

Batch = dict[str, Any]

ROWS, WORDS = 3, 10
IGNORED = -100
MEDIA = ("pixel_values", "input_values", "input_features")
"""The inputs that hold images or sound."""


def takes(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def _mask(length: int, most_padding: int = 3) -> Tensor:
    """One row is full, and the others end early."""
    padding = torch.randint(1, most_padding + 1, (ROWS,))
    padding[torch.randint(ROWS, ())] = 0
    return (torch.arange(length) < length - padding[:, None]).long()


def _words(model: nn.Module, length: int) -> tuple[Tensor, Tensor]:
    """Ordinary tokens, and their mask."""
    config, mask = model.config.get_text_config(), _mask(length)
    ids = torch.randint(FIRST_WORD, FIRST_SPECIAL, (ROWS, length))
    return ids.masked_fill(mask == 0, _setting(config, "pad_token_id", default=0)), mask


def _targets(model: nn.Module, length: int = 6) -> Tensor:
    ids, mask = _words(model, length)
    return ids.masked_fill(mask == 0, IGNORED)


def causal(model: nn.Module) -> Batch:
    ids, mask = _words(model, WORDS)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORED)}


def masked(model: nn.Module) -> Batch:
    batch = causal(model)
    batch["labels"][:, 1:].masked_fill_(torch.rand(ROWS, WORDS - 1) < 0.5, IGNORED)
    return batch


def seq2seq(model: nn.Module) -> Batch:
    return causal(model) | {"labels": _targets(model)}


def _prompt(model: nn.Module, token: int | None, places: int) -> Batch:
    """Text in which each row has `places` copies of `token`, for the features of its image or sound."""
    batch = causal(model)
    if token is not None:
        for name, fill in {"input_ids": token, "attention_mask": 1, "labels": IGNORED}.items():
            batch[name] = torch.cat([batch[name][:, :2], torch.full((ROWS, places), fill), batch[name][:, 2:]], dim=1)
    if model.config.is_encoder_decoder:
        batch["labels"] = _targets(model)
    return batch


def _pixels(config: Any, default: int = IMAGE) -> Tensor:
    size = _setting(config, "image_size", default=default)
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return torch.randn(ROWS, _setting(config, "num_channels", default=3), height, width)


def image_text(model: nn.Module, places: int) -> Batch:
    config = model.config
    vision, token = _setting(config, "vision_config", default=config), _setting(config, "image_token_id")
    batch = _prompt(model, token, places)
    pixels = _pixels(vision)
    if takes(model, "image_grid_thw"):  # The patches of all images, one after the other.
        side, patch = IMAGE // PATCH, _setting(vision, "patch_size", default=PATCH)
        pixels = torch.randn(ROWS * side**2, 3 * _setting(vision, "temporal_patch_size", default=1) * patch**2)
        batch["image_grid_thw"] = torch.tensor([[1, side, side]] * ROWS)
    if takes(model, "mm_token_type_ids") and token is not None:
        batch["mm_token_type_ids"] = (batch["input_ids"] == token).long()
    if takes(model, "token_type_ids") and token is not None:
        batch["token_type_ids"] = (batch["input_ids"] == token).long()
    if takes(model, "qformer_input_ids"):
        batch["qformer_input_ids"], batch["qformer_attention_mask"] = _words(model, 6)
    if hasattr(config, "image_grid_pinpoints") or vision.model_type == "pixtral":
        batch["image_sizes"] = torch.tensor([pixels.shape[-2:]] * ROWS)
    if takes(model, "pixel_attention_mask") and not takes(model, "spatial_shapes"):  # A row has a list of images.
        pixels = pixels[:, None]
    if hasattr(config, "image_grid_pinpoints"):  # An image comes whole, and as one tile.
        pixels = torch.stack([pixels, _pixels(vision)], dim=1)
    return batch | {"pixel_values_images" if takes(model, "pixel_values_images") else "pixel_values": pixels}


def classification(model: nn.Module) -> Batch:
    pixels = _pixels(_setting(model.config, "vision_config", default=model.config), 64)
    return {"pixel_values": pixels, "labels": torch.randint(model.config.num_labels, (ROWS,))}


def segmentation(model: nn.Module) -> Batch:
    pixels = _pixels(model.config, 64)
    return {"pixel_values": pixels, "labels": torch.randint(model.config.num_labels, (ROWS, *pixels.shape[-2:]))}


def depth(model: nn.Module) -> Batch:
    return {"pixel_values": _pixels(_setting(model.config, "backbone_config", default=model.config), 64)}


def detection(model: nn.Module) -> Batch:
    pixels = _pixels(model.config, 64)
    labels = [
        {"class_labels": torch.randint(model.config.num_labels, (count,)), "boxes": 0.2 + 0.3 * torch.rand(count, 4)}
        for count in (2, 1, 3)
    ]
    batch = {"pixel_values": pixels, "labels": labels}
    if takes(model, "pixel_mask"):
        batch["pixel_mask"] = _mask(pixels.shape[-1], 24)[:, None].repeat(1, pixels.shape[-2], 1)
    return batch


def _sound(model: nn.Module) -> Batch:
    """A waveform or a spectrogram, and its mask."""
    config = _setting(model.config, "audio_config", "encoder_config", default=model.config)
    if takes(model, "input_values") and (hasattr(config, "conv_dim") or not hasattr(config, "num_mel_bins")):
        return {"input_values": torch.randn(ROWS, 4000), "attention_mask": _mask(4000, 800)}
    name = "input_values" if takes(model, "input_values") else "input_features"
    like_whisper = hasattr(config, "max_source_positions") and config.model_type not in (
        "speech_to_text",
        "wav2vec2-bert",
    )
    bins_first = like_whisper or config.model_type == "glmasr_encoder"
    features = torch.randn(ROWS, MEL_BINS, FRAMES) if bins_first else torch.randn(ROWS, FRAMES, MEL_BINS)
    return {name: features, "attention_mask": _mask(FRAMES, 6)}


def transcription(model: nn.Module) -> Batch:
    return _sound(model) | {"labels": _targets(model, 4)}


def sound_classification(model: nn.Module) -> Batch:
    batch = _sound(model)
    del batch["attention_mask"]  # These models take clips of one length.
    return batch | {"labels": torch.randint(model.config.num_labels, (ROWS,))}


def audio_text(model: nn.Module, places: int) -> Batch:
    sound = _sound(model)
    mask = torch.ones_like(sound.pop("attention_mask"))  # Sounds of one length fill the same number of places.
    masks = {name: mask for name in ("feature_attention_mask", "input_features_mask") if takes(model, name)}
    return _prompt(model, model.config.audio_token_id, places) | sound | masks
