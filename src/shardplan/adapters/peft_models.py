"""Models that peft has added adapters to: the base model inside, and the values that the adapters start from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardplan._torch.shallow import children_of, with_children
from shardplan.adapters import hub
from shardplan.adapters.libraries import is_instance, is_transformers_model
from shardplan.errors import ShardplanError
from shardplan.ir import files


def is_peft_model(item: object) -> bool:
    return is_instance(item, "peft.peft_model", "PeftModel")


def _is_tuner_layer(item: object) -> bool:
    return is_instance(item, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _is_wrapper(item: object) -> bool:
    """Around a module that is trained in full, or in some of its rows."""
    return is_instance(item, "peft.utils.other", "AuxiliaryTrainingWrapper")


def base_of(model: Any) -> nn.Module:
    """The model that was given to peft, with the adapters in it."""
    return model.get_base_model() if is_peft_model(model) else model


def without_adapters(model: Any) -> nn.Module:
    """The model as it was before peft, on the same tensors. One without adapters is returned as it is."""
    if is_peft_model(model):
        return without_adapters(model.get_base_model())
    if _is_tuner_layer(model):
        return without_adapters(model.get_base_layer())
    if _is_wrapper(model):
        return without_adapters(model.original_module)
    children = children_of(model)
    plain = {name: without_adapters(child) for name, child in children.items()}
    return model if all(plain[name] is child for name, child in children.items()) else with_children(model, plain)


def _tuner_layers(module: Any, prefix: str = "", configs: Any = None) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Each with the start of its tensors' names, and with the configs of its adapters."""
    configs = vars(module).get("peft_config", configs)
    if _is_tuner_layer(module):
        yield prefix, module, configs
    for name, child in children_of(module).items():
        yield from _tuner_layers(child, f"{prefix}{name}.", configs)


def copied_tensors(model: nn.Module) -> dict[str, str]:
    """For each tensor of `modules_to_save`, the name of the one that it starts as a copy of."""
    found = {}
    for prefix, module in model.named_modules():
        if is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
            for adapter, twin in module.modules_to_save.items():
                for name, _ in (*twin.named_parameters(), *twin.named_buffers()):
                    found[f"{prefix}.modules_to_save.{adapter}.{name}"] = f"{prefix}.original_module.{name}"
    return found


def added_tensors(model: nn.Module) -> set[str]:
    """The names of the tensors that `start_adapters` and `derive_from_base` give values."""
    found = set(copied_tensors(model))
    for prefix, layer, _ in _tuner_layers(model):
        names = (name for name, _ in (*layer.named_parameters(), *layer.named_buffers()))
        found |= {prefix + name for name in names if not name.startswith("base_layer.")}
    return found


def check_adapters_can_start(model: nn.Module) -> None:
    """Raises if peft worked out their first values, or changed the base's, in a way that we can't repeat."""
    for _, layer, configs in _tuner_layers(model):
        for adapter, config in configs.items():
            if obstacle := _obstacle(layer, adapter, config):
                raise _cant_start(obstacle)
    for module in model.modules():
        if is_instance(module, "peft.tuners.prompt_tuning", "PromptEmbedding"):
            owner: Any = next(filter(is_peft_model, model.modules()))
            if any(config.prompt_tuning_init != "RANDOM" for config in owner.peft_config.values()):
                raise _cant_start("prompts that start from embeddings")


def _obstacle(layer: Any, adapter: str, config: Any) -> str | None:
    from peft.tuners.lora.variants import DoraLinearVariant

    if config.peft_type == "IA3":
        return None
    if config.peft_type != "LORA":
        return f"{config.peft_type.value} adapters"
    if config.init_lora_weights not in (True, False, "gaussian"):
        return f"init_lora_weights={config.init_lora_weights!r}"
    if not is_instance(layer, "peft.tuners.lora", "LoraLayer"):
        return f"a {type(layer).__name__}"
    variant = layer.lora_variant.get(adapter)
    return None if variant is None or type(variant) is DoraLinearVariant else f"a {type(variant).__name__}"


def _cant_start(what: str) -> ShardplanError:
    return ShardplanError(
        f"peft sets up {what} when it wraps a model, which can't be done again for other weights. Load the base with "
        "from_pretrained, call get_peft_model, and leave out weights=. LoRA and IA3 need none of that."
    )


def start_adapters(model: nn.Module, blank: Collection[str]) -> None:
    """Draw the first values of the adapters whose tensors are in `blank`."""
    for prefix, layer, configs in _tuner_layers(model):
        for adapter, config in configs.items():
            own = {name: p for name, p in layer.named_parameters() if name.split(".")[1:2] == [adapter]}
            if not any(prefix + name in blank for name in own):
                continue
            # As they are built, which the config may then override.
            for name, parameter in own.items():
                holder = layer.get_submodule(name.rpartition(".")[0])
                if isinstance(holder, nn.ParameterDict):
                    parameter.normal_()
                elif hasattr(holder, "reset_parameters"):
                    holder.reset_parameters()
            if config.peft_type == "LORA":
                layer.reset_lora_parameters(adapter, config.init_lora_weights)
            elif config.init_ia3_weights:
                layer.reset_ia3_parameters(adapter)


def derive_from_base(model: nn.Module, blank: Collection[str], stored: Collection[str]) -> None:
    """Once the base has its values: the copies of its modules, and DoRA's magnitudes."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors |= dict(model.named_buffers(remove_duplicate=False))
    for name, original in copied_tensors(model).items():
        if name in blank:
            tensors[name].copy_(tensors[original])
    for prefix, layer, configs in _tuner_layers(model):
        for adapter in configs:
            name = f"{prefix}lora_magnitude_vector.{adapter}.weight"
            if name in blank or (stored and name in tensors and name not in stored):
                dora, change = layer.lora_magnitude_vector[adapter], layer.lora_B[adapter].weight
                change = change @ layer.lora_A[adapter].weight
                tensors[name].copy_(dora.get_weight_norm(layer.get_base_layer().weight, change, layer.scaling[adapter]))


def base_named_in(folder: Path) -> str:
    """The weights on which the adapter in `folder` was trained."""
    with files.reading(folder / hub.ADAPTER_CONFIG) as fields:
        if not isinstance(name := fields.get("base_model_name_or_path"), str) or not name:
            raise ShardplanError("The field 'base_model_name_or_path' is empty. Set it to the base's folder or name.")
        return name


def adapter_file_tensors(model: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By their keys in an adapter's file: the model's tensors that it must hold, and those that it may."""
    from peft import get_peft_model_state_dict

    def saved(with_embeddings: bool) -> dict[str, Tensor]:
        state = model.state_dict(keep_vars=True)
        return get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=with_embeddings)

    return saved(False), saved(is_transformers_model(base_of(model)))


def never_saved(model: nn.Module) -> list[Tensor]:
    """The base's large tensors, which no adapter's file holds. It may hold biases and embeddings."""
    base = without_adapters(model)
    if not is_transformers_model(base):
        return []
    try:
        embeddings = [base.get_input_embeddings(), base.get_output_embeddings()]
    except NotImplementedError:
        embeddings = []
    kept = {id(p) for module in embeddings if module is not None for p in module.parameters()}
    return [p for name, p in base.named_parameters() if p.ndim > 1 and id(p) not in kept and "bias" not in name]
