"""Gradients that a script accumulates over several backwards.

Each is added to its parameter's `grad` as soon as it is done, so that no second set of them is ever held. And where it
pays, each rank adds up its own terms, and they are summed over the ranks once, when a `grad` is first read.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan._torch import autograd, modes
from shardplan.comm.agreement import digest, require_same
from shardplan.comm.job import JobMesh
from shardplan.eager.aliasing import written
from shardplan.eager.global_tensor import GlobalTensor, wrap_later
from shardplan.interpreter.kernels import Kernels, in_memory_order
from shardplan.interpreter.loop import Loop
from shardplan.layout.sbp import P
from shardplan.layout.strides import memory_order
from shardplan.program.instructions import Convert, Instruction, Program, Register
from shardplan.program.passes import finalize


def is_unwatched(leaf: Tensor, node: Any) -> bool:
    """Whether this backward would add to the leaf's `grad` through `node`, with nothing to see the term on the way."""
    is_ours = type(leaf) is GlobalTensor and leaf._layout_hook is not None and not leaf._compressed_axes
    return is_ours and P not in leaf.sbp and autograd.accumulates_unseen(leaf, node)  # type: ignore[attr-defined]


def can_add_to(leaf: GlobalTensor) -> bool:
    grad = leaf.grad
    return type(grad) is GlobalTensor and grad._meta is leaf._meta and grad._alias is None and not grad.requires_grad


def add_to(total: GlobalTensor, own: Tensor, term: Tensor) -> None:
    """`own` is the shard of `total`. Getting that may communicate, so it is done before a program runs."""
    own.add_(term)
    written(total)
    torch.autograd.graph.increment_version(total)


class _Terms(NamedTuple):
    """This rank's, of one gradient."""

    shard: Tensor
    convert: Convert


class Unsummed:
    """The gradients of one model whose terms are yet to be summed over the ranks."""

    def __init__(self, job_mesh: JobMesh, device: torch.device) -> None:
        self._job_mesh, self._device, self._kernels = job_mesh, device, Kernels(job_mesh, device)
        self._leaves: dict[int, weakref.ref[GlobalTensor]] = {}
        """In the order of their first terms, which is the same on all ranks."""

    @staticmethod
    def takes(leaf: GlobalTensor, convert: Convert) -> bool:
        """A `grad` that has been read may have views, so it is added to as usual."""
        return leaf.grad is None or ((terms := _terms_of(leaf.grad)) is not None and terms.convert == convert)

    def add(self, leaf: GlobalTensor, convert: Convert, is_shared: bool, shard: Tensor) -> None:
        if (terms := _terms_of(leaf.grad)) is not None:
            terms.shard.add_(shard)
            return
        self._leaves.pop(id(leaf), None)
        self._leaves[id(leaf)] = weakref.ref(leaf)
        terms = _Terms(shard.clone() if is_shared or 0 in shard.stride() else shard, convert)
        leaf.grad = wrap_later(partial(self._sum, terms), leaf._meta)

    def _sum(self, wanted: _Terms) -> Tensor:
        """With it go all that their parameters still hold, as the script is about to read those."""
        grads = [leaf.grad for each in self._leaves.values() if (leaf := each()) is not None]
        others = [(x, terms) for x in grads if (terms := _terms_of(x)) is not None and terms is not wanted]
        everything, self._leaves = [wanted, *(terms for _, terms in others)], {}
        facts = {"the call": "reading a gradient", "the gradients": digest(repr([each.convert for each in everything]))}
        remedy = "Accumulated gradients are summed when one is first read, so every rank must read the same one first."
        steps = tuple(
            Instruction(each.convert, (Register(at, role="terms"),), (Register(at, role="sum"),))
            for at, each in enumerate(everything)
        )
        program = finalize(Program(steps, tuple(x.outputs[0] for x in steps)), self._job_mesh.mesh, self._device.type)
        with modes.unwatched(), torch.inference_mode(False), torch.no_grad():
            require_same(self._job_mesh.job, facts, remedy)
            inputs, targets = [everything[register.value].shard for register in program.inputs], [x for x, _ in others]
            del everything, others
            for x in targets:  # So that each one's terms are freed once they are summed.
                del vars(x)["_compute"]
            first, *sums = Loop(program).run(list(map(self._kernels, program.actions)), inputs)
            for x, shard in zip(targets, sums, strict=True):
                x._local = in_memory_order(shard, memory_order(x.shape, x.stride()))  # type: ignore[union-attr]
        return in_memory_order(first, wanted.convert.order)


def _terms_of(grad: Tensor | None) -> _Terms | None:
    compute = None if grad is None else vars(grad).get("_compute")
    return compute.args[0] if compute is not None and isinstance(compute.args[0], _Terms) else None
