"""What all kernels share: they are well-formed ops, and compile for processors that are not here."""

import os
import subprocess
import sys
from collections import Counter

import llvmlite.binding as llvm
import pytest
import torch
from support.kernels import HAS_TRITON, threads

import shardplan as sp
from shardplan._torch import dynamo
from shardplan.kernels import jit
from shardplan.kernels.argmax import cpu as argmax
from shardplan.kernels.code import Code
from shardplan.kernels.compress import cpu as compress
from shardplan.kernels.number_count import cpu as number_count


def test_opcheck():
    x = torch.randn(70, 3, 80, requires_grad=True).transpose(0, 1)
    for op, args in [
        (torch.ops.shardplan.argmax, (x, 2)),
        (torch.ops.shardplan.argmin, (x, None, True, torch.int32)),
        (torch.ops.shardplan.number_count, (torch.randint(9, (5, 6)), 7)),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_under_torch_compile():
    def load(x):
        return sp.number_count(sp.argmax(x, -1) + sp.argmin(x, 1, dtype=torch.int32), 9)

    compiled = torch.compile(load, fullgraph=True, dynamic=True, backend="aot_eager")
    dynamo.keep_out()  # As parallelize does.
    for x in (torch.randn(2000, 5), torch.randn(7, 4)):
        assert torch.equal(compiled(x), (x.argmax(1) + x.argmin(1)).bincount(minlength=9))


@pytest.mark.parametrize("count", [1, 2])
def test_threads_follow_torch(monkeypatch, count):
    teams, region, x = [], jit._process.region, torch.randn(512, 1024)
    monkeypatch.setattr(jit._process, "region", region and (lambda *args: (teams.append(args[2]), region(*args))))
    with threads(count):
        assert torch.equal(sp.argmax(x, 1), x.argmax(1))
    assert teams == [count] * (count > 1 and region is not None)


def test_the_cpu_kernels_compile_to_neon():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1")
    except RuntimeError:
        pytest.skip("this llvmlite has no aarch64 back end")
    floats, halves = (argmax.Order(dtype, True) for dtype in (torch.float32, torch.bfloat16))
    for kernel, constants, instruction in [
        (argmax.short_rows, (floats, torch.int64, 8, 19), ".4s"),
        (argmax.long_rows, (halves, torch.int32, 16, 64, 4), ".8h"),
        (argmax.columns, (floats, torch.int64, 8), ".4s"),
        (compress.collect, (torch.float32, "nesterov", "l2"), ".4s"),
        (number_count.count, (torch.int64, 8, True), ".2d"),
    ]:
        kernel.write(code := Code(), *constants)
        assert instruction in machine.emit_assembly(jit.optimised(code, machine))


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_the_triton_kernels_compile_for_nvidia_and_amd(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "support.compile_triton"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert Counter(done.stdout.splitlines()).keys() == {
        f"shardplan.kernels.{name}.gpu {target}"
        for name in ("argmax", "cross_entropy", "dropout", "number_count")
        for target in (90, "gfx942")
    }
