"""Filling objects from a checkpoint. Everything is checked, on every rank, before anything is changed."""

from __future__ import annotations

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.checkpoint import tree
from shardplan.checkpoint.manifest import Checkpoint
from shardplan.checkpoint.objects import (
    GENERATORS,
    described_parameters,
    kind_of,
    own_state_keys,
    parameters_of,
    state_of,
    unwrapped,
)
from shardplan.checkpoint.saving import SAME_CALL
from shardplan.checks import check_names
from shardplan.comm.agreement import failing_together, require_same
from shardplan.comm.job import Job
from shardplan.eager.creation import allocate
from shardplan.eager.global_tensor import GlobalTensor, gradient_layout
from shardplan.errors import ShardplanError, ShardplanWarning, first_few
from shardplan.ir import files
from shardplan.layout.sbp import Layout, replicated
from shardplan.layout.strides import memory_order

Fill = Callable[[], object]
_KINDS = {
    "module": "a model",
    "optimizer": "an optimizer",
    "generator": "a generator",
    "state": "an object with a state_dict",
    "value": "a plain value",
}


def load(job: Job, path: files.PathLike, objects: Mapping[str, Any]) -> dict[str, Any]:
    with failing_together(job, "load"):
        checkpoint = Checkpoint(path)
    require_same(job, {"the call": "load", "the path": os.fspath(path), "the objects": sorted(objects)}, SAME_CALL)
    loader = _Loader(job, checkpoint, {name: unwrapped(item) for name, item in objects.items()})
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        with failing_together(job, "load"):
            fills = [loader.prepare(name) for name in objects]
            checkpoint.verify(job.rank, job.size)
        with failing_together(job, "load"):
            values = {name: loader.value(name) for name, each in checkpoint.objects.items() if each["kind"] == "value"}
            # Only its own load_state_dict can tell whether such an object accepts a state. So these go first.
            for name, item in loader.objects.items():
                if kind_of(item) == "state":
                    undo.callback(item.load_state_dict, _snapshot(item.state_dict()))
                    item.load_state_dict(loader.value(name, item.state_dict()))
        undo.pop_all()
        with failing_together(job, "load"):
            for fill in fills:
                fill()
            for name, generator in GENERATORS.items():  # A further rank must not repeat another's own numbers.
                if job.rank < checkpoint.ranks or not checkpoint.objects[name]["differs"]:
                    generator.set_state(loader.value(name, rank=min(job.rank, checkpoint.ranks - 1)))
    loader.warn_of_lost_states(values)
    return values


def _snapshot(state: Any) -> Any:
    """A copy that shares the tensors."""
    return copy.deepcopy(state, {id(x): x for _, x in _tensors_in(state, "")})


