"""Saving and loading 1 GiB of sharded state, against torch.distributed.checkpoint on DTensors. Linux only."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import Contender, hardware

import shardplan

SHAPE, COUNT = (4096, 2048), 32


def resident(field: str) -> int:
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line) << 10
    )


def save_and_load(name: str, folder: str) -> Iterator[list[tuple[float, int]]]:
    """The seconds and the extra resident bytes of each. Those of a save in the background end when it returns."""
    mesh = shardplan.Mesh(dist.get_world_size())
    state = {
        f"x{i}": shardplan.from_local(torch.rand(SHAPE[0] // 2, SHAPE[1]), mesh=mesh, sbp=shardplan.S(0))
        for i in range(COUNT)
    }
    if name == "Shardplan":
        runs = [partial(each, folder, **state) for each in (shardplan.save, shardplan.load, shardplan.save_async)]
    else:
        state = {key: shardplan.to_dtensor(x) for key, x in state.items()}
        runs = [partial(each, state, checkpoint_id=folder) for each in (dcp.save, dcp.load, dcp.async_save)]
    while True:
        results = []
        for run in runs:
            Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
            time.sleep(1)  # Whatever the last call has left to the system is not charged to this one.
            dist.barrier()
            before, start = resident("VmRSS"), time.perf_counter()
            returned = run()
            seconds = time.perf_counter() - start
            if isinstance(returned, Future):
                returned.result()
            results.append((seconds, resident("VmHWM") - before))
        yield results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args()
    print(f"2 ranks on {hardware()}; {COUNT} tensors, whose shards have 16 MiB; median of {options.rounds} rounds")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        contenders = {name: Contender(2, save_and_load, name, f"{folder}/{name}") for name in ("stock", "Shardplan")}
        rounds = [{name: each.advance() for name, each in contenders.items()} for _ in range(options.rounds)]
        for each in contenders.values():
            each.close()
    ours = {}
    for index, action in enumerate(("save", "load", "save_async")):
        times = {}
        for name in contenders:
            times[name] = statistics.median(max(ranks[index][0] for ranks in each[name]) for each in rounds)
            extra = max(ranks[index][1] for each in rounds for ranks in each[name])
            print(f"  {action} {name:10}{times[name]:6.2f} s, {extra / 2**20:4.0f} MiB more")
        print(f"  speed {times['stock'] / times['Shardplan']:.2f}×")
        ours[action] = times["Shardplan"]
    print(f"save_async holds training up for {ours['save_async'] / ours['save']:.2f} of save's time")


if __name__ == "__main__":
    main()
