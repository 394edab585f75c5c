"""Short timings of this rank's device and of its links. None draws a random number or holds much memory."""

from __future__ import annotations

import mmap
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.adamw import adamw

from shardplan.comm.job import JobMesh
from shardplan.comm.transfers import convert
from shardplan.host.memory import Workspace, return_freed_memory
from shardplan.ir.optimizer_costs import OPTIMIZERS
from shardplan.kernels.matmul.op import matmul
from shardplan.layout.routes import route
from shardplan.layout.sbp import B, P, S
from shardplan.layout.shards import local_shape
from shardplan.ops.attention import CPU, CPU_BACKWARD
from shardplan.ops.kernel import implementation

_WORKSPACE = 96 << 20
_LAUNCHES = 16
"""On a GPU, so many runs are timed as one: a single kernel may take less than its launch and the wait for it."""


def _seconds(run: Callable[[], object], device: torch.device, repeats: int = 5, launches: int = _LAUNCHES) -> float:
    """The median time, after one round to warm up."""
    times, launches = [], launches if device.type == "cuda" else 1
    for _ in range(repeats + 1):
        start = time.perf_counter()
        for _ in range(launches):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / launches)
    return statistics.median(times[1:])


def device_rates(device: torch.device) -> dict[str, float]:
    """The fields of `MachineSpec` that describe one rank. Each probe's tensors are freed before the next."""
    tiny = torch.ones(1, device=device)
    overhead = _seconds(lambda: [tiny + tiny for _ in range(100)], device) / 100
    workspace = Workspace(_WORKSPACE) if device.type == "cpu" else None  # As in a step, results reuse their pages.
    first = _matmul_rates(device)  # Another rank may still be compiling the product, so it is timed twice.
    rates = {**_conv_rates(device), **_memory_rates(device), "op_overhead": overhead}
    rates |= max(first, _matmul_rates(device), key=lambda each: each["matmul_rate"])
    rates |= _slower_rates(rates["matmul_rate"]) if workspace else {}
    del workspace
    return_freed_memory()
    return rates


def _slower_rates(matmul_rate: float) -> dict[str, float]:
    """On a CPU: attention and pooling."""
    cpu, aten = torch.device("cpu"), torch.ops.aten
    ones = partial(torch.ones, dtype=torch.float32, device=cpu)
    q = ones(1, 2, 512, 64)

    def attend() -> None:
        results = implementation(CPU)(q, q, q, 0.0, True)
        implementation(CPU_BACKWARD)(q, q, q, q, *results, 0.0, True)

    planes = ones(1 << 18).cumsum(0).square().sin().view(8, 32, 32, 32)  # Branches go either way.

    def pool() -> None:
        for each in aten.max_pool2d_with_indices(planes.contiguous(memory_format=torch.channels_last), [2, 2]):
            each.contiguous()

    return {
        "attention_share": 14 * q.numel() * 512 / _seconds(attend, cpu) / matmul_rate,
        "pool_rate": planes.numel() / _seconds(pool, cpu),
    }


def _matmul_rates(device: torch.device) -> dict[str, float]:
    """Of a layer's three products."""
    n, rows = (1024, 192) if device.type == "cpu" else (4096, 4096)
    a = torch.ones(n, n, dtype=torch.float32, device=device)
    x = a[:rows].clone()
    rate = 6 * rows * n**2 / _seconds(lambda: (matmul(x, a.T), matmul(x, a), matmul(x.T, x)), device)
    half = a[: n // 4 if a.is_cpu else n].bfloat16()
    half_rate = 2 * n * len(half) ** 2 / _seconds(lambda: half @ half.T, device)
    return {"matmul_rate": rate, "half_precision_gain": half_rate / rate}


def _conv_rates(device: torch.device) -> dict[str, float]:
    def rate(dtype: torch.dtype) -> float:
        images, channels = (8, 64) if device.type == "cpu" else (64, 256)
        x = torch.ones(images, channels, 32, 32, dtype=dtype, device=device)
        kernel = x.new_ones(channels, channels, 3, 3)
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1

        def both_ways() -> None:
            y = torch.ops.aten.convolution(x, kernel, None, *settings)
            torch.ops.aten.convolution_backward(y, x, kernel, None, *settings, [True, True, False])

        return 6 * kernel[0].numel() * x.numel() / _seconds(both_ways, device)

    rates = {"conv_rate": rate(torch.float32)}
    if device.type == "cuda":
        rates["conv_half_precision_gain"] = rate(torch.bfloat16) / rates["conv_rate"]
    return rates


def _memory_rates(device: torch.device) -> dict[str, float]:
    long = [torch.ones(1 << (22 if device.type == "cpu" else 24), dtype=torch.float32, device=device) for _ in range(4)]
    weights, grads, first, second = ([each] for each in long)
    rates = {"memory_bandwidth": 3 * long[0].nbytes / _seconds(lambda: long[0] + long[1], device)}
    settings: dict[str, Any] = {
        "amsgrad": False,
        "beta1": 0.9,
        "beta2": 0.999,
        "lr": 1e-3,
        "weight_decay": 0.01,
        "eps": 1e-8,
        "maximize": False,
    }
    steps, is_fused = [torch.ones((), device="cpu")], device.type == "cpu"  # As parallelize has it.
    update = _seconds(
        lambda: adamw(weights, grads, first, second, [], steps, fused=is_fused or None, **settings), device, 3
    )
    update /= (is_fused and OPTIMIZERS["adamw"].fused_work) or 1
    if device.type == "cpu":
        rates["allocation_bandwidth"] = long[0].nbytes / _seconds(lambda: _touch_fresh(long[0].nbytes), device)
    return rates | {"optimizer_rate": long[0].numel() / update}


def _touch_fresh(size: int) -> None:
    torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)[:: mmap.PAGESIZE].fill_(1)


def link_rates(job_mesh: JobMesh, axis: int, device: torch.device) -> dict[str, tuple[float, float]]:
    """The latency and bandwidth of each collective on one axis, from the conversions that plans use.

    All ranks must call this.
    """
    mesh = job_mesh.mesh
    n, found = mesh.shape[axis], {}
    workspace = Workspace(_WORKSPACE) if device.type == "cpu" else None
    for ends in ((S(0), B), (P, S(0)), (P, B), (S(0), S(1))):
        source, target = (tuple(sbp if each == axis else B for each in range(mesh.ndim)) for sbp in ends)
        points = []
        for entries, repeats in ((n << 12, 15), (1 << (21 if device.type == "cpu" else 25), 3)):
            shape = (n, max(1, entries // n**2) * n)
            shard = torch.ones(local_shape(shape, source, mesh), dtype=torch.float32, device=device)
            (step,) = route(shape, 4, source, target, mesh).steps
            points.append(
                (step.sent, _seconds(partial(convert, shard, shape, source, target, job_mesh), device, repeats, 1))
            )
        (few, short), (many, long) = points
        bandwidth = (many - few) / (long - short) if many > 2 * few and long > 2 * short else many / long
        found[step.kind.value] = max(short - few / bandwidth, short / 4), bandwidth
    del workspace
    return_freed_memory()
    return found
