"""From actions to this rank's kernels, and running a program with them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.autograd import plain_ops
from shardplan.comm import transfers, world
from shardplan.core.graph import Call
from shardplan.core.mesh import Mesh
from shardplan.core.shards import Shape
from shardplan.core.signatures import Signature
from shardplan.core.strides import is_dense
from shardplan.executor.compiled import Compiled, interpret
from shardplan.ops.kernel import Shard, kernel, overwriting_kernel
from shardplan.ops.registry import as_sequence, bind
from shardplan.program.actions import Action, Compute, Convert, Fused, Overwrite, Prepare, Start, Wait
from shardplan.program.program import Program
from shardplan.tensor import stream
from shardplan.tensor.global_tensor import in_memory_order
from shardplan.tensor.recipes import make_shard

Kernel = Callable[..., Any]
"""From an instruction's inputs to its one output, or to a sequence of them."""


class Kernels:
    """Makes each action's kernel once. All ranks must ask for the same ones, as that may make process groups."""

    def __init__(self, mesh: Mesh, device: torch.device, earlier: Kernels | None = None) -> None:
        """With `earlier`, which has the kernels for other sizes, nothing new is compiled."""
        self._mesh, self._device, self._coordinate = mesh, device, world.coordinate(mesh)
        self._earlier: dict[Action, Kernel] | None = earlier._made if earlier else None
        self._made: dict[Action, Kernel] = {}
        self._shards: dict[tuple[Call, Signature], Shard] = {}

    def __call__(self, action: Action) -> Kernel:
        found = self._made.get(action)
        if found is None:
            found = self._made[action] = (self._earlier and self._earlier.get(action)) or self._make(action)
        return found

    def _make(self, action: Action) -> Kernel:
        match action:
            case Compute(call, signature, None, None):
                shard = self._shard(call, signature)
                return _present(kernel(call, bind(call), signature, shard, self._device), call)
            case Compute(call, signature, orders, None) if orders is not None:
                return partial(_with_orders, self(Compute(call, signature)), orders)
            case Compute(call, signature, orders, (key, number)):
                numbers = (number, *stream.shard_number(signature.choices, self._coordinate))
                return partial(_draw, self(Compute(call, signature, orders)), key, numbers, self._device)
            case Convert():
                return self._transfer(action).run
            case Start(converts):
                return partial(_start, list(map(self._transfer, converts)))
            case Wait():
                return _wait
            case Prepare(function):
                return function
            case Overwrite(inner, through_view):
                plain = self(inner)
                if isinstance(inner, Compute):
                    overwrite = overwriting_kernel(inner.call, self._shard(inner.call, inner.signature)) or plain
                else:
                    overwrite = partial(plain, spare=True)
                return partial(_if_dense, overwrite, plain) if through_view else overwrite
            case Fused(steps, gives):
                function = partial(interpret, [(self(each), *rest) for each, *rest in steps], gives)
                return function if self._earlier is not None else Compiled(function)
        raise AssertionError(action)

    def _shard(self, call: Call, signature: Signature) -> Shard:
        if (call, signature) not in self._shards:
            self._shards[call, signature] = make_shard(bind(call), signature, self._mesh, self._device)
        return self._shards[call, signature]

    def _transfer(self, action: Convert) -> transfers.Transfer:
        return transfers.Transfer(action.step, action.spec.shape, self._mesh, self._coordinate, action.order)


def run_program(program: Program, kernels: Sequence[Kernel], inputs: list[Any]) -> list[Any]:
    """Takes `inputs` over, so that a tensor that the caller has let go of is freed after its last use."""
    held = inputs
    held += [None] * (program.slot_count - len(inputs))
    with plain_ops():
        for number, arguments, only, results, dead in program.steps:
            if only is not None:
                held[only] = kernels[number](*[held[slot] for slot in arguments])
            else:
                _store(held, results, kernels[number](*[held[slot] for slot in arguments]))
            for slot in dead:
                held[slot] = None
    return [held[slot] for slot in program.output_slots]


def _store(held: list[Any], slots: Sequence[int], results: Sequence[Any]) -> None:
    for slot, result in zip(slots, results, strict=True):
        held[slot] = result


def _present(run: Kernel, call: Call) -> Kernel:
    """`run`, giving only the results that the graph has values for, and a lone one bare."""
    if schema.returns_one_tensor(call.op) or not any(call.outputs):
        return run
    pick = operator.itemgetter(*(index for index, spec in enumerate(call.outputs) if spec))
    return lambda *tensors: pick(as_sequence(run(*tensors)))


def _with_orders(run: Kernel, orders: Sequence[Shape], *tensors: Tensor) -> Any:
    return run(*map(in_memory_order, tensors, orders))


def _draw(run: Kernel, key: int, numbers: tuple[int, ...], device: torch.device, *inputs: Any) -> Any:
    *tensors, keys = inputs
    with stream.seeded(stream.seed_for(keys[key], *numbers), device):
        return run(*tensors)


def _start(batch: Sequence[transfers.Transfer], *shards: Tensor, spare: bool = False) -> transfers.Finish:
    return transfers.start(batch, shards, spare)


def _wait(wait: transfers.Finish) -> Any:
    results = wait()
    return results[0] if len(results) == 1 else results


def _if_dense(overwrite: Kernel, run: Kernel, x: Tensor, *rest: Any) -> Any:
    """A view may be broadcast, and writing over a small part of a large tensor would keep all of it alive."""
    whole = x.nbytes == x.untyped_storage().nbytes() and (x.is_contiguous() or is_dense(x.shape, x.stride()))
    return (overwrite if whole else run)(x, *rest)
