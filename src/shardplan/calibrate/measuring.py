"""From timings to a `MachineSpec`, with a cache on disk."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import socket
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import platformdirs
import torch

from shardplan._torch.autograd import without_autocast
from shardplan.calibrate.probes import device_rates, link_rates
from shardplan.comm.agreement import all_gather_object, broadcast_object, digest
from shardplan.comm.job import Job, JobMesh
from shardplan.errors import ShardplanError
from shardplan.host.memory_limits import memory_limits
from shardplan.host.processor import replaces_products, vector_lanes
from shardplan.ir.machine_file import load_machine, save_machine
from shardplan.layout.machine import MachineSpec
from shardplan.layout.mesh import Mesh
from shardplan.layout.presets import preset

_OPS_IN_A_COLLECTIVE = 20
"""About as many views and copies pack and unpack one."""
_RESERVED_ON_CPU = 40 << 20
"""What the solver and the kernels' code and buffers add to a rank's resident memory; see benchmarks/predictions.py."""
_RESERVED_FOR_KERNELS = 20 << 20
"""What is left of compiling them, where they replace torch's."""


def measure(job: Job, device: torch.device | str, *, refresh: bool = False) -> MachineSpec:
    """The machine that the job runs on. Every rank must call this, and gets the same figures.

    Links between machines are measured once in each job, and memory is read each time: they depend on more than a
    cache could know.
    """
    device = torch.device(device)
    job.network.start(device)
    everyones = all_gather_object(job, (_host(), _memory_limits(device)))
    hosts = [host for host, _ in everyones]
    together = _ranks_per_machine(hosts)
    mesh, path = Mesh((len(hosts) // together, together)), _cache_file(device, together)
    machine = broadcast_object(job, None if refresh else _read(path))
    if machine is None:
        figures = _device_figures(device, alone=job.size == 1) | _medians(job, _device_rates(device))
        machine = MachineSpec(**figures)
        if together > 1:
            machine = _with_link(machine, "local", _link(job.on(mesh), 1, device))
        machine = broadcast_object(job, machine)
        if job.rank == 0:
            _write(path, machine)
    machine = dataclasses.replace(machine, memory=_least_share(everyones))
    if device.type == "cuda":  # The host needs its memory too, and page-locked blocks are rounded up.
        share = _least_share(all_gather_object(job, (_host(), memory_limits())))
        machine = dataclasses.replace(machine, host_memory=share // 2)
    if together == len(hosts):
        return machine
    key = (*hosts, device.type)
    if refresh or key not in job.remote_links:
        job.remote_links[key] = _link(job.on(mesh), 0, device)
    return _with_link(dataclasses.replace(machine, ranks_per_machine=together), "remote", job.remote_links[key])


def measure_alone(device: torch.device, ranks: int) -> MachineSpec:
    """Without any other rank: what a job of `ranks` measured here, or else this device with default links."""
    machine = _read(_cache_file(device, ranks))
    sharing = ranks if machine and device.type == "cpu" else 1
    machine = machine or _read(path := _cache_file(device, 1))
    if machine is None:
        _write(path, machine := MachineSpec(**_device_figures(device, alone=True), **_device_rates(device)))
    return dataclasses.replace(machine, memory=min(_memory_limits(device).values()) // sharing)


def _memory_limits(device: torch.device) -> dict[int, int]:
    """By names that are equal for the ranks of a machine that share them. A GPU is one rank's."""
    if device.type == "cuda":
        return {os.getpid(): torch.cuda.get_device_properties(device).total_memory}
    return memory_limits()


def _least_share(everyones: list[tuple[str, dict[int, int]]]) -> int:
    """Each limit is shared equally by the ranks under it. One plan serves all, so it must fit the smallest share."""
    sharing = Counter((host, name) for host, limits in everyones for name in limits)
    return min(size // sharing[host, name] for host, limits in everyones for name, size in limits.items())


def _device_rates(device: torch.device) -> dict[str, Any]:
    with torch.no_grad(), without_autocast():
        rates = device_rates(device)
    return rates | {"transfer_cost": _OPS_IN_A_COLLECTIVE * rates["op_overhead"]}


def _device_figures(device: torch.device, alone: bool) -> dict[str, Any]:
    """What is not timed."""
    figures: dict[str, Any] = {
        "source": "measured, but for the links" if alone else "measured",
        "device": device.type,
    }
    if device.type == "cuda":
        h100 = preset("h100")
        return figures | {"hidden_share": h100.hidden_share, "reserved_memory": h100.reserved_memory}
    return figures | {"reserved_memory": _RESERVED_ON_CPU + _RESERVED_FOR_KERNELS * bool(vector_lanes())}


def _link(job_mesh: JobMesh, axis: int, device: torch.device) -> dict[str, tuple[float, float]]:
    everyones = all_gather_object(job_mesh.job, link_rates(job_mesh, axis, device))
    return {name: _median_pair([each[name] for each in everyones]) for name in everyones[0]}


def _median_pair(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    return statistics.median(each[0] for each in pairs), statistics.median(each[1] for each in pairs)


def _with_link(machine: MachineSpec, link: str, rates: dict[str, tuple[float, float]]) -> MachineSpec:
    typical: Any = dict(zip((f"{link}_latency", f"{link}_bandwidth"), _median_pair(list(rates.values())), strict=True))
    collectives = {**machine.collectives, **{f"{link} {name}": pair for name, pair in rates.items()}}
    return dataclasses.replace(machine, collectives=collectives, **typical)


def _medians(job: Job, figures: dict[str, float]) -> dict[str, Any]:
    everyones = all_gather_object(job, figures)
    return {name: statistics.median(each[name] for each in everyones) for name in figures}


def _host() -> str:
    """Equal for ranks that reach each other over loopback."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _ranks_per_machine(hosts: list[str]) -> int:
    """The largest n for which each n consecutive ranks share a machine."""
    count = len(hosts)
    return max(
        n for n in range(1, count + 1) if count % n == 0 and all(hosts[r] == hosts[r - r % n] for r in range(count))
    )


def _cache_file(device: torch.device, ranks: int) -> Path:
    hardware: object = torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        backends: Any = torch.backends
        precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
        hardware = torch.cuda.get_device_name(device), *precisions
    key = (
        socket.gethostname(),
        platform.machine(),
        os.cpu_count(),
        hardware,
        torch.get_num_threads(),
        torch.__version__,
        replaces_products(),
        ranks,
    )
    folder = os.environ.get("SHARDPLAN_CACHE") or platformdirs.user_cache_dir("shardplan")
    return Path(folder, f"machine-{digest(repr(key)) % (1 << 64):016x}.json")


def _read(path: Path) -> MachineSpec | None:
    """None for a file that is missing, damaged or from another release: it is only a cache."""
    with contextlib.suppress(ShardplanError):
        return load_machine(path)
    return None


def _write(path: Path, machine: MachineSpec) -> None:
    with contextlib.suppress(ShardplanError):
        save_machine(path, machine)
