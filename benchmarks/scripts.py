"""What whole scripts cost on distilgpt2's shape: the per-call check, and planning."""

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


def take_turns(contenders: dict[str, Contender], turns: int) -> dict[str, list[float]]:
    """The slowest rank's figure at each turn but the first."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, contender in contenders.items():
            figures[name].append(max(contender.advance()))
    for contender in contenders.values():
        contender.close()
    return {name: each[1:] for name, each in figures.items()}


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


PARTS = {each.__name__: each for each in (checks, planning)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    print(f"2 ranks × 1 thread on {hardware()}")
    for name in [only] if only else PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
