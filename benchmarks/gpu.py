"""Training steps on every GPU at hand, against plain PyTorch on one, or DDP and FSDP2 on several.

Start it with torchrun. All contenders have float32 weights under bfloat16 autocast, clipping and fused AdamW. Each peer
takes turns with Shardplan. It prints the rows for the benchmarks page.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardplan

WARM_UP = 5
Batch = dict[str, Tensor]


def decoder(config: transformers.PreTrainedConfig, rows: int, length: int, ranks: int) -> tuple[nn.Module, Batch]:
    config.use_cache = False
    ids = torch.randint(config.vocab_size, (ranks * rows, length))
    return transformers.AutoModelForCausalLM.from_config(config), {"input_ids": ids, "labels": ids}


def resnet(rows: int, ranks: int) -> tuple[nn.Module, Batch]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images = torch.randn(ranks * rows, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    batch = {"pixel_values": images, "labels": torch.randint(1000, (len(images),))}
    return model.to(memory_format=torch.channels_last), batch


def sizes(layers: int, width: int, inner: int, heads: int, groups: int, vocabulary: int) -> dict[str, int]:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (layers, width, inner, heads, groups, vocabulary), strict=True))


_LLAMA = transformers.LlamaConfig(**sizes(16, 2048, 8192, 32, 8, 128256), tie_word_embeddings=True)
_QWEN = transformers.Qwen3Config(**sizes(28, 1024, 3072, 16, 8, 151936), tie_word_embeddings=True)
# The shapes of Llama 3.2 1B, Qwen3 0.6B and GPT-2, and Mixtral's at a quarter of its width. Rows are for each GPU.
WORKLOADS: dict[str, Callable[[int], tuple[nn.Module, Batch]]] = {
    "llama": partial(decoder, _LLAMA, 4, 2048),
    "qwen3": partial(decoder, _QWEN, 4, 512),
    "gpt2": partial(decoder, transformers.GPT2Config(), 16, 1024),
    "mixtral": partial(decoder, transformers.MixtralConfig(**sizes(8, 1024, 3584, 16, 4, 32000)), 8, 1024),
    "resnet": partial(resnet, 128),
}


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if type(each).__name__ in model._no_split_modules]


def contender(name: str, workload: str, compiled: bool) -> tuple[Callable[[], None], nn.Module]:
    """Its step, and its model."""
    rank, ranks, _ = shardplan.launch_info()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, batch = WORKLOADS[workload](ranks)
    if name == "Shardplan":
        with torch.autocast("cuda", torch.bfloat16):
            model = shardplan.parallelize(model, batch, compile=compiled)
    else:
        batch = {key: x.chunk(ranks)[rank] for key, x in batch.items()}
        if compiled:
            for module in blocks_of(model):
                module.compile()
            model.loss_function = torch.compile(model.loss_function)
    if name == "FSDP2":
        for module in (*blocks_of(model), model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    elif name == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(WARM_UP):
        step()
    return step, model


def seconds(step: Callable[[], None], steps: int) -> float:
    """For one of several in a row, so that the host can run ahead as it does in training."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def reserved_by(make: Callable[[], tuple[Callable[[], None], nn.Module]]) -> tuple[Callable[[], None], nn.Module, int]:
    """With the most memory that torch has reserved for it."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    return *make(), torch.cuda.max_memory_reserved() - before


def rows_for(workload: str, options: argparse.Namespace) -> list[str]:
    ours, model, reserved = reserved_by(partial(contender, "Shardplan", workload, options.compile))
    plan, rows = shardplan.plan_of(model), []
    counted = plan.peak_memory - plan.forecast.peak_parts["the process itself"]
    for name in ["DDP", "FSDP2"] if shardplan.launch_info().world_size > 1 else ["plain PyTorch"]:
        theirs, _, held = reserved_by(partial(contender, name, workload, options.compile))
        rounds = [(seconds(theirs, options.steps), seconds(ours, options.steps)) for _ in range(options.rounds)]
        peer, own = map(statistics.median, zip(*rounds, strict=True))
        cells = [(peer, held), (own, reserved), (plan.forecast.step_time, counted)]
        figures = " | ".join(f"{taken * 1e3:.1f} / {size / 2**30:.1f}" for taken, size in cells)
        rows.append(f"| {workload} | {name} | {figures} | {peer / own:.2f}× |")
        del theirs, _
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--compile", action="store_true", help="compile Shardplan's step, and the others' blocks")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="in a round")
    options = parser.parse_args()
    rank, ranks, local_rank = shardplan.launch_info()
    transformers.logging.set_verbosity_error()
    torch.cuda.set_device(local_rank)
    if ranks > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl")
    say = partial(print, flush=True) if rank == 0 else lambda *_: None
    say(f"{ranks} × {torch.cuda.get_device_name()}, torch {torch.__version__}, compile={options.compile}\n")
    say("| ms / GiB reserved | peer | the peer's | Shardplan's | predicted | speed |\n|---|---|---|---|---|---|")
    for workload in options.workloads:
        say("\n".join(rows_for(workload, options)))


if __name__ == "__main__":
    main()
