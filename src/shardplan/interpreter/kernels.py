"""From actions to one rank's kernels."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan.comm import rng, transfers
from shardplan.comm.group import Group
from shardplan.comm.job import JobMesh
from shardplan.comm.replicas import take_from_first
from shardplan.comm.transfer import Finish, Transfer
from shardplan.interpreter.compiled import Compiled, interpret
from shardplan.interpreter.loop import Kernel
from shardplan.interpreter.messages import message_kernel
from shardplan.interpreter.rows import RowKernels
from shardplan.interpreter.slices import Turns, add_term, collect
from shardplan.ir.graph import Call
from shardplan.kernels.dropout.op import drawing
from shardplan.layout.rule import TensorSpec
from shardplan.layout.shards import Shape
from shardplan.layout.signatures import Signature
from shardplan.layout.strides import is_dense
from shardplan.ops import unsteady
from shardplan.ops.calls import BY_POSITION
from shardplan.ops.kernel import Shard, kernel, overwriting_kernel
from shardplan.ops.registry import as_sequence, aten, bind
from shardplan.program.instructions import (
    Action,
    Collect,
    Compute,
    Convert,
    Free,
    Fused,
    Fusion,
    InPlace,
    Prepare,
    Send,
    Sliced,
    Start,
    Upload,
    Wait,
)

_IN_TURN = [tuple(range(ndim)) for ndim in range(65)]


class Kernels:
    """Makes each action's kernel once. All ranks must ask for the same ones, as that may make process groups."""

    def __init__(
        self,
        job_mesh: JobMesh,
        device: torch.device,
        earlier: Kernels | None = None,
        most_resident: int | None = None,
        first_steady: int = 0,
    ) -> None:
        """With `earlier`, which has the kernels for other sizes, nothing new is compiled.

        `most_resident` is as for `Turns`, and None without a memory limit. On the axes before `first_steady`, such
        as that of stages, ranks keep their own results of the ops in `ops.unsteady`.
        """
        self._first_steady: int = earlier._first_steady if earlier else first_steady
        self._job_mesh, self._device, self._most_resident = job_mesh, device, most_resident
        self._turns: dict[int, list[Kernels]] = {}
        self._compiled: dict[object, Kernel] = {}
        """Shared by all turns."""
        self._earlier: dict[Action, Kernel] | None = earlier._made if earlier else None
        self._made: dict[Action, Kernel] = {}
        self._shards: dict[tuple[Call, Signature], Shard] = {}

    def __call__(self, action: Action) -> Kernel:
        found = self._made.get(action)
        if found is None:
            found = self._made[action] = (self._earlier or {}).get(action) or self._make(action)
        return found

    def _make(self, action: Action) -> Kernel:
        match action:
            case Compute():
                return self._compute(action)
            case Convert():
                return partial(transfers.run, self._job_mesh, self._transfer(action))
            case Start(converts):
                return partial(_start, self._job_mesh, list(map(self._transfer, converts)))
            case Wait():
                return _wait
            case Free():
                return _never_called
            case Prepare(function):
                return function
            case Upload():
                return Tensor.clone
            case InPlace(inner, through_view):
                plain = self(inner)
                if isinstance(inner, Compute):
                    overwrite = overwriting_kernel(inner.call, self.shard(inner)) or plain
                    if inner.call.op is aten.mul.Tensor and self._device.type == "cpu":
                        overwrite = partial(_unless_by_one, overwrite)
                else:
                    overwrite = partial(plain, donate=True)
                return partial(_if_dense, overwrite, plain) if through_view else overwrite
            case Fused(fusion=Fusion.ROWS):
                return RowKernels(action, self)
            case Fused(steps, fusion=Fusion.TERM):
                return self._term(*(each for each, _, _ in steps))
            case Fused(steps, gives):
                function = partial(interpret, [(self(each), *rest) for each, *rest in steps], gives)
                if self._earlier is not None:
                    return function
                key = action, *(self.shard(each).geometry for each, _, _ in steps if isinstance(each, Compute))
                return self._compiled.setdefault(key, Compiled(self._job_mesh.job, function))
            case Sliced(count, body):
                kernels = [list(map(each, body.actions)) for each in self.in_turns(count)]
                return Turns(action, kernels, self._job_mesh.mesh, self._most_resident)
            case Collect(convert):
                return partial(collect, self._transfer(convert), self._job_mesh.coordinate[-1])
            case Send():
                return message_kernel(action, self._job_mesh, self._device)

    def _term(self, term: Any, *rest: Any) -> Kernel:
        *transposes, collecting = rest
        return partial(add_term, term.call, self(term), bool(len(transposes) % 2), self._transfer(collecting.convert))

    def in_turns(self, count: int) -> list[Kernels]:
        if count not in self._turns:
            meshes = (self._job_mesh.in_turn(turn, count) for turn in range(count))
            self._turns[count] = [
                Kernels(each, self._device, None, self._most_resident, self._first_steady) for each in meshes
            ]
            for each in self._turns[count]:
                each._compiled = self._compiled
        return self._turns[count]

    def _compute(self, action: Compute) -> Kernel:
        call, signature = action.call, action.signature
        if action.draw is not None and call.op in BY_POSITION:
            return partial(_draw_by_position, drawing(call, signature, self._job_mesh, self._device), *action.draw)
        run = _present(kernel(call, bind(call), signature, self.shard(action), self._device), call)
        if action.orders is not None:
            run = partial(_with_orders, run, action.orders)
        if action.draw is not None:
            key, number = action.draw
            numbers = (number, *rng.shard_number(signature.choices, self._job_mesh.coordinate))
            run = partial(_draw, run, key, numbers, self._device)
        if self._device.type == unsteady.DEVICE and unsteady.may_vary(call):
            job_mesh = self._job_mesh
            axes = (
                unsteady.replica_axes(layout, job_mesh.ranks or job_mesh.mesh, self._first_steady)
                for layout in signature.outputs
            )
            if any(replicas := [[job_mesh.group(axis, self._device) for axis in each] for each in axes]):
                run = partial(_as_on_first, run, replicas)
        return run

    def shard(self, action: Compute) -> Shard:
        """This rank's part of a call. All ranks make its groups now: one with nothing to do would not, later."""
        key = call, signature = action.call, action.signature
        if key not in self._shards:
            bound, job_mesh = bind(call), self._job_mesh
            peers = {axis: job_mesh.group(axis, self._device) for axis in bound.exchange_axes(signature)}
            self._shards[key] = Shard(bound, signature, job_mesh.mesh, job_mesh.coordinate, peers)
            self._shards[key].is_limited = self._most_resident is not None
        return self._shards[key]

    def result_shape(self, action: Compute) -> Shape:
        spec = cast(TensorSpec, action.call.outputs[0])
        return self._job_mesh.local_shape(spec.shape, action.signature.outputs[0])

    def _transfer(self, action: Convert) -> Transfer:
        return action.transfer(self._job_mesh.mesh, self._job_mesh.coordinate)


