"""Step time and peak memory of Shardplan and its peers, interleaved in one run.

All get the same global batch, the same call of AdamW and the same allocator settings.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import by_hand
import torch
import torch.distributed as dist
from harness import Contender, hardware, peak_resident_bytes, slow_link
from torch.distributed.tensor.parallel import loss_parallel
from workloads import WORKLOADS

PEERS = ["DDP", "DDP + ZeRO-1", "FSDP2"]
ALONE = "one process"
WARM_UP = 2
# glibc hands large blocks back to the system at once, so that each step faults them in again. These settings stop that.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def train(contender: str, workload: str, options: argparse.Namespace) -> Iterator[Any]:
    """Yields the names of the workload's own peers; then each step's seconds, and the peak memory so far."""
    model, batch, loss, example, blocks, peers = WORKLOADS[workload]()
    own_rows = {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}
    if contender == "Shardplan":
        import shardplan

        model = shardplan.parallelize(model, example, compile=options.compile)
    elif contender in peers:
        model, splits_batch = peers[contender]()
        batch = own_rows if splits_batch else batch
    elif contender == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        batch, mesh = own_rows, dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    elif contender != ALONE:
        batch, model = own_rows, torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for block in blocks if options.compile and contender != "Shardplan" else ():
        block.compile()
    settings = {"lr": 1e-5, **({"fused": True} if options.fused else {})}
    if contender == "DDP + ZeRO-1":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
    else:  # The fused form takes DTensors and plain tensors only apart.
        kinds = dict.fromkeys(map(type, model.parameters()))
        optimizer = torch.optim.AdamW(
            [{"params": [p for p in model.parameters() if type(p) is k]} for k in kinds], **settings
        )
    names = list(peers)
    del blocks, peers
    yield names
    while True:
        dist.barrier()
        start = time.perf_counter()
        with loss_parallel() if contender == by_hand.NAME else contextlib.nullcontext():
            loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield time.perf_counter() - start, peak_resident_bytes()


def compare(workload: str, options: argparse.Namespace, namespaces: list[str]) -> None:
    contenders: dict[str, Contender] = {}

    def start(name: str) -> list[str]:
        ranks = 1 if name == ALONE else options.ranks
        contenders[name] = Contender(ranks, train, name, workload, options, namespaces=namespaces)
        return contenders[name].advance()[0]

    further, peers = start("Shardplan"), [each for each in PEERS if each not in options.without] * (options.ranks > 1)
    further = further * (options.ranks > 1 and not namespaces)
    for name in (*peers, *further, *[ALONE] * (not namespaces)):
        start(name)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for step in range(WARM_UP + options.steps):
        for name, contender in contenders.items():
            if step > WARM_UP + 2 and min(times[name]) > 2.5 * max(times["Shardplan"][WARM_UP:]):
                continue  # Three steps have shown that it is far behind.
            seconds, memory = zip(*contender.advance(), strict=True)
            times[name].append(max(seconds))
            peaks[name] = max(memory)
    for contender in contenders.values():
        contender.close()
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    print(f"\n{workload}: {WORKLOADS[workload].__doc__}")
    for name, each in times.items():
        spread = f"(from {min(each[WARM_UP:]) * 1e3:.0f} to {max(each[WARM_UP:]) * 1e3:.0f}; first {each[0]:.1f} s)"
        print(f"  {name:24}{medians[name] * 1e3:7.0f} ms  {spread:36}{peaks[name] / 2**20:7.0f} MiB")
    speed = {name: median / medians["Shardplan"] for name, median in medians.items()}
    if peers:
        best = min(peers, key=speed.__getitem__)
        print(
            f"  speed {speed[best]:.2f}× the best peer ({best}); memory {peaks['Shardplan'] / peaks[peers[0]]:.2f}× "
            f"{peers[0]}'s"
        )
    for name in further:
        print(f"  speed {speed[name]:.2f}× {name}")
    if ALONE in speed:
        print(
            f"  {speed[ALONE] / options.ranks:.0%} of the limit, which is one process's time over the ranks", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="workload", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each contender")
    parser.add_argument(
        "--compile", action="store_true", help="compile Shardplan's graphs, and each block of the others"
    )
    parser.add_argument("--fused", action="store_true", help="pass AdamW fused=True, for every contender")
    parser.add_argument("--link", help="a rate such as 1gbit, between 2 ranks. It takes Linux, root and iproute2.")
    parser.add_argument("--without", nargs="+", default=[], choices=PEERS)
    parser.add_argument(
        "--keep-memory", action="store_true", help="tell glibc, for every contender, never to return freed memory"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {', '.join(unknown)}")
    os.environ.update(KEEP_MEMORY if options.keep_memory else {})
    print(f"{options.ranks} rank(s) × 1 thread on {hardware()}; median of {options.steps} steps")
    with slow_link(options.link) if options.link else contextlib.nullcontext([]) as namespaces:
        for workload in options.workloads or WORKLOADS:
            compare(workload, options, namespaces)


if __name__ == "__main__":
    main()
