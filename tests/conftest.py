import contextlib
import functools
import gc
import os

import pytest
import torch
from support.kernels import Backend, threads
from support.ranks import DEVICE, Ranks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported.


def pytest_addoption(parser):
    parser.addoption("--all-ops", action="store_true", help="sweep all of PyTorch's OpInfo ops, not a seeded part")
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="the default device of the tests' ranks")
    parser.addoption("--kills", type=int, default=8, help="rounds of kills, beside a second writer and a reader")
    parser.addoption("--first-kill", type=int, default=0, help="the seed of the first of them")
    parser.addoption("--programs", type=int, default=60, help="how many random programs to compare with one process")
    parser.addoption("--first-program", type=int, default=0, help="the seed of the first of them")


def pytest_configure(config):
    os.environ[DEVICE] = config.getoption("--device")


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SHARDPLAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def ranks(_own_cache):
    """`ranks(3)` is a pool of three gloo workers."""
    pools = []

    @functools.cache
    def pool(size):
        pools.append(Ranks(size))
        return pools[-1]

    yield pool
    for each in pools:
        each.close()


@pytest.fixture
def new_ranks():
    """As `ranks`, but no other test has run in these processes."""
    with contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(contextlib.closing(Ranks(size)))


@pytest.fixture
def backend(request, monkeypatch):
    torch.manual_seed(0)
    with threads(3):
        yield Backend(request.param, monkeypatch)
