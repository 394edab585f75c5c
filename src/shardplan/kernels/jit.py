"""Compiling CPU kernels for the processor at hand, and running them on torch's threads."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from shardplan._torch.threads import parallel_region
from shardplan.host import residence
from shardplan.host.memory import return_library_pages
from shardplan.kernels.code import Code

TASK_BYTES = 1 << 17
"""A thread is worth waking for this much to read."""
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Process:
    """What a fork must not inherit."""

    def __init__(self, forked: bool = False) -> None:
        self.lock = threading.Lock()
        self.helpers = ThreadPoolExecutor(os.cpu_count(), "shardplan")
        # OpenMP would wait for ever for the parent's threads.
        self.region = None if forked else parallel_region()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _process.__init__(forked=True))  # type: ignore[misc]


def threads_for(nbytes: int) -> int:
    return max(1, min(torch.get_num_threads(), nbytes // TASK_BYTES))


def optimised(code: Code, machine: Any) -> Any:
    code.builder.ret_void()
    module = llvm.parse_assembly(str(code.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # Kernels do these by hand.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _host() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.cpu.get_capabilities().get("avx512_f"):
        return llvm.Target.from_default_triple().create_target_machine("x86-64-v3", jit=True)  # As torch was told to.
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems tell only the processor's name.
        features = ""
    return llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, jit=True)


class Kernel:
    """Decorates `write(code, *constants)`. Each set of constants is compiled once, when it is first run."""

    def __init__(self, write: Callable[..., None]) -> None:
        self.write = write
        self._compiled: dict[tuple[Any, ...], tuple[int, Any]] = {}

    def compile(self, constants: tuple[Any, ...]) -> tuple[int, Any]:
        with _process.lock:
            if constants not in self._compiled:
                self.write(code := Code(), *constants)
                engine = llvm.create_mcjit_compiler(optimised(code, machine := _host()), machine)
                engine.finalize_object()
                self._compiled[constants] = engine.get_function_address("kernel"), engine
                if residence.is_tight:
                    return_library_pages("llvm")
        return self._compiled[constants]

    def prepare(self, constants: tuple[Any, ...], threads: int, tasks: int, *numbers: float) -> Launch:
        """A kernel takes its arrays first, and then `numbers`."""
        address, _ = self._compiled.get(constants) or self.compile(constants)
        words = tuple(_bits(x) if isinstance(x, float) else x for x in numbers)
        return Launch(self.write.__name__, constants, min(threads, tasks), tasks, words, address, _FUNCTION(address))


@dataclass(slots=True)
class Launch:
    name: str
    constants: tuple[Any, ...]
    threads: int
    tasks: int
    words: tuple[int, ...]
    address: int
    function: Any

    def __call__(self, *arrays: Tensor) -> None:
        """Run the tasks, without the interpreter's lock."""
        block = array("q", (0, self.tasks, 0, *map(Tensor.data_ptr, arrays), *self.words))
        if self.threads == 1:
            self.function(block.buffer_info()[0])
        elif _process.region:
            # A team of another size than torch's would make OpenMP stop some threads and start them again.
            _process.region(self.address, block.buffer_info()[0], torch.get_num_threads(), 0)
        else:
            running = [_process.helpers.submit(self._work, block, arrays) for _ in range(self.threads - 1)]
            self._work(block, arrays)
            wait(running)

    def _work(self, block: array[int], kept_alive: object) -> None:
        self.function(block.buffer_info()[0])


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
