"""Compiles the Triton kernels for GPUs that are not there, with the arguments that real calls give them."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

import shardplan as sp
from shardplan.kernels import library
from shardplan.kernels.cross_entropy.gpu import gradient
from shardplan.kernels.dropout.gpu import compare

TARGETS = {"cubin": GPUTarget("cuda", 90, 32), "hsaco": GPUTarget("hip", "gfx942", 64)}


def compile_instead(kernel, *args, grid, warmup, **options):
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, args, strict=True):
        fixed = parameter.is_constexpr or (type(value) is int and value == 1 and not parameter.do_not_specialize)
        signature[parameter.name] = "constexpr" if fixed else mangle_type(value)
        constants.update({parameter.name: value} if fixed else {})
    for kind, target in TARGETS.items():
        assert triton.compile(ASTSource(kernel, signature, constants), target=target, options=options).asm[kind]
        print(kernel.fn.__module__, target.arch)


if __name__ == "__main__":
    JITFunction.run, library.TRITON_DEVICE = compile_instead, "cpu"
    sp.argmax(torch.zeros(1 << 16))
    compare(
        torch.zeros(3, dtype=torch.int32), torch.zeros(5, dtype=torch.int32), -7, torch.zeros(3, 5, dtype=torch.bool)
    )
    gradient(torch.zeros(3, 5000, dtype=torch.bfloat16), torch.zeros(3), torch.zeros(3, dtype=torch.int64))
    sp.argmin(torch.zeros(2, 1000, 40, dtype=torch.bfloat16), 1, dtype=torch.int32)
    sp.argmin(torch.zeros(500, 19, dtype=torch.float64), 1)
    sp.number_count(torch.zeros(100, dtype=torch.int64), 8)
    sp.number_count(torch.zeros(10, 10, dtype=torch.int32)[:, :3], 5000)