def _tensors_in(state: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(state, Tensor):
        yield path, state
    for key, each in state.items() if isinstance(state, dict) else enumerate(state) if type(state) is list else ():
        yield from _tensors_in(each, f"{path}/{key}")


def _new_like(x: Tensor, dtype: torch.dtype, layout: Layout | None = None) -> Tensor:
    if not isinstance(x, GlobalTensor):
        return torch.empty_like(x, dtype=dtype)
    return allocate(tuple(x.shape), layout or x.sbp, x._job_mesh, dtype, x.device, memory_order(x.shape, x.stride()))


class _Loader:
    def __init__(self, job: Job, checkpoint: Checkpoint, objects: Mapping[str, Any]) -> None:
        self._job, self._checkpoint, self.objects = job, checkpoint, objects
        self._rank = job.rank if checkpoint.ranks == job.size else None
        self._targets: dict[tuple[str, str], Tensor] = {}

    def _state(self, name: str, rank: int | None = None) -> Any:
        states = self._checkpoint.objects[name]["states"]
        return states[((self._rank if rank is None else rank) or 0) % len(states)]

    def _mismatch(self, name: str, what: str) -> ShardplanError:
        saved = self._checkpoint.objects[name]
        noun = "model" if saved["kind"] in ("module", "optimizer") else "object"
        return ShardplanError(
            f"The {name} in {self._checkpoint.folder}, a {saved['class']}, is of another {noun}: {what}. Build it as "
            "it was when it was saved, or leave it out."
        )

    def prepare(self, name: str) -> Fill:
        """Checks that the object fits, and gives the function that fills it."""
        check_names([name], [each for each in self._checkpoint.objects if each not in GENERATORS], "saved object")
        item, saved, state = self.objects[name], self._checkpoint.objects[name], self._state(name)
        if (kind := kind_of(item)) != saved["kind"]:
            raise ShardplanError(
                f"{name} was saved as {_KINDS[saved['kind']]}, but {_KINDS[kind]} was passed. Check the keywords."
            )
        if kind == "module":
            return self._module(name, item, tree.entries(state))
        if kind == "optimizer":
            return self._optimizer(name, item, tree.entries(state))
        if kind == "generator":
            return lambda: item.set_state(self.value(name))
        if kind == "state" and isinstance(current := state_of(item), dict):
            self._check_class(name, item, current, tree.entries(state))
        return self._tensors(name, item, state) if kind == "value" else lambda: None

    def _tensors(self, name: str, item: Any, state: Any) -> Fill:
        """A tensor, or those in dicts and lists, which are filled in place and are then what `load` returns."""
        saved = tree.leaves(state, name)
        pairs = [(self._fitting(name, path, saved.get(path), x), x) for path, x in _tensors_in(item, name)]
        self._targets.update({(name, stored): x for stored, x in pairs})
        return lambda: [self._checkpoint.read(stored, x, self._rank) for stored, x in pairs]

    def _check_class(self, name: str, item: Any, current: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """A class may be renamed, and a release of torch may add settings; but both at once mean another class."""
        if type(item).__name__ != self._checkpoint.objects[name]["class"] and (
            missing := current.keys() - saved.keys()
        ):
            raise self._mismatch(name, f"it lacks the {min(missing)!r} of a {type(item).__name__}")

    def _fitting(self, name: str, key: str, data: Any, target: Tensor) -> str:
        """The name of the tensor that `data` stands for, if it fits `target`."""
        stored = tree.tensor_name(data)
        shape = self._checkpoint.tensors[stored].spec.shape if stored else "no tensor"
        if stored is None or shape != tuple(target.shape):
            raise self._mismatch(name, f"{key} is {shape} there and {tuple(target.shape)} here")
        if target.is_meta or not (isinstance(target, GlobalTensor) or type(target.data) is Tensor):
            raise ShardplanError(
                f"{key} is a {type(target).__name__} on {target.device}. Call parallelize or to_empty before load."
            )
        return stored

    def _new(self, stored: str, like: Tensor | None = None, rank: int | None = None) -> Tensor:
        """A tensor as it was saved, if it can be. Otherwise a whole one, which is global if `like` is."""
        spec, mesh, layout, *_ = self._checkpoint.tensors[stored]
        device = torch.device("cpu") if like is None else like.device
        if isinstance(like, GlobalTensor) and mesh != like.mesh:
            mesh, layout = like.mesh, replicated(like.mesh.ndim)
        if (
            self._checkpoint.tensors[stored].terms == "sum"
            and mesh.size == self._job.size
            and (like is None or isinstance(like, GlobalTensor))
        ):
            return self._checkpoint.read(
                stored, allocate(spec.shape, layout, self._job.on(mesh), spec.dtype, device), self._rank
            )
        whole = torch.empty(spec.shape, dtype=spec.dtype, device=device)
        return self._checkpoint.read(stored, whole, self._rank if rank is None else rank)

    def value(self, name: str, current: Any = None, rank: int | None = None) -> Any:
        """An object's state, in new tensors, which lie as those of its `current` state do."""
        likes = dict(_tensors_in(current, name))

        @cache
        def fetch(stored: str) -> Tensor:
            if (name, stored) in self._targets:
                return self._targets[name, stored]
            spec, like = self._checkpoint.tensors[stored].spec, likes.get(stored)
            if like is not None and like.shape == spec.shape:
                return self._checkpoint.read(stored, _new_like(like, spec.dtype), self._rank)
            return self._new(stored, rank=rank)

        return tree.decode(self._state(name, rank), fetch)

    def _module(self, name: str, model: nn.Module, saved: Mapping[str, Any]) -> Fill:
        current = model.state_dict(keep_vars=True)
        for keys, where in ((current.keys() - saved.keys(), "here"), (saved.keys() - current.keys(), "there")):
            if keys:
                raise self._mismatch(name, f"{first_few(sorted(keys), 1)} can be found only {where}")
        held = {id(x) for x in (*model.parameters(), *model.buffers())}
        # Anything else is extra state, or what a hook has made. Only the model knows where that goes.
        others = [key for key, x in current.items() if id(x) not in held]
        targets = {id(x): (self._fitting(name, key, saved[key], x), x) for key, x in current.items() if id(x) in held}

        def fill() -> None:
            for stored, x in targets.values():
                self._checkpoint.read(stored, x, self._rank)
            if others:
                model.load_state_dict({key: tree.decode(saved[key], self._new) for key in others}, strict=False)

        return fill

    def _optimizer(self, name: str, optimizer: Any, saved: Mapping[str, Any]) -> Fill:
        ours, theirs = (
            described_parameters(optimizer, self.objects.values()),
            self._checkpoint.objects[name]["parameters"],
        )
        if list(map(len, ours)) != list(map(len, theirs)):
            raise self._mismatch(
                name, f"its groups have {list(map(len, theirs))} parameters there and {list(map(len, ours))} here"
            )
        for index, (a, b) in enumerate(
            zip(*((p for group in each for p in group) for each in (theirs, ours)), strict=True)
        ):
            if a[0] != b[0] or (a[1] and b[1] and a[1] != b[1]):
                there, here = (f"{label or 'of'} {tuple(shape)}" for shape, label in (a, b))
                raise self._mismatch(name, f"parameter {index} is {there} there and {here} here")
        self._check_class(name, optimizer, optimizer.defaults, tree.entries(saved["param_groups"][0]))
        states = {number: tree.entries(each) for number, each in tree.entries(saved["state"]).items()}

        def fill() -> None:
            rest = {key: tree.decode(each, self._new) for key, each in saved.items() if key != "state"}
            numbers = [number for group in rest["param_groups"] for number in group["params"]]
            parameters, old = dict(zip(numbers, parameters_of(optimizer), strict=True)), optimizer.state_dict()["state"]
            own, state = own_state_keys(optimizer), {}
            for number, each in states.items():
                p, held = parameters.get(number), old.get(number, {})
                state[number] = {
                    k: tree.decode(x, partial(self._state_tensor, p, held.get(k), k in own)) for k, x in each.items()
                }
            optimizer.load_state_dict({**rest, "state": state})

        return fill

    def _state_tensor(self, p: Tensor | None, held: Any, is_own: bool, stored: str) -> Tensor:
        """State of a parameter's shape lies as the parameter does. It takes the memory of the old state if it can."""
        spec = self._checkpoint.tensors[stored].spec
        if p is None or spec.shape != tuple(p.shape) or stored.endswith("/step"):
            return self._new(stored, p if spec.shape else torch.empty(0, device="cpu"))
        layout = (gradient_layout(p) if is_own else p.sbp) if isinstance(p, GlobalTensor) else None
        fits = (
            isinstance(held, Tensor)
            and held.layout == torch.strided
            and (held.shape, held.dtype) == (p.shape, spec.dtype)
        )
        target = held if fits and getattr(held, "sbp", None) == layout else _new_like(p, spec.dtype, layout)
        return self._checkpoint.read(stored, target, self._rank)

    def warn_of_lost_states(self, values: Mapping[str, Any]) -> None:
        saved = self._checkpoint.objects
        lost = [
            name for name in {**self.objects, **values} if saved[name]["differs"] and saved[name]["kind"] != "optimizer"
        ]
        if lost and self._rank is None and self._job.rank == 0:
            warnings.warn(
                f"{', '.join(lost)} differed between the {self._checkpoint.ranks} ranks that saved it, so each of the "
                f"{self._job.size} here gets rank 0's.",
                ShardplanWarning,
                stacklevel=3,
            )
