"""The models and batches that the training benchmark runs. Weights are random unless stated."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import by_hand
import torch
import torch.nn.functional as F
from torch import nn


class Workload(NamedTuple):
    model: nn.Module
    batch: dict[str, torch.Tensor]
    """The global batch."""
    loss: Callable[[nn.Module, dict[str, torch.Tensor]], torch.Tensor]
    example: Any
    blocks: list[nn.Module]
    """The units that FSDP2 gathers one at a time."""
    peers: Mapping[str, Callable[[], tuple[nn.Module, bool]]] = {}
    """Further peers: each makes its parallel model, and says whether a rank takes only its own rows."""
    at_step: Callable[[dict[str, torch.Tensor], int], dict[str, torch.Tensor]] = lambda batch, step: batch


def wide_mlp() -> Workload:
    """4 × Linear(4096), batch 32."""
    linears = [nn.Linear(4096, 4096) for _ in range(4)]
    model = nn.Sequential(*[layer for linear in linears for layer in (linear, nn.ReLU())][:-1])
    batch = {"x": torch.randn(32, 4096), "y": torch.randn(32, 4096)}
    peers = {by_hand.NAME: partial(by_hand.megatron, model, ["[04]"], ["[26]"])}
    return Workload(
        model, batch, lambda model, batch: F.mse_loss(model(batch["x"]), batch["y"]), batch["x"], linears, peers
    )


def distilgpt2() -> Workload:
    """distilgpt2's shape, with its dropout, on 4 × 64 tokens."""
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    ids = torch.randint(model.config.vocab_size, (4, 64))
    batch = {"input_ids": ids, "labels": ids}
    return Workload(
        model, batch, own_loss, batch, list(model.transformer.h), {by_hand.NAME: partial(by_hand.megatron_gpt2, model)}
    )


def untied_gpt2() -> Workload:
    """distilgpt2's shape with a head of its own, on 8 × 64 tokens."""
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False, tie_word_embeddings=False))
    ids = torch.randint(model.config.vocab_size, (8, 64))
    batch = {"input_ids": ids, "labels": ids}
    peers = {f"torch's pipelining in {count}": partial(by_hand.pipeline_gpt2, model, count) for count in (2, 4, 8)}
    return Workload(model, batch, own_loss, batch, list(model.transformer.h), peers)


def qwen3(layers: int, width: int, vocabulary: int, rows: int, length: int) -> Workload:
    import transformers

    heads = {"num_attention_heads": width // 32, "num_key_value_heads": width // 64, "head_dim": 32}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(vocab_size=vocabulary, use_cache=False, **sizes, **heads)
    )
    ids = torch.randint(vocabulary, (rows, length))
    batch = {"input_ids": ids, "labels": ids}
    return Workload(model, batch, own_loss, batch, list(model.model.layers))


def deep_and_narrow() -> Workload:
    """A Qwen3 of width 192 and 24 layers, on 4 × 128 tokens."""
    return qwen3(24, 192, 2048, 4, 128)


def new_lengths() -> Workload:
    """The same, with a new length at every step, from 112 to 143."""

    def at_step(batch: dict[str, torch.Tensor], step: int) -> dict[str, torch.Tensor]:
        return {name: x[:, : 112 + step * 13 % 32].contiguous() for name, x in longest.items()}

    longest = dict.fromkeys(["input_ids", "labels"], torch.randint(2048, (4, 143)))
    return deep_and_narrow()._replace(at_step=at_step)


def large_batch() -> Workload:
    """A Qwen3 of width 448 and 4 layers with a vocabulary of 14,000, on 4 × 512 tokens."""
    return qwen3(4, 448, 14000, 4, 512)


def resnet() -> Workload:
    """ResNet-18 on 32 × 3×96×96. The peers normalise each rank's images apart, which is less work."""
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
    batch = {"pixel_values": torch.randn(32, 3, 96, 96), "labels": torch.randint(1000, (32,))}
    return Workload(model, batch, own_loss, batch, list(model.resnet.encoder.stages))


