"""What a save holds, and which rank writes each shard. This touches no file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardplan.checkpoint import tensor_file, tree
from shardplan.checkpoint.objects import (
    GENERATORS,
    broadcast_buffers,
    described_parameters,
    kind_of,
    own_state_keys,
    state_of,
    unwrapped,
)
from shardplan.checkpoint.schema import replicas
from shardplan.comm.agreement import all_gather_object
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.errors import ShardplanError
from shardplan.ir.plan import PlanSpec
from shardplan.ir.plan_file import plan_to_json
from shardplan.layout.mesh import Mesh, require_all_ranks
from shardplan.layout.sbp import Layout, P, layout_text, replicated


class Contents:
    """The objects' states as JSON, and the tensors in them by name."""

    def __init__(self, job: Job, given: Mapping[str, Any], plan_of: Callable[[Any], PlanSpec | None]) -> None:
        if taken := given.keys() & GENERATORS.keys():
            raise ShardplanError(f"Every checkpoint has {min(taken)!r} already. Choose another keyword.")
        objects = {**{name: unwrapped(item) for name, item in given.items()}, **GENERATORS}
        self._job = job
        self._plans = {name: plan_to_json(plan) for name, item in objects.items() if (plan := plan_of(item))}
        self._broadcast = {f"{name}/{buffer}" for name, item in given.items() for buffer in broadcast_buffers(item)}
        self._objects, self._states = objects, {name: state_of(item) for name, item in objects.items()}
        self._averaged = {
            id(x)
            for name, item in objects.items()
            for state in (self._states[name]["state"].values() if kind_of(item) == "optimizer" else ())
            for key, x in state.items()
            if key in own_state_keys(item)
        }
        self._encode(private=())
        plain = {name: x for name, x in self._tensors.items() if not isinstance(x, GlobalTensor)}
        self._plain = {
            name: (
                (tuple(x.shape), x.dtype),
                self._job.size > 1 and tensor_file.checksum(tensor_file.chunks_of(x.detach())),
            )
            for name, x in plain.items()
        }

    def _encode(self, private: Collection[str]) -> None:
        """Tensors with a `private` name have no like on some rank, and get their rank's number."""
        self._tensors: dict[str, Tensor] = {}
        self._owners: dict[str, str] = {}
        seen: dict[object, str] = {}

        def store(path: str, x: Tensor) -> str:
            _check_storable(path, x)
            local = x._local if isinstance(x, GlobalTensor) else x
            memory = (
                local.untyped_storage() if x.numel() else id(x),
                x.storage_offset(),
                x.shape,
                x.stride(),
                x.dtype,
                x.is_conj(),
            )
            if isinstance(x, GlobalTensor):
                require_all_ranks(x.mesh, f"To be saved, {path}")
            if memory not in seen:  # Tied weights are stored once.
                name = f"{path} of rank {self._job.rank}" if path in private else path
                while name in self._tensors or name == tensor_file.METADATA:
                    name += "'"
                seen[memory], self._tensors[name], self._owners[name] = name, x, owner
            return seen[memory]

        self._trees = {}
        for owner, state in self._states.items():
            self._trees[owner] = tree.encode(state, owner, store)

    def facts(self) -> dict[str, object]:
        """What must be the same on all ranks."""
        facts: dict[str, object] = {f"the object {name}": kind_of(item) for name, item in self._objects.items()}
        for name, x in self._tensors.items():
            if isinstance(x, GlobalTensor):
                facts[name] = tuple(x.shape), x.dtype, x.mesh, x.sbp
        return facts

    def share_out(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The manifest but for its files, and the shards that this rank writes. Replicas take turns."""
        everyones = all_gather_object(self._job, self._plain)
        forms = Counter((name, form) for each in everyones for name, (form, _) in each.items())
        if private := {name for (name, _), count in forms.items() if count < self._job.size}:
            self._encode(private)
        all_ranks, load, entries, own = Mesh(self._job.size), [0] * self._job.size, {}, {}
        differing = set()
        for name, x in self._tensors.items():
            local, mesh, layout, terms = x.detach(), all_ranks, replicated(1), "own"
            if isinstance(x, GlobalTensor):
                local, mesh, layout, terms = x._local, x.mesh, x.sbp, "sum"
            elif name in self._plain and len({each[name] for each in everyones}) > 1:
                layout, terms = (P,), "mean" if id(x) in self._averaged else "own"
                if name not in self._broadcast:
                    differing.add(self._owners[name])
            shared = isinstance(x, GlobalTensor) or name in self._plain
            writers = _writers(layout, mesh, load, x.nbytes) if shared else [self._job.rank]
            place = {"mesh": mesh.shape, "layout": layout_text(layout), "terms": terms, "writers": writers}
            entries[name] = {"dtype": tree.dtype_name(x.dtype), "shape": tuple(x.shape), **place}
            if self._job.rank in writers:
                own[name] = local
        if private:
            for each in all_gather_object(self._job, {k: v for k, v in entries.items() if " of rank " in k}):
                entries.update(each)
        return {"tensors": entries, "objects": {name: self._described(name, differing) for name in self._objects}}, own

    def _described(self, name: str, differing: Collection[str]) -> dict[str, Any]:
        item, state = self._objects[name], self._trees[name]
        alike = len(set(all_gather_object(self._job, tensor_file.checksum([repr(state).encode()])))) == 1
        fields = {"kind": kind_of(item), "class": type(item).__name__, "differs": name in differing or not alike}
        fields["states"] = [state] if alike else all_gather_object(self._job, state)
        if fields["kind"] == "optimizer":
            fields["parameters"] = described_parameters(item, self._objects.values())
        if name in self._plans:
            fields["plan"] = self._plans[name]
        return fields


def _check_storable(path: str, x: Tensor) -> None:
    ordinary = isinstance(x, GlobalTensor) or type(x.data) is Tensor
    if (
        not ordinary
        or x.layout != torch.strided
        or x.is_meta
        or (x.dtype not in tensor_file.CODES and x.dtype != torch.complex128)
    ):
        raise ShardplanError(
            f"{path} is a {type(x).__name__} of {x.dtype} and {x.layout} on {x.device}, which can't be stored. "
            "Convert it to a dense plain or global tensor with data."
        )


def _writers(layout: Layout, mesh: Mesh, load: list[int], size: int) -> list[int]:
    """One rank for each distinct shard: of its replicas, the one that has been given the fewest bytes."""
    writers = [min(each, key=load.__getitem__) for each in replicas(layout, mesh)]
    for rank in writers:
        load[rank] += size // len(writers)
    return writers
