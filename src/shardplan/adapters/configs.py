"""From a config of transformers to a model on the meta device, with an example."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardplan.errors import ShardplanError
from shardplan.ir import files

_MOST_LAYERS = 1000


def _config(name: str, path: Path) -> Any:
    import transformers

    if not path.exists():
        if path.suffix == ".json":
            raise ShardplanError(f"{name} does not exist. Check the path.")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with files.reading(path / "config.json" if path.is_dir() else path) as fields:
        kind = fields.pop("model_type", None)
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise ShardplanError(f"The field 'model_type' is {kind!r}. Name a model of transformers, such as 'llama'.")
        try:
            return transformers.AutoConfig.for_model(kind, **fields)
        except Exception as error:
            raise ShardplanError(f"{' '.join(str(error).split())} Correct that field.") from None


def model_and_example(
    name: str, path: Path, rows: int, length: int | None, dtype: torch.dtype
) -> tuple[nn.Module, Any]:
    try:
        import transformers
    except ImportError:
        raise ShardplanError("Hugging Face models need the transformers package. Install it with pip.") from None
    transformers.logging.set_verbosity_error()
    config = _config(name, path)
    if (layers := getattr(config, "num_hidden_layers", 0)) > _MOST_LAYERS:
        raise ShardplanError(f"{name}: num_hidden_layers is {layers}, and the limit is {_MOST_LAYERS}. Plan fewer.")
    config.use_cache = False
    automatic = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    automatic += (transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, transformers.MODEL_MAPPING)  # type: ignore[assignment]
    classes = [getattr(transformers, each, None) for each in config.architectures or ()]
    kind = next(filter(None, (*classes, *(each.get(type(config), None) for each in automatic))))
    with torch.device("meta"):
        model = (kind[0] if isinstance(kind, tuple) else kind)(config).to(dtype).train()
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = (rows, getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
        example = {"pixel_values": torch.empty(shape, dtype=dtype, device="meta")}
    elif model.main_input_name == "input_ids":
        most = getattr(config, "max_position_embeddings", None)
        example = {"input_ids": torch.zeros(rows, length or min(512, most or 512), dtype=torch.int64)}
    else:
        raise ShardplanError(f"{name} takes {model.main_input_name}. Write a module:factory that gives an example.")
    task = type(model).__name__
    if task.endswith(("SequenceClassification", "ImageClassification")):
        example["labels"] = torch.zeros(rows, dtype=torch.int64)
    elif (
        task.endswith(("LM", "LMHeadModel", "ConditionalGeneration", "TokenClassification")) and "input_ids" in example
    ):
        example["labels"] = example["input_ids"]
    return model, example
