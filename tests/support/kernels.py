"""Running the kernels' variants on purpose, wherever they can run."""

import contextlib
import importlib.util

import pytest
import torch

from shardplan.kernels import jit, library

HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
each_backend = pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        pytest.param(
            "interpreter",
            marks=pytest.mark.skipif(not HAS_TRITON or torch.cuda.is_available(), reason="needs Triton and no GPU"),
        ),
        pytest.param("cuda", marks=needs_gpu),
    ],
    indirect=True,
)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Backend:
    """Sends even the smallest tensors to our kernels, on three threads, and notes each launch."""

    def __init__(self, name, monkeypatch):
        self.name, self.device, self.launches = name, "cuda" if name == "cuda" else "cpu", []
        monkeypatch.setattr("shardplan.kernels.argmax.op.FEWEST_ENTRIES", 2)
        monkeypatch.setattr("shardplan.kernels.argmax.op.prepared", {})
        if name == "cpu":
            monkeypatch.setattr(jit, "TASK_BYTES", 16)
            self._note(monkeypatch, jit.Launch, "__call__", lambda launch, args: launch)
            return
        from triton.runtime.interpreter import InterpretedFunction
        from triton.runtime.jit import JITFunction

        owner = JITFunction if name == "cuda" else InterpretedFunction
        self._note(monkeypatch, owner, "run", lambda kernel, args: (kernel.fn.__name__, *args))
        monkeypatch.setattr(library, "TRITON_DEVICE", self.device)

    def _note(self, monkeypatch, owner, method, describe):
        original = getattr(owner, method)

        def noted(kernel, *args, **kwargs):
            self.launches.append(describe(kernel, args))
            return original(kernel, *args, **kwargs)

        monkeypatch.setattr(owner, method, noted)


def strided_like(x, random):
    """The same values with their dims in any order in memory, and maybe with gaps."""
    order = random.sample(range(x.ndim), x.ndim)
    steps = [random.choice([1, 1, 1, 2]) for _ in order]
    room = [size * step + random.choice([0, 0, 3]) for size, step in zip(x.shape, steps, strict=True)]
    memory = torch.empty_permuted(room, order, dtype=x.dtype, device=x.device).fill_(100)
    return memory[tuple(slice(0, size * step, step) for size, step in zip(x.shape, steps, strict=True))].copy_(x)
