"""The models and batches that the training benchmark runs. Weights are random: speed does not depend on them."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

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
    by_hand: Mapping[str, Callable[[], tuple[nn.Module, bool]]] = {}
    """Further peers: each makes its parallel model, and says whether a rank takes only its own rows."""


def wide_mlp() -> Workload:
    """4 × Linear(4096), batch 32."""
    linears = [nn.Linear(4096, 4096) for _ in range(4)]
    model = nn.Sequential(*[layer for linear in linears for layer in (linear, nn.ReLU())][:-1])
    batch = {"x": torch.randn(32, 4096), "y": torch.randn(32, 4096)}
    return Workload(model, batch, lambda model, batch: F.mse_loss(model(batch["x"]), batch["y"]), batch["x"], linears)


def distilgpt2() -> Workload:
    """distilgpt2's shape, with its dropout, on 4 × 64 tokens."""
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    ids = torch.randint(model.config.vocab_size, (4, 64))
    batch = {"input_ids": ids, "labels": ids}
    return Workload(model, batch, lambda model, batch: model(**batch).loss, batch, list(model.transformer.h))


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

    by_hand = {f"transformers' EP + {x.upper()}": partial(expert_parallel, x) for x in ("tp", "fsdp")}
    return Workload(model, batch, lambda model, batch: model(**batch).loss, batch, list(model.model.layers), by_hand)


def skewed_mixtral() -> Workload:
    """The same, with nearly all tokens routed to the first two experts."""
    return mixtral(skew=0.05)


WORKLOADS = {each.__name__: each for each in (wide_mlp, distilgpt2, conv_net, mixtral, skewed_mixtral)}
