"""Pools of real gloo ranks that last for the whole test run."""

import faulthandler
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import cloudpickle

# The fork server does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH")])
)
# Or a library that asks for a GPU as it is imported would start CUDA in the fork server, whose children then can't.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
DEVICE = "SHARDPLAN_TESTS_DEVICE"
"""The variable that names the ranks' default device."""
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "shardplan", "support.preload"])


def nccl_variables(rank, size, gpus):
    """NCCL stays on loopback. It lets ranks share a GPU if it takes them for different machines."""
    own = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    return own | ({"NCCL_HOSTID": f"rank-{rank}"} if size > gpus else {})


def _serve(rank, size, store, connection, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    import torch

    import shardplan

    faulthandler.enable()
    torch.set_num_threads(1)
    if gpus := torch.cuda.device_count():
        os.environ.update(nccl_variables(rank, size, gpus))
        torch.backends.cudnn.allow_tf32 = False
    if os.environ.get(DEVICE) == "cuda":
        torch.cuda.set_device(rank % gpus)
        torch.set_default_device("cuda")
    if store:
        torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    while (job := connection.recv_bytes()) != b"":
        try:
            function, args, kwargs = cloudpickle.loads(job)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                # Running op by op gives the same numbers, so without this a test could pass on the wrong path.
                warnings.simplefilter("error", shardplan.ShardplanWarning)
                connection.send_bytes(cloudpickle.dumps((True, function(*args, **kwargs))))
        except BaseException:
            connection.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


class Ranks:
    def __init__(self, size, patience=1, launcher=None, variables=None):
        """After one rank has failed, the others get `patience` seconds.

        `launcher` gives a rank's variables. With it, the ranks start with no process group. `variables` are for all.
        """
        self.size, self._patience, self._launcher = size, patience, launcher
        self._workers, self._variables = [], variables or {}

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        environment = {name: value for name, value in os.environ.items() if name.startswith("SHARDPLAN")}
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            store, own = (None, self._launcher(rank)) if self._launcher else (f"{self._folder.name}/store", {})
            arguments = (rank, self.size, store, theirs, environment | own | self._variables)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def run(self, function, *args, timeout=300, only=None, **kwargs):
        """Each rank's result of `function(*args, **kwargs)`. A failure is raised here, and the pool starts afresh.

        With `only`, all ranks run the function, but only these are waited for.
        """
        if not self._workers:
            self._start()
        waiting = {connection: rank for rank, (_, connection) in enumerate(self._workers)}
        for connection in waiting:
            connection.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        wanted = only or range(self.size)
        waiting = {connection: rank for connection, rank in waiting.items() if rank in wanted}
        results, failures, deadline = {}, [], time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    passed, results[rank] = cloudpickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    passed, results[rank] = False, "the process died"
                if not passed:
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + self._patience)
        if failures or waiting:
            self.close()
            raise AssertionError(
                "\n".join([*failures[:1], *(f"rank {rank} did not finish" for rank in waiting.values())])
            )
        return [results[rank] for rank in wanted]

    def close(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []
