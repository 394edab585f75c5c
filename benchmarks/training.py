"""Step time and peak memory of Shardplan, DDP, DDP with ZeRO-1 and FSDP2, interleaved in one run.

All get the same global batch, the same stock AdamW and the same allocator settings.
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from harness import Contender, hardware, peak_resident_bytes
from workloads import WORKLOADS

PEERS = ["DDP", "DDP + ZeRO-1", "FSDP2"]
WARM_UP = 3
# glibc hands large blocks back to the system at once, so that each step faults them in again. These settings stop that.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def train(contender: str, workload: str) -> Iterator[tuple[float, int]]:
    """Yields each step's seconds, and the peak memory so far."""
    model, batch, loss, example, blocks, by_hand = WORKLOADS[workload]()
    own_rows = {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}
    if contender == "Shardplan":
        import shardplan

        model = shardplan.parallelize(model, example)
    elif contender in by_hand:
        model, splits_batch = by_hand[contender]()
        batch = own_rows if splits_batch else batch
    else:
        batch = own_rows
        if contender == "FSDP2":
            from torch.distributed.fsdp import fully_shard

            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*blocks, model):
                fully_shard(module, mesh=mesh)
        else:
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if contender == "DDP + ZeRO-1":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-5)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    del blocks, by_hand
    while True:
        dist.barrier()
        start = time.perf_counter()
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield time.perf_counter() - start, peak_resident_bytes()


def compare(workload: str, ranks: int, steps: int) -> None:
    with torch.device("meta"):
        by_hand = list(WORKLOADS[workload]().by_hand)
    contenders = {name: Contender(ranks, train, name, workload) for name in (*PEERS, *by_hand, "Shardplan")}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for _ in range(WARM_UP + steps):
        for name, contender in contenders.items():
            seconds, memory = zip(*contender.advance(), strict=True)
            times[name].append(max(seconds))
            peaks[name] = max(memory)
    for contender in contenders.values():
        contender.close()
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    print(f"\n{workload}: {WORKLOADS[workload].__doc__}")
    for name, each in times.items():
        low, _, high = statistics.quantiles(each[WARM_UP:])
        spread = f"(quartiles {low * 1e3:.0f} to {high * 1e3:.0f})"
        print(f"  {name:24}{medians[name] * 1e3:7.0f} ms  {spread:26}{peaks[name] / 2**20:7.0f} MiB")
    best = min(PEERS, key=medians.__getitem__)
    speed, memory = medians[best] / medians["Shardplan"], peaks["Shardplan"] / peaks["DDP"]
    print(f"  speed {speed:.2f}× the best peer ({best}); peak memory {memory:.2f}× DDP's", flush=True)
    for name in by_hand:
        print(f"  speed {medians[name] / medians['Shardplan']:.2f}× {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="workload", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each contender")
    parser.add_argument(
        "--keep-memory", action="store_true", help="tell glibc, for every contender, never to return freed memory"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {', '.join(unknown)}")
    os.environ.update(KEEP_MEMORY if options.keep_memory else {})
    print(f"{options.ranks} ranks × 1 thread on {hardware()}; median of {options.steps} steps")
    for workload in options.workloads or WORKLOADS:
        compare(workload, options.ranks, options.steps)


if __name__ == "__main__":
    main()
