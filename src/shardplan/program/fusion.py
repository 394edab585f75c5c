"""Each run of memory-bound ops between matmuls and collectives becomes one function, of row kernels or Inductor's.

    b = mul(a, a)
    c = add(b, 1)    →    c = fused[mul, add](a)

Runs are small, and those of repeated blocks are equal, so the time to compile does not grow with the layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from functools import cache, partial
from operator import itemgetter

import torch

from shardplan.kernels.cross_entropy.op import LOGITS_GRADIENT
from shardplan.kernels.rows import ops as rows
from shardplan.layout.mesh import Mesh
from shardplan.layout.shards import local_shape
from shardplan.layout.signatures import BoundRule, Split
from shardplan.ops import unsteady
from shardplan.ops.kernel import is_memory_bound
from shardplan.ops.registry import bind
from shardplan.program.instructions import Action, Compute, Fused, Fusion, Instruction, Program, Register, needed_for

LEAST_WORK = 1 << 22
"""Entries, with `_OVERHEAD` more for each op. With fewer, a program's row kernels are not worth compiling."""
_OVERHEAD = 1 << 13
_LEAST_OPS = {Fusion.INDUCTOR: 2, Fusion.ROWS: 3}


def fuse(program: Program, mesh: Mesh, device_type: str, fusion: Fusion) -> Program:
    """Views stay outside a run too, so that aliases are still known."""
    if fusion is Fusion.INDUCTOR:
        kind_of = cache(partial(_kind, mesh=mesh, device_type=device_type))
        kinds = [kind_of(each.action) for each in program.instructions]
    else:
        kinds = _row_kinds(program)
    last_use = {register: time for time, each in enumerate(program.instructions) for register in each.inputs}
    last_use.update(dict.fromkeys(program.outputs, len(program.instructions)))
    result: list[Instruction] = []
    end = 0
    for kind, group in itertools.groupby(zip(kinds, program.instructions, strict=True), itemgetter(0)):
        run = [each for _, each in group]
        end += len(run)
        ops = [each for each in run if not each.is_view]
        if kind is None or len(ops) < _LEAST_OPS[fusion]:
            result += run
            continue
        wanted = [register for each in run for register in each.outputs if last_use.get(register, -1) >= end]
        computed = {register for each in ops for register in each.outputs}
        views = needed_for(run, wanted, computed)
        gives = [r for r in dict.fromkeys([*wanted, *(r for each in views for r in each.inputs)]) if r in computed]
        body = needed_for(run, gives, ())
        made = {register for each in body for register in each.outputs}
        takes = list(dict.fromkeys(register for each in body for register in each.inputs if register not in made))
        result += [Instruction(_function(body, takes, gives, fusion), tuple(takes), tuple(gives)), *views]
    return Program(tuple(result), program.outputs)


def _row_kinds(program: Program) -> list[Hashable | None]:
    """Ops are fused only with those that are split on the same axes, so that replicas get the same bits at any sizes.

    A view goes with the op before it.
    """

    @cache
    def kind_and_work(action: Compute) -> tuple[Hashable | None, int]:
        if rows.kind_of(action.call, action.signature) is None:
            return None, 0
        splits = tuple(isinstance(choice, Split) for choice in action.signature.choices)
        return splits, _OVERHEAD + max(spec.numel for spec in bind(action.call).tensors)

    kinds, work = list[Hashable | None]([None]), 0
    for each in program.instructions:
        kind, more = None, 0
        if isinstance(action := each.action, Compute) and action.orders is None:
            kind, more = (kinds[-1], 0) if action.is_view else kind_and_work(action)
        kinds.append(kind)
        work += more
    return kinds[1:] if work >= LEAST_WORK else [None] * len(program.instructions)


def _kind(action: Action, mesh: Mesh, device_type: str) -> Hashable | None:
    """Equal for neighbours that may be fused, and None for an action that may not.

    Replicas must get the same bits, so their work is never fused with what differs in shape between them.
    """
    if not isinstance(action, Compute) or action.draw is not None:
        return None
    bound, signature = bind(action.call), action.signature
    gains = is_memory_bound(action.call, bound) or (action.call.op is LOGITS_GRADIENT and device_type == "cuda")
    if not gains or bound.exchange_axes(signature):
        return None
    if device_type == unsteady.DEVICE and unsteady.may_vary(action.call):
        return None
    if device_type == "cpu" and _builds_a_mask(bound):
        return None
    last, layouts = mesh.coordinate(mesh.size - 1), (*signature.inputs, *signature.outputs)
    shards = [(spec.shape, layout, mesh) for spec, layout in zip(bound.tensors, layouts, strict=True)]
    if not all(all(local_shape(*each, last)) for each in shards):
        return None
    even = all(local_shape(*each) == local_shape(*each, last) for each in shards)
    return () if even else tuple(isinstance(choice, Split) for choice in signature.choices)


def _builds_a_mask(bound: BoundRule) -> bool:
    """Inductor's C++ stores booleans several times as slowly as torch's own kernels."""
    exact = not any(spec.dtype.is_floating_point for spec in bound.inputs)
    return exact and bound.rule.kind != "view" and any(spec.dtype == torch.bool for spec in bound.outputs)


def _function(
    body: Sequence[Instruction], takes: Sequence[Register], gives: Sequence[Register], fusion: Fusion
) -> Fused:
    """With its registers numbered from 0, so that the functions of repeated blocks are equal."""
    made = (register for each in body for register in each.outputs)
    number = {register: index for index, register in enumerate([*takes, *made])}.__getitem__
    steps = tuple((each.action, tuple(map(number, each.inputs)), len(each.outputs)) for each in body)
    return Fused(steps, tuple(map(number, gives)), fusion)
