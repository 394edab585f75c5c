"""A decoder's training step on every GPU at hand, against plain PyTorch on one, or DDP and FSDP2 on several.

Start it with torchrun. All contenders have float32 weights under bfloat16 autocast, clipping and fused AdamW. Each peer
takes turns with Shardplan. It prints the rows for the benchmarks page.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardplan

WARM_UP = 5
# Llama 3.2 1B's.
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


def contender(name: str, options: argparse.Namespace) -> tuple[Callable[[], None], torch.nn.Module]:
    """Its step, and its model."""
    rank, ranks, _ = shardplan.launch_info()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=options.layers, use_cache=False, **SIZES)
        )
    ids = torch.randint(SIZES["vocab_size"], (ranks * options.rows, options.length)).cuda()
    if name == "Shardplan":
        with torch.autocast("cuda", torch.bfloat16):
            model = shardplan.parallelize(model, {"input_ids": ids, "labels": ids}, compile=options.compile)
    else:
        ids = ids.chunk(ranks)[rank]
        if options.compile:
            for module in model.model.layers:
                module.compile()
            model.loss_function = torch.compile(model.loss_function)
    if name == "FSDP2":
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    elif name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="compile Shardplan's step, and the others' blocks")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rows", type=int, default=2, help="for each GPU")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in a round")
    options = parser.parse_args()
    rank, ranks, local_rank = shardplan.launch_info()
    torch.cuda.set_device(local_rank)
    if ranks > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl")
    say = print if rank == 0 else lambda *_: None
    say(f"{ranks} × {torch.cuda.get_device_name()}, torch {torch.__version__}, compile={options.compile}\n")

    ours, model = contender("Shardplan", options)
    plan, measured, reserved = shardplan.plan_of(model), seconds(ours, options.steps), torch.cuda.max_memory_reserved()
    counted = plan.peak_memory - plan.forecast.peak_parts["the process itself"]
    say("| | predicted | measured |\n|---|---|---|")
    say(f"| a step, ms | {plan.forecast.step_time * 1e3:.1f} | {measured * 1e3:.1f} |")
    say(f"| memory that torch reserves, GiB | {counted / 2**30:.1f} | {reserved / 2**30:.1f} |\n")

    say("| peer | its ms | Shardplan's ms | speed |\n|---|---|---|---|")
    for name in ["DDP", "FSDP2"] if ranks > 1 else ["plain PyTorch"]:
        theirs = contender(name, options)[0]
        rounds = [(seconds(theirs, options.steps), seconds(ours, options.steps)) for _ in range(options.rounds)]
        peer, own = map(statistics.median, zip(*rounds, strict=True))
        say(f"| {name} | {peer * 1e3:.1f} | {own * 1e3:.1f} | {peer / own:.2f}× |")
        del theirs
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
