"""argmax, argmin, number_count and the compress step against their peers, on the CPU or on a GPU."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from harness import hardware, race

import shardplan
from shardplan.kernels.compress.op import compress
from shardplan.kernels.compress.reference import Operands, Update

REFERENCE_SHAPES = [((16, 513, 513, 19), 3), ((16, 513, 513, 19), 1), ((1000, 1000), -1), ((1000, 1000), 0)]
SHAPES = [
    *REFERENCE_SHAPES,
    ((1 << 25,), 0),
    ((64, 50257), -1),
    ((65536, 8), -1),
    ((65536, 64), -1),
    ((8, 21, 512, 512), 1),
]


def row(label: str, ours: Callable[[], object], peers: dict, x: torch.Tensor, seconds: float) -> float:
    """Prints a line, and gives the ratio to the fastest peer."""
    words = x.view(-1).view(torch.int64)
    limit, moved = (words.sum, x.nbytes) if x.is_cpu else (partial(torch.empty_like(x).copy_, x), 2 * x.nbytes)
    ours()
    times = race({"ours": ours, "limit": limit, **peers}, seconds)
    ratio, bandwidth = min(times[name] for name in peers) / times["ours"], x.nbytes / times["ours"]
    others = ", ".join(f"{name} {times[name] * 1e3:.3g}" for name in peers)
    share = (
        f"{bandwidth / 1e9:5.1f} GB/s, {bandwidth * times['limit'] / moved:4.0%} of {'read' if x.is_cpu else 'copy'}"
    )
    print(f"{label:34}{times['ours'] * 1e3:8.3f} ms {ratio:7.2f}×  {share}  ({others})", flush=True)
    return ratio


def arg_extremes(options: argparse.Namespace) -> None:
    for dtype in options.dtypes:
        for name in options.ops:
            print(f"\n{name}, {dtype}")
            ratios = []
            for shape, dim in SHAPES:
                x = torch.randn(shape, device=options.device).to(getattr(torch, dtype))
                peers = {f"torch.{each}": partial(getattr(torch, each), x, dim) for each in (name, name[3:])}
                if x.is_cpu and dtype == "float32":
                    peers["numpy"] = partial(getattr(np, name), x.numpy(), dim)
                ours = partial(getattr(shardplan, name), x, dim)
                assert torch.equal(ours(), peers[f"torch.{name[3:]}"]().indices)
                ratios.append(row(f"{list(shape)} on dim {dim}", ours, peers, x, options.seconds))
            means = map(statistics.geometric_mean, (ratios, ratios[: len(REFERENCE_SHAPES)]))
            print("geometric mean {:.1f}×; of the first four {:.1f}×; least {:.2f}×".format(*means, min(ratios)))


def counts(options: argparse.Namespace) -> None:
    print("\nnumber_count, 2^22 ids")
    for dtype in (torch.int64, torch.int32):
        for experts in (8, 64, 256):
            for skew, power in (("uniform", 1), ("skewed", 20)):
                ids = (torch.rand(1 << 22, device=options.device) ** power * experts).to(dtype)
                index, ones, zeros = ids.long(), torch.ones_like(ids), ids.new_zeros(experts)
                peers = {
                    "torch.bincount": partial(torch.bincount, ids, minlength=experts),
                    "scatter_add_": partial(zeros.scatter_add_, 0, index, ones),
                }
                if ids.is_cpu:
                    peers["numpy.bincount"] = partial(np.bincount, ids.numpy(), minlength=experts)
                ours = partial(shardplan.number_count, ids, experts)
                row(f"{str(dtype)[6:]}, {experts} experts, {skew}", ours, peers, ids, options.seconds)


def compress_by_torch(grad: torch.Tensor, u: torch.Tensor, v: torch.Tensor, k: int) -> torch.Tensor:
    v.add_(u.mul_(0.9).add_(grad))
    positions = v.abs().topk(k, sorted=False).indices
    values = v[positions]
    u[positions] = v[positions] = 0
    return values


def compress_steps(options: argparse.Namespace) -> None:
    if options.device != "cpu":  # A GPU takes torch's ops.
        return
    print("\ncompress, 2^24 floats, sparsity 0.999; its bandwidth counts one of five passes")
    n = 1 << 24
    for label, density in (("dense", 1), ("99% zeros", 1e-2), ("99.99% zeros", 1e-4)):
        grad = (torch.randn(n) * (torch.rand(n) < density)).to(options.device)
        u, v, *state = torch.zeros(4, n, device=options.device)
        ours = partial(compress, Operands(grad, None, u, v), Update(0.9), round(n / 1000))
        row(label, ours, {"torch ops": partial(compress_by_torch, grad, *state, round(n / 1000))}, grad, 1.0)


def main() -> None:
    parts = {"argmax": arg_extremes, "number_count": counts, "compress": compress_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--ops", nargs="+", default=["argmax", "argmin"])
    parser.add_argument("--seconds", type=float, default=0.15, help="for each contender on each shape")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{options.threads} thread(s) on {hardware()}" if options.device == "cpu" else torch.cuda.get_device_name())
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
