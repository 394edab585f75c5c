"""From a config of transformers to a model on the meta device, with an example that is there too."""

from __future__ import annotations

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.adapters.config_limits import check_fields, limiting_modules
from shardplan.adapters.hub import CONFIG
from shardplan.errors import ShardplanError
from shardplan.ir import files

_MOST_IDS = 1 << 25
_MOST_TOKENS_WITHOUT_MASK = 1 << 20
"""A model that gets no mask looks for packed rows among the positions, for which all of them must be computed."""
_ONE_LABEL_A_ROW = ("SequenceClassification", "ImageClassification")
_ONE_LABEL_A_TOKEN = ("LM", "LMHeadModel", "ConditionalGeneration", "TokenClassification")


def model_and_example(
    name: str, path: Path, rows: int, length: int | None, dtype: torch.dtype
) -> tuple[nn.Module, dict[str, Tensor]]:
    """`name` is `path`, or else a name on the hub."""
    try:
        import transformers
    except ImportError:
        raise ShardplanError("Hugging Face models need the transformers package. Install it with pip.") from None
    transformers.logging.set_verbosity_error()
    config = _config(name, path)
    config.use_cache = False
    with torch.device("meta"):
        with limiting_modules():
            model = _model_class(config)(config).to(dtype).train()
        return model, _example(model, rows, length)


def with_lora(model: nn.Module, rank: int) -> nn.Module:
    """With adapters on all linear layers but the head, which alone are trained."""
    try:
        import peft
    except ImportError:
        raise ShardplanError("--lora needs the peft package. Install it with pip.") from None
    with torch.device("meta"):
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))  # type: ignore[arg-type]


def _config(name: str, path: Path) -> Any:
    import transformers
    from huggingface_hub import hf_hub_download

    if not path.exists():
        if path.suffix == ".json":
            raise ShardplanError(f"{name} does not exist. Check the path.")
        with files.reading(downloaded := hf_hub_download(name, CONFIG)) as fields:
            check_fields(fields)
        return transformers.AutoConfig.from_pretrained(downloaded, trust_remote_code=False)
    with files.reading(path / CONFIG if path.is_dir() else path) as fields:
        kind = fields.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise ShardplanError(f"The field 'model_type' is {kind!r}. Name a model of transformers, such as 'llama'.")
        check_fields(fields)
        try:
            config_class = transformers.CONFIG_MAPPING[kind]
            return config_class.from_dict(config_class._decode_special_floats(fields))
        except Exception as error:
            raise ShardplanError(f"{' '.join(str(error).split())} Correct that field.") from None


def _model_class(config: Any) -> Any:
    """The one that the config names, or else the first of the usual tasks that its type serves."""
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    tasks: list[Any] = [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        transformers.MODEL_MAPPING,
    ]
    for classes in tasks:
        if found := classes.get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise ShardplanError(f"transformers has no model for {config.model_type!r}. Name its class in 'architectures'.")


def _example(model: Any, rows: int, length: int | None) -> dict[str, Tensor]:
    config, task = model.config, type(model).__name__
    if model.main_input_name == "pixel_values":
        check_ids((rows,))
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        example = {"pixel_values": torch.empty(rows, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)}
    elif model.main_input_name == "input_ids":
        length = length or min(512, getattr(config, "max_position_embeddings", None) or 512)
        check_ids((rows, length))
        example = {"input_ids": torch.empty(rows, length, dtype=torch.int64)}
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        if takes_mask and rows * length > _MOST_TOKENS_WITHOUT_MASK:
            example["attention_mask"] = torch.empty(rows, length, dtype=torch.int64)
    else:
        raise ShardplanError(f"{task} takes {model.main_input_name}. Write a module:factory that gives an example.")
    if task.endswith(_ONE_LABEL_A_ROW):
        example["labels"] = torch.empty(rows, dtype=torch.int64)
    elif task.endswith(_ONE_LABEL_A_TOKEN) and "input_ids" in example:
        example["labels"] = example["input_ids"]
    return example


def check_ids(shape: tuple[int, ...]) -> None:
    """A forward may look at ids and masks, and those are then computed, even for an example on the meta device."""
    if math.prod(shape) > _MOST_IDS:
        raise ShardplanError(
            f"A batch of the shape {shape} is over the limit of {_MOST_IDS:,} tokens. Lower --length or --batch-size, "
            "which is one row a rank by default."
        )
