"""Pools of ranks that have the libraries preloaded. A process of their own starts them, so that no other test has."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import cloudpickle

from support.ranks import Ranks


def _prepare():
    import torch

    from shardplan._torch import inductor
    from shardplan.engine import compiling
    from shardplan.kernels import library

    torch.cuda.set_device((torch.distributed.get_rank() if torch.distributed.is_initialized() else 0) % 8)
    # Triton and Inductor need a real driver to load their kernels, which support/compile_triton.py compiles apart.
    library._has_triton = lambda: False
    inductor.compiled = lambda function, inputs: function
    compiling.missing_compiler = lambda device: None


def _on_rank(job):
    _prepare()
    function, args = cloudpickle.loads(job)
    return cloudpickle.dumps(function(*args))


_pools = {}


def _in_host(size, job, variables):
    if (key := (size, *variables.items())) not in _pools:
        _close()
        _pools[key] = Ranks(size, variables=variables)
    return _pools[key].run(_on_rank, job, timeout=300)


def _close():
    while _pools:
        _pools.popitem()[1].close()


@contextlib.contextmanager
def hosting(variables):
    """Gives `run(ranks, function, *args)`, which returns each rank's result. One pool is kept at a time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as host:
        with mock.patch.dict(os.environ, variables):
            host.submit(int).result()

        def run(size, function, *args, architecture=80, caching=True):
            """Without `caching`, what a kernel should have written reads as zeros."""
            own = {"FAKE_CUDA_ARCHITECTURE": str(architecture)}
            own |= {} if caching else {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            results = host.submit(_in_host, size, cloudpickle.dumps((function, args)), own).result()
            return list(map(cloudpickle.loads, results))

        yield run
        host.submit(_close).result()
