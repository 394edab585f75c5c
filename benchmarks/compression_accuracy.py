"""A conv net on Fashion-MNIST (Xiao, Rasul and Vollgraf, arXiv 1708.07747) with and without compression.

The data is Debian's `dataset-fashion-mnist`. The slow link takes Linux, root and iproute2.
"""

import argparse
import gzip
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from compression import trainer
from harness import Contender, hardware, slow_link
from torch import nn

BATCH = 256
PAPERS_WARM_UP = [0.75, 0.9375, 0.984375, 0.996, 0.999]


def dataset(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (
        torch.frombuffer(
            bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())), dtype=torch.uint8
        )
        for name in ("images-idx3", "labels-idx1")
    )
    return (images[16:].view(-1, 1, 28, 28) / 255 - 0.29) / 0.35, labels[8:].long()


def train(folder: Path, method: str, seed: int, epochs: int, every: int) -> Iterator[tuple[float, float, bool]]:
    """After `every` steps and at the end: the seconds of training so far, the test accuracy, and whether it is done."""
    torch.manual_seed(seed)
    (x, y), (test_x, test_y) = dataset(folder, "train"), dataset(folder, "t10k")
    convs = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
    plain = nn.Sequential(*convs, nn.Flatten(), nn.Linear(32 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10))
    plain.to(memory_format=torch.channels_last if method != "PowerSGD" else torch.contiguous_format)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)[:-1]]
    model, optimizer = trainer(method, plain, x[:BATCH], 0.05, sparsity=PAPERS_WARM_UP, rampup_step=len(x) // BATCH)
    scheduler, seconds = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches)), 0.0
    for step, rows in enumerate(batches, 1):
        start, own = time.perf_counter(), rows.chunk(2)[dist.get_rank()]
        F.cross_entropy(model(x[own]), y[own]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        seconds += time.perf_counter() - start
        if step % every == 0 or step == len(batches):
            with torch.no_grad():
                images, labels = (each.chunk(2)[dist.get_rank()] for each in (test_x, test_y))
                right = (torch.cat([plain(each) for each in images.split(500)]).argmax(1) == labels).sum()
            dist.all_reduce(right)
            yield seconds, 100 * right.item() / len(test_y), step == len(batches)


def curve(*args: object, namespaces: list[str], most_seconds: float = 1e9) -> list[tuple[float, float]]:
    contender, points, done = Contender(2, train, *args, namespaces=namespaces), [], False
    while not done and (not points or points[-1][0] < most_seconds):
        *point, done = contender.advance()[0]
        points.append(tuple(point))
    contender.close()
    return points


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=name)
    axes.set(xlabel="seconds of training", ylabel="test accuracy, %", title="Fashion-MNIST on 2 ranks, over 100 Mbit/s")
    axes.legend()
    axes.grid(alpha=0.3)
    plt.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="also train over a slow link, and draw that here")
    options = parser.parse_args()
    print(f"2 ranks × 1 thread on {hardware()}; test accuracy after {options.epochs} epochs")
    for method in ("DGC", "DDP") if options.seeds else ():
        ends = [
            curve(options.data, method, s, options.epochs, 1 << 30, namespaces=[])[-1] for s in range(options.seeds)
        ]
        listed = ", ".join(f"{accuracy:.2f} in {seconds:.0f} s" for seconds, accuracy in ends)
        print(f"  {method}: mean {statistics.mean(each for _, each in ends):.2f}% ({listed})", flush=True)
    if options.plot:
        curves, longest = {}, 0.0
        with slow_link("100mbit") as namespaces:
            for method in ("DGC", "PowerSGD", "DDP"):  # DDP is stopped at twice the others' time.
                most = 2 * longest if method == "DDP" else 1e9
                curves[method] = curve(
                    options.data, method, 0, options.epochs, 78, namespaces=namespaces, most_seconds=most
                )
                longest = max(longest, curves[method][-1][0])
                print("  over the link, {}: {:.0f} s, {:.2f}%".format(method, *curves[method][-1]), flush=True)
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
