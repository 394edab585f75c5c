"""What gradient compression costs and saves: its step, a real slow link, and ResNet-50's ratio.

The link takes Linux, root and iproute2.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Contender, hardware, slow_link
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from tuned_kernels import compress_by_torch

import shardplan
from shardplan import dgc

METHODS = ["DDP", "PowerSGD", "DGC", "DGC under DDP", "DGC in a plan"]
WARM_UP = 3


def trainer(method: str, model: nn.Module, example: torch.Tensor, lr: float, **settings: Any) -> tuple[nn.Module, Any]:
    """The model and its optimizer. `settings` are for DGC."""
    if method == "DGC in a plan":
        shardplan.parallelize(model, example, strategy="data", compression=dgc.Compression())
    elif method != "DGC":  # One bucket: with several, PowerSGD's collectives may cross on gloo.
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=1000 if method == "PowerSGD" else None
        )
    if not method.startswith("DGC"):
        if method == "PowerSGD":
            model.register_comm_hook(
                powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
            )
        return model, torch.optim.SGD(model.parameters(), lr, 0.9)
    optimizer = dgc.DGCMomentum(model.parameters(), lr, **settings)
    if method == "DGC under DDP":
        dgc.attach(model, optimizer)
    return model, optimizer


def sent_bytes() -> int:
    lines = (line.split() for line in Path("/proc/thread-self/net/dev").read_text().splitlines())
    return next((int(fields[9]) for fields in lines if fields[0] == "veth:"), 0)


def timed(run: Callable[[], object]) -> Iterator[tuple[float, int]]:
    """Each run's seconds, and the bytes that left this rank's interface."""
    while True:
        dist.barrier()
        before, start = sent_bytes(), time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        dist.barrier()
        yield seconds, sent_bytes() - before


def train_mlp(method: str) -> Iterator[tuple[float, int]]:
    widths = (1024, 2048, 2048, 2048, 10)
    model = nn.Sequential(*[x for a, b in itertools.pairwise(widths) for x in (nn.Linear(a, b), nn.ReLU())][:-1])
    model, optimizer = trainer(method, model, torch.randn(64, 1024), 0.01)

    def step() -> None:
        x, y = torch.randn(64, 1024), torch.randint(10, (64,))
        if method != "DGC in a plan":
            x, y = (each.chunk(2)[dist.get_rank()] for each in (x, y))
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(step)


def step_alone(method: str) -> Iterator[tuple[float, int]]:
    torch.manual_seed(dist.get_rank())
    p = nn.Parameter(torch.zeros(1 << 24))
    p.grad = torch.randn(1 << 24)
    by_torch = partial(compress_by_torch, p.grad, *torch.zeros(2, 1 << 24), round(len(p) / 1000))
    return timed(dgc.DGCMomentum([p], 0.1).step if method == "DGCMomentum.step" else by_torch)


def race(job: Any, names: Sequence[str], steps: int, namespaces: Sequence[str] = ()) -> dict[str, float]:
    contenders = {name: Contender(2, job, name, namespaces=namespaces) for name in names}
    results: dict[str, list[list[float]]] = {name: [] for name in names}
    for _ in range(WARM_UP + steps):
        for name, contender in contenders.items():
            if sum(seconds for seconds, _ in results[name][WARM_UP:]) < 10:
                results[name].append([max(each) for each in zip(*contender.advance(), strict=True)])
    times = {}
    for name, contender in contenders.items():
        contender.close()
        times[name], sent = map(statistics.median, zip(*results[name][WARM_UP:], strict=True))
        print(
            f"  {name:18}{times[name] * 1e3:8.1f} ms" + f"{sent / 1e3:10.0f} kB on the interface" * bool(sent),
            flush=True,
        )
    return times


def resnet_ratio() -> None:
    import transformers

    print("\nResNet-50's parameters at sparsity 0.999")
    params = list(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).parameters())
    for p in params:
        p.grad = torch.randn_like(p)
    for least in (16_384, 2_048, 1_024):
        (optimizer := dgc.DGCMomentum(params, 0.1, min_numel=least)).step()
        print(f"  min_numel={least}: {optimizer.bytes_sent / 1e3:.0f} kB, {optimizer.compression_ratio:.0f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["step", "100mbit", "1gbit", "resnet"])
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    print(f"2 ranks × 1 thread on {hardware()}; median of {options.steps} steps, or of as many as take 10 s")
    if options.only in (None, "step"):
        print("\n2^24 floats on loopback")
        ours, theirs = race(step_alone, ["DGCMomentum.step", "torch ops alone"], options.steps).values()
        print(f"  speed {theirs / ours:.1f}×")
    for rate in ("100mbit", "1gbit"):
        if options.only in (None, rate):
            print(f"\nan MLP of 10.5M parameters, 32 rows a rank, at {rate}")
            with slow_link(rate) as namespaces:
                times = race(train_mlp, METHODS, options.steps, namespaces)
            for name in METHODS[2:]:
                print(f"  {name}: " + ", ".join(f"{times[peer] / times[name]:.1f}× {peer}" for peer in METHODS[:2]))
    if options.only in (None, "resnet"):
        resnet_ratio()


if __name__ == "__main__":
    main()