def own_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**batch).loss


def pretrained(kind: str, name: str) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name).train()


def bert_base() -> Workload:
    """Pretrained BERT-base as a classifier, with its dropout, on 4 × 128 tokens."""
    model = pretrained("BertForSequenceClassification", "google-bert/bert-base-uncased")
    batch = {"input_ids": torch.randint(1, model.config.vocab_size, (4, 128)), "labels": torch.randint(2, (4,))}
    columns = ["*.query", "*.key", "*.value", "*.intermediate.dense"]
    peers = {by_hand.NAME: partial(by_hand.megatron, model, columns, ["*.output.dense"], vocabulary=True)}
    return Workload(model, batch, own_loss, batch, list(model.bert.encoder.layer), peers)


def vit_base() -> Workload:
    """Pretrained ViT-base on 2 × 3×224×224."""
    model = pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    batch = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.randint(1000, (2,))}
    peers = {by_hand.NAME: partial(by_hand.megatron, model, ["*.[qkv]_proj", "*.fc1"], ["*.o_proj", "*.fc2"])}
    return Workload(
        model, batch, own_loss, batch, [each for each in model.modules() if type(each).__name__ == "ViTLayer"], peers
    )


def long_llama() -> Workload:
    """A Llama of width 256 and 4 layers, on 2 × 2,048 tokens."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=2048, num_hidden_layers=4, use_cache=False, **sizes)
    )
    ids = torch.randint(2048, (2, 2048))
    batch, columns = {"input_ids": ids, "labels": ids}, ["*.[qkv]_proj", "*.gate_proj", "*.up_proj"]
    peers = {by_hand.NAME: partial(by_hand.megatron, model, columns, ["*.o_proj", "*.down_proj"], vocabulary=True)}
    return Workload(model, batch, own_loss, batch, list(model.model.layers), peers)


def conv_net() -> Workload:
    """3 convolutions with ReLU and pooling, then a linear head, on 256 × 3×32×32."""
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, 32), (32, 64), (64, 128))
    ]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    batch = {"x": torch.randn(256, 3, 32, 32), "y": torch.randint(10, (256,))}
    return Workload(
        model, batch, lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]), batch["x"], stages
    )


def mixtral(skew: float = 0.0) -> Workload:
    """Mixtral's shape at an eighth of its width, with 2 layers, on 4 × 128 tokens."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=4000, num_hidden_layers=2, use_cache=False, **sizes)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(config.vocab_size, (4, 128))
    batch = {"input_ids": ids, "labels": ids}
    model.model.embed_tokens.weight.data += skew
    for layer in model.model.layers:
        layer.mlp.gate.weight.data[:2] += skew / 20

    def expert_parallel(dense: str) -> tuple[nn.Module, bool]:
        from transformers.distributed import DistributedConfig

        ranks = torch.distributed.get_world_size()
        with tempfile.TemporaryDirectory() as folder:
            with mock.patch.object(model, "should_save_on_this_rank", lambda _: True):
                model.save_pretrained(folder)
            layout = DistributedConfig(ep_size=ranks, **{f"{dense}_size": ranks})
            return type(model).from_pretrained(folder, distributed_config=layout).train(), dense == "fsdp"

    peers = {f"transformers' EP + {x.upper()}": partial(expert_parallel, x) for x in ("tp", "fsdp")}
    return Workload(model, batch, own_loss, batch, list(model.model.layers), peers)


def skewed_mixtral() -> Workload:
    """The same, with nearly all tokens routed to the first two experts."""
    return mixtral(skew=0.05)


WORKLOADS = {
    each.__name__: each
    for each in (
        *(deep_and_narrow, new_lengths, large_batch, resnet, distilgpt2, mixtral, wide_mlp),
        *(untied_gpt2, conv_net, bert_base, vit_base, long_llama, skewed_mixtral),
    )
}
