"""Predicted against measured step time and memory, on loopback and on a slow link, and under memory limits. Linux only.

Models are built on the meta device. Memory is the most that a rank's resident size has grown since just before that.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
import transformers
from harness import Contender, hardware, peak_resident_bytes, slow_link
from torch import nn
from workloads import conv_net

import shardplan

STRATEGIES = ("auto", "data", "zero", "tensor")
MIB = 2**20
LlamaForCausalLM, GPT2LMHeadModel = transformers.LlamaForCausalLM, transformers.GPT2LMHeadModel


def tokens(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(8192, (rows, length), device="cpu")
    return {"input_ids": ids, "labels": ids}


def llama(width: int, layers: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    return LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, num_attention_heads=8, use_cache=False, **sizes))


WORKLOADS: dict[str, Callable[[], tuple[nn.Module, Any]]] = {
    "mlp": lambda: (
        nn.Sequential(*[each for _ in range(6) for each in (nn.Linear(2048, 2048), nn.ReLU())]),
        torch.randn(64, 2048, device="cpu"),
    ),
    "gpt2": lambda: (
        GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8192, n_embd=512, n_layer=6, n_head=8, use_cache=False)),
        tokens(4, 64),
    ),
    "llama": lambda: (llama(256, 6), tokens(2, 1024)),
    "conv net": lambda: (conv_net().model, torch.randn(1024, 3, 32, 32, device="cpu")),
}
LARGE = {"large llama": lambda: (llama(1024, 8), tokens(2, 128))}


def trainer(workload: str, **settings: Any) -> tuple[shardplan.Plan, Callable[[], float]]:
    """The plan, and a function that times a step."""
    transformers.logging.set_verbosity_error()
    with torch.device("meta"):
        model, batch = {**WORKLOADS, **LARGE}[workload]()
    shardplan.parallelize(model, batch, device="cpu", **settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        dist.barrier()
        start = time.perf_counter()
        (model(**batch).loss if isinstance(batch, dict) else model(batch).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return shardplan.plan_of(model), step


def take_turns(runs: Sequence[Callable[[], float]], steps: int) -> torch.Tensor:
    """Seconds by step and run, in another order each time, as a step leaves the allocator in some state."""
    taken = torch.zeros(steps, len(runs))
    for step in range(steps):
        for index in torch.randperm(len(runs)).tolist():
            taken[step, index] = runs[index]()
    dist.broadcast(taken, 0)
    return taken


def time_strategies(steps: int, run_off: int) -> Iterator[tuple[list[tuple[float, float]], float | None]]:
    """For each workload: each strategy's predicted and measured seconds, and "auto" over the fastest of the rest.

    The fastest of several noisy times is too low, so those two then run again. If they are one plan, it gives None.
    """
    for workload in WORKLOADS:
        machine = shardplan.Machine.measure(refresh=True)
        plans, runs = zip(*(trainer(workload, strategy=each, machine=machine) for each in STRATEGIES), strict=True)
        times = take_turns(runs, steps + 1)[1:].median(0).values.tolist()
        best, ratio = times.index(min(times[1:]), 1), None
        if (plans[best].layouts, plans[best].conversions) != (plans[0].layouts, plans[0].conversions):
            ours, theirs = take_turns([runs[0], runs[best]], run_off).T
            ratio = (ours / theirs).median().item()
        yield list(zip((plan.step_time for plan in plans), times, strict=True)), ratio


def report_times(link: str, options: argparse.Namespace, namespaces: list[str]) -> None:
    print(
        f"\n{link}: predicted / measured ms\n{'':10}" + "".join(f"{each:>14}" for each in STRATEGIES) + "  auto / best"
    )
    contender, errors = Contender(2, time_strategies, options.steps, options.run_off, namespaces=namespaces), []
    for workload in WORKLOADS:
        found, ratio = contender.advance()[0]
        errors += [abs(predicted / measured - 1) for predicted, measured in found]
        cells = "".join(f"{f'{predicted * 1e3:.0f} / {taken * 1e3:.0f}':>14}" for predicted, taken in found)
        print(f"{workload:10}{cells}  {f'{ratio:.2f}' if ratio else 'the same plan'}", flush=True)
    contender.close()
    print(f"error: median {statistics.median(errors):.0%}, largest {max(errors):.0%}")


def grow(workload: str, settings: dict[str, Any]) -> Iterator[tuple[shardplan.Plan, int]]:
    before = psutil.Process().memory_info().rss
    plan, step = trainer(workload, machine=None, **settings)
    step(), step()
    yield plan, peak_resident_bytes() - before


def measure_memory(workload: str, **settings: Any) -> tuple[shardplan.Plan, int]:
    contender = Contender(2, grow, workload, settings, fresh=True)
    plans, growths = zip(*contender.advance(), strict=True)
    contender.close()
    return plans[0], max(growths)


def report_memory() -> None:
    print(f"\nmemory: predicted / measured MiB\n{'':10}" + "".join(f"{each:>14}" for each in STRATEGIES))
    errors = []
    for workload in WORKLOADS:
        found = [measure_memory(workload, strategy=each, memory_limit="8GiB") for each in STRATEGIES]
        errors += [plan.peak_memory / growth - 1 for plan, growth in found]
        cells = (f"{plan.peak_memory / MIB:.0f} / {growth / MIB:.0f}" for plan, growth in found)
        print(f"{workload:10}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
    print(f"error: median {statistics.median(map(abs, errors)):.0%}, from {min(errors):+.0%} to {max(errors):+.0%}")


def report_limits() -> None:
    print("\nunder a limit, in MiB")
    with torch.device("meta"):
        state = 4 * sum(p.nbytes for p in LARGE["large llama"]()[0].parameters())
    for workload, strategy, limit in [
        ("large llama", "auto", state / 1.6),
        ("large llama", "zero", state / 1.6),
        ("llama", "auto", 330 * MIB),
    ]:
        plan, growth = measure_memory(workload, strategy=strategy, memory_limit=int(limit))
        print(
            f"{workload:12}{strategy:5} limit {limit / MIB:.0f}, predicted {plan.peak_memory / MIB:.0f}, measured "
            f"{growth / MIB:.0f}; {len(plan.regathered)} weights regathered, {len(plan.recomputed)} blocks recomputed"
        )
    print(f"The large Llama's parameters, gradients and AdamW state take {state / MIB:.0f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["loopback", "slow-link", "memory", "limits"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--run-off", type=int, default=15, help="further steps of auto and its closest rival")
    options = parser.parse_args()
    print(f"2 ranks × 1 thread on {hardware()}; median of {options.steps} steps, the strategies taking turns")
    if options.only in (None, "loopback"):
        report_times("loopback", options, [])
    if options.only in (None, "slow-link"):
        with slow_link("1gbit") as namespaces:
            report_times("1 Gbit/s", options, namespaces)
    if options.only in (None, "memory"):
        report_memory()
    if options.only in (None, "limits"):
        report_limits()


if __name__ == "__main__":
    main()
