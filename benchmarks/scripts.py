"""What whole scripts cost on distilgpt2's shape: sizes that change, `generate()`, the per-call check, and planning."""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import transformers
from harness import Contender, hardware
from workloads import distilgpt2

import shardplan
from shardplan.comm.agreement import require_same
from shardplan.comm.default_job import default_job
from shardplan.engine.calls import agreeing_on_call

STEPS = 50


def train_on_new_lengths(contender: str) -> Iterator[float]:
    model, _, _, example, *_ = distilgpt2()
    ours = contender == "Shardplan"
    if ours:
        model = shardplan.parallelize(model, example)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, chance = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.Generator().manual_seed(0)
    yield 0.0
    for length in (39 + torch.randperm(STEPS, generator=chance)).tolist():
        ids = torch.randint(50257, (4, length), generator=chance)
        ids = ids if ours else ids.chunk(dist.get_world_size())[dist.get_rank()]
        start = time.perf_counter()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield time.perf_counter() - start


def take_turns(contenders: dict[str, Contender], turns: int) -> dict[str, list[float]]:
    """The slowest rank's figure at each turn but the first."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, contender in contenders.items():
            figures[name].append(max(contender.advance()))
    for contender in contenders.values():
        contender.close()
    return {name: each[1:] for name, each in figures.items()}


def lengths() -> None:
    times = take_turns({name: Contender(2, train_on_new_lengths, name) for name in ("DDP", "Shardplan")}, STEPS)
    print(f"\n{STEPS} steps of 4 rows, each of another length from 39 to {38 + STEPS}, with no warm-up")
    for name, each in times.items():
        print(
            f"  {name:12}{sum(each):6.1f} s in all; first step {each[0]:.1f} s, median {statistics.median(each):.2f} s"
        )
    print(f"  speed {sum(times['DDP']) / sum(times['Shardplan']):.2f}× DDP's")


def generate_tokens(parallel: bool, threads: int) -> Iterator[float]:
    torch.set_num_threads(threads)
    model, _, _, example, *_ = distilgpt2()
    model = (shardplan.parallelize(model, example) if parallel else model).eval()
    for length in range(
        8, 512, 32
    ):  # No length of the cache comes twice, so nothing is warm but the first turn's work.
        options = {"min_new_tokens": 32, "max_new_tokens": 32, "use_cache": True, "pad_token_id": 0}
        start = time.perf_counter()
        model.generate(torch.randint(50257, (1, length)), **options)
        yield (time.perf_counter() - start) / 32


def generation() -> None:
    contenders = {
        "one process, 1 thread": Contender(1, generate_tokens, False, 1),
        "one process, 2 threads": Contender(1, generate_tokens, False, 2),
        "Shardplan": Contender(2, generate_tokens, True, 1),
    }
    medians = {name: statistics.median(each) for name, each in take_turns(contenders, 5).items()}
    print("\ngreedy generate() of 32 tokens for one row, under the training plan; median of 5 prompts")
    for name, seconds in medians.items():
        print(f"  {name:24}{seconds * 1e3:6.1f} ms a token; Shardplan takes {medians['Shardplan'] / seconds:.2f}× that")


def time_checks() -> Iterator[float]:
    job, (model, batch, *_) = default_job(), distilgpt2()
    while True:
        dist.barrier()
        start = time.perf_counter()
        with agreeing_on_call(job, model, (), batch, {}, torch.device("cpu"), ""):
            require_same(job, {"the call": "a segment"}, "")
        require_same(job, {"the call": "a backward"}, "")
        yield time.perf_counter() - start


def checks() -> None:
    seconds = statistics.median(take_turns({"": Contender(2, time_checks)}, 100)[""])
    print(f"\nthe checks of one step, that ranks agree on its forward and its backward: {seconds * 1e3:.2f} ms")


def time_parallelize() -> Iterator[float]:
    transformers.logging.set_verbosity_error()
    model, ids = transformers.GPT2LMHeadModel(transformers.GPT2Config()), torch.randint(50257, (4, 64))
    yield 0.0
    start = time.perf_counter()
    shardplan.parallelize(model, {"input_ids": ids, "labels": ids}, machine=shardplan.Machine.measure(refresh=True))
    yield time.perf_counter() - start


def planning() -> None:
    (seconds,) = take_turns({"": Contender(2, time_parallelize)}, 1)[""]
    print(f"\nparallelize on the 12-layer GPT-2, measuring the machine too: {seconds:.1f} s")


PARTS = {each.__name__: each for each in (lengths, generation, checks, planning)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    print(f"2 ranks × 1 thread on {hardware()}")
    for name in [only] if only else PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
