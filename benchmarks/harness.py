"""Groups of ranks that take turns on the same cores, so that drift in the machine's speed hits all of them alike."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait as wait_for_any
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist


def _serve(
    namespace: str | None,
    rank: int,
    size: int,
    store: str,
    connection: Any,
    job: Callable[..., Iterator[Any]],
    args: tuple[Any, ...],
) -> None:
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            if ctypes.CDLL(None).setns(file.fileno(), 0):
                raise OSError(f"can't enter {namespace}")
        os.environ["GLOO_SOCKET_IFNAME"] = "veth"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    results = job(*args)
    while connection.recv():
        connection.send(next(results))
    dist.destroy_process_group()


class Contender:
    """Runs the generator `job(*args)` on gloo ranks of one thread each. They sleep between calls of `advance`."""

    def __init__(
        self,
        ranks: int,
        job: Callable[..., Iterator[Any]],
        *args: Any,
        namespaces: Sequence[str] = (),
        fresh: bool = False,
        environments: Sequence[Mapping[str, str]] = (),
    ) -> None:
        """Unless `fresh`, the ranks are forked from a process that has done the slow imports.

        `environments` has variables for each rank's interpreter to start with, and implies `fresh`.
        """
        context = multiprocessing.get_context("spawn" if fresh or environments else "forkserver")
        multiprocessing.set_forkserver_preload(
            ["torch._dynamo", "transformers.modeling_utils", "torch.distributed.fsdp"]
        )
        self._folder = tempfile.TemporaryDirectory()
        self._workers = []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve,
                args=(
                    namespaces[rank] if namespaces else None,
                    rank,
                    ranks,
                    f"{self._folder.name}/store",
                    theirs,
                    job,
                    args,
                ),
                daemon=True,
            )
            with mock.patch.dict(os.environ, environments[rank] if environments else {}):
                process.start()
            theirs.close()
            self._workers.append((process, ours))

    def advance(self) -> list[Any]:
        """What each rank yields next."""
        for _, connection in self._workers:
            connection.send(True)
        return [connection.recv() for _, connection in self._workers]

    def arrivals(self, seconds: float) -> Iterator[Any]:
        """Like `advance`, in the order that ranks finish. Raises `TimeoutError`, or `EOFError` if a rank dies."""
        waiting, deadline = [connection for _, connection in self._workers], time.monotonic() + seconds
        for connection in waiting:
            connection.send(True)
        while waiting:
            ready = wait_for_any(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError
            waiting.remove(ready[0])
            yield ready[0].recv()

    def kill(self) -> None:
        """Ends ranks that may be stuck."""
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._folder.cleanup()

    def close(self) -> None:
        for _, connection in self._workers:
            connection.send(False)
        for process, _ in self._workers:
            process.join()
        self._folder.cleanup()


@contextlib.contextmanager
def slow_link(rate: str) -> Iterator[list[str]]:
    """Two network namespaces, joined by a link of `rate`, such as "1gbit". It takes Linux, root and iproute2."""
    names = [f"shardplan-{os.getpid()}-{side}" for side in range(2)]

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add veth netns {names[0]} type veth peer name veth netns {names[1]}")
        for side, name in enumerate(names):
            run(f"ip -n {name} address add 10.0.0.{side + 1}/24 dev veth")
            run(f"ip -n {name} link set veth up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev veth root tbf rate {rate} burst 256kb latency 50ms")
        yield names


def race(runs: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Median seconds. The contenders take turns, at least three each; a slow one sits out once it has used its time."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    taken: dict[str, list[float]] = {name: [] for name in runs}
    while names := [name for name, each in taken.items() if len(each) < 3 or (sum(each) < seconds and len(each) < 200)]:
        for name in random.sample(names, len(names)):
            wait()
            start = time.perf_counter()
            runs[name]()
            wait()
            taken[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in taken.items()}


def peak_resident_bytes() -> int:
    """The most memory that this process has held, start-up included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_bytes() -> int:
    """The memory that this process holds now."""
    return psutil.Process().memory_info().rss


def hardware() -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{os.cpu_count()} cores ({platform.machine()}, {capability}), torch {torch.__version__}"