def in_memory_order(local: Tensor, order: Shape) -> Tensor:
    """`local`, dense and with its dims in `order`. Fused optimizers rely on a gradient lying as its parameter does."""
    if (local.is_contiguous() and order == _IN_TURN[len(order)]) or local.permute(order).is_contiguous():
        return local
    return torch.empty_permuted(local.shape, order, dtype=local.dtype, device=local.device).copy_(local)


def _never_called() -> None:
    raise AssertionError("The loop frees registers itself.")


def _present(run: Kernel, call: Call) -> Kernel:
    """`run`, giving only the results that the graph has values for, and a lone one bare."""
    if schema.returns_one_tensor(call.op) or not any(call.outputs):
        return run
    pick = operator.itemgetter(*(index for index, spec in enumerate(call.outputs) if spec))
    return lambda *tensors: pick(as_sequence(run(*tensors)))


def _with_orders(run: Kernel, orders: Sequence[Shape], *tensors: Tensor) -> Any:
    return run(*map(in_memory_order, tensors, orders))


def _as_on_first(run: Kernel, replicas: Sequence[Sequence[Group]], *inputs: Any) -> Any:
    results = run(*inputs)
    for groups, shard in zip(replicas, as_sequence(results), strict=True):
        take_from_first(groups, shard)
    return results


def _draw(run: Kernel, key: int, numbers: tuple[int, ...], device: torch.device, *inputs: Any) -> Any:
    *tensors, keys = inputs
    with rng.seeded(rng.seed_for(keys[key], *numbers), device):
        return run(*tensors)


def _draw_by_position(run: Kernel, key: int, number: int, *inputs: Any) -> Any:
    *tensors, keys = inputs
    return run(rng.seed_for(keys[key], number), *tensors)


def _start(job_mesh: JobMesh, batch: Sequence[Transfer], *shards: Tensor, donate: bool = False) -> Finish:
    return transfers.start(job_mesh, batch, shards, donate)


def _wait(wait: Finish) -> Any:
    results = wait()
    return results[0] if len(results) == 1 else results


def _unless_by_one(multiply: Kernel, x: Tensor, *factors: Tensor) -> Tensor:
    """A sliced step scales each gradient by the loss's, which is mostly 1."""
    is_one = factors and not factors[0].ndim and not x.is_complex() and factors[0].item() == 1
    return x if is_one else multiply(x, *factors)


def _if_dense(overwrite: Kernel, run: Kernel, x: Tensor, *rest: Any) -> Any:
    """A view may be broadcast, and writing over a small part of a large tensor would keep all of it alive."""
    whole = x.nbytes == x.untyped_storage().nbytes() and (x.is_contiguous() or is_dense(x.shape, x.stride()))
    return (overwrite if whole else run)(x, *rest)
