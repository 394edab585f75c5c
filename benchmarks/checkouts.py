"""Shardplan's step time on the training workloads, under this checkout and under another, interleaved in one run."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Contender, hardware
from training import WARM_UP, train
from workloads import WORKLOADS

OWN_SOURCE = Path(__file__).resolve().parents[1] / "src"


def train_from(source: Path, workload: str, options: argparse.Namespace) -> Iterator[Any]:
    """`train`, with the Shardplan that is in `source`."""
    sys.path.insert(0, str(source))
    import shardplan

    if Path(shardplan.__file__).parent != source / "shardplan":
        raise ImportError(f"Shardplan came from {shardplan.__file__}, and not from {source}")
    yield from train("Shardplan", workload, options)


def compare(workload: str, options: argparse.Namespace) -> float:
    """Prints both step times, and returns the ratio of new to old."""
    contenders = {}
    for name, source in {"old": options.source.resolve(), "new": OWN_SOURCE}.items():
        contenders[name] = Contender(options.ranks, train_from, source, workload, options)
        contenders[name].advance()  # One at a time, since planning may measure the machine.
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for step in range(WARM_UP + options.steps):
        for name in sorted(contenders, reverse=step % 2 == 0):  # Each goes first in turn.
            seconds, memory = zip(*contenders[name].advance(), strict=True)
            times[name].append(max(seconds))
            peaks[name] = max(memory)
    for contender in contenders.values():
        contender.close()
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    print(f"\n{workload}: {WORKLOADS[workload].__doc__}")
    for name, each in times.items():
        spread = f"(from {min(each[WARM_UP:]) * 1e3:.0f} to {max(each[WARM_UP:]) * 1e3:.0f}; first {each[0]:.1f} s)"
        print(f"  {name}{medians[name] * 1e3:7.0f} ms  {spread:36}{peaks[name] / 2**20:7.0f} MiB")
    ratio = medians["new"] / medians["old"]
    print(f"  new / old: {ratio:.3f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the src folder of the other checkout, which is called old")
    parser.add_argument(
        "workloads", nargs="*", metavar="workload", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each checkout")
    parser.add_argument("--compile", action="store_true", help="compile Shardplan's graphs")
    parser.set_defaults(strategy="auto", show=False)
    options = parser.parse_args()
    if not (options.source / "shardplan" / "__init__.py").is_file():
        parser.error(f"{options.source} has no shardplan package: pass a checkout's src folder")
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {', '.join(unknown)}")
    print(f"{options.ranks} rank(s) × 1 thread on {hardware()}; median of {options.steps} steps")
    ratios = {workload: compare(workload, options) for workload in options.workloads or WORKLOADS}
    worst = max(ratios, key=ratios.__getitem__)
    print(f"\nthe largest new / old is {ratios[worst]:.3f}, for {worst}")


if __name__ == "__main__":
    main()
