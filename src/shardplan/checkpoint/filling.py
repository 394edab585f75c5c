"""Filling each kind of object from a checkpoint, in steps that let a load be called off.

Only an object's own `load_state_dict` can tell whether it accepts a state, and there is no memory for a second copy of
its tensors. So it first gets a trial, which can be undone: the saved state, but with its own large tensors in it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplan.checkpoint import tree
from shardplan.checkpoint.manifest import Checkpoint
from shardplan.checkpoint.objects import GENERATORS, described_parameters, kind_of, own_state_keys, parameters_of
from shardplan.checks import check_names
from shardplan.comm.job import Job
from shardplan.eager.creation import allocate
from shardplan.eager.global_tensor import GlobalTensor, gradient_layout
from shardplan.errors import ShardplanError, first_few, printable
from shardplan.layout.mesh import require_all_ranks
from shardplan.layout.sbp import Layout, replicated
from shardplan.layout.strides import memory_order

_MOST_COPIED_BYTES = 1 << 13
"""Of a tensor that is copied for a trial to be undone. A generator's state is smaller."""
_KINDS = {
    "module": "a model",
    "optimizer": "an optimizer",
    "generator": "a generator",
    "state": "an object with a state_dict",
    "value": "a plain value",
}


class Change(NamedTuple):
    trial: Callable[[contextlib.ExitStack], object]
    """Does all that the object may refuse, and pushes what undoes it."""
    fill: Callable[[], object]
    """Overwrites its tensors, which can't be undone."""


def _is_large(x: Tensor) -> bool:
    return isinstance(x, GlobalTensor) or (x.layout == torch.strided and x.nbytes > _MOST_COPIED_BYTES)


def _is_expanded(x: Tensor) -> bool:
    local = x._local if isinstance(x, GlobalTensor) else x
    return local.numel() > 0 and any(n > 1 and not step for n, step in zip(local.shape, local.stride(), strict=True))


def _restorer(load_state: Callable[[Any], object], state: Any) -> Callable[[], None]:
    """What puts `state` back, also into an object that loads in place, if its large tensors keep their values."""
    tensors = {id(x): x for _, x in tree.tensors_in(state)}
    copies = [(x, x.clone()) for x in tensors.values() if not _is_large(x)]
    snapshot = copy.deepcopy(state, tensors)

    def restore() -> None:
        # An object that refuses even its own state has taken no other, and its first error is the one to show.
        for x, values in copies:
            with contextlib.suppress(RuntimeError):
                x.copy_(values)
        with contextlib.suppress(Exception):
            load_state(snapshot)

    return restore


def _new_like(x: Tensor, dtype: torch.dtype, layout: Layout | None = None) -> Tensor:
    if not isinstance(x, GlobalTensor):
        return torch.empty_like(x, dtype=dtype)
    return allocate(tuple(x.shape), layout or x.sbp, x._job_mesh, dtype, x.device, memory_order(x.shape, x.stride()))


class Filler:
    def __init__(self, job: Job, checkpoint: Checkpoint, objects: Mapping[str, Any]) -> None:
        self._job, self._checkpoint, self._objects = job, checkpoint, objects
        self._rank = job.rank if checkpoint.ranks == job.size else None
        self._targets: dict[tuple[str, str], Tensor] = {}

    def _state(self, name: str, rank: int | None = None) -> Any:
        states = self._checkpoint.objects[name]["states"]
        return states[((self._rank if rank is None else rank) or 0) % len(states)]

    def _mismatch(self, name: str, what: str) -> ShardplanError:
        saved = self._checkpoint.objects[name]
        noun = "model" if saved["kind"] in ("module", "optimizer") else "object"
        message = f"The {name} in {self._checkpoint.folder}, a {saved['class']}, is of another {noun}: {what}."
        return ShardplanError(f"{printable(message)} Build it as it was when it was saved, or leave it out.")

    def change(self, name: str) -> Change:
        """Checks that the object fits, and changes nothing yet."""
        check_names([name], [each for each in self._checkpoint.objects if each not in GENERATORS], "saved object")
        item, saved, state = self._objects[name], self._checkpoint.objects[name], self._state(name)
        if (kind := kind_of(item)) != saved["kind"]:
            raise ShardplanError(
                f"{name} was saved as {_KINDS[saved['kind']]}, but {_KINDS[kind]} was passed. Check the keywords."
            )
        if kind == "module":
            return self._module(name, item, tree.entries(state))
        if kind == "optimizer":
            return self._optimizer(name, item, tree.entries(state))
        if kind == "generator":
            return self._generator(item, state)
        if kind == "state":
            return self._stateful(name, item, state)
        return self._tensors(name, item, state)

    def random_state(self) -> list[Change]:
        """A further rank keeps its own numbers, as it must not repeat another's."""
        rank, ranks = self._job.rank, self._checkpoint.ranks
        return [
            self._generator(generator, self._state(name, min(rank, ranks - 1)), min(rank, ranks - 1))
            for name, generator in GENERATORS.items()
            if rank < ranks or not self._checkpoint.objects[name]["differs"]
        ]

    def value(self, name: str) -> Any:
        """A plain value. It holds the tensors that were passed for it, and new ones for the rest."""

        @cache
        def fetch(stored: str) -> Tensor:
            return self._targets[name, stored] if (name, stored) in self._targets else self._new(stored)

        return tree.decode(self._state(name), fetch)

    def _check_class(self, name: str, item: Any, current: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """A class may be renamed, and a release of torch may add settings; but both at once mean another class."""
        if type(item).__name__ != self._checkpoint.objects[name]["class"] and (
            missing := current.keys() - saved.keys()
        ):
            raise self._mismatch(name, f"it lacks the {min(missing)!r} of a {type(item).__name__}")

    def _fitting(self, name: str, key: str, data: Any, target: Tensor) -> str:
        """The name of the tensor that `data` stands for, if it fits `target`."""
        stored = tree.tensor_name(data)
        shape = "no tensor" if stored is None else self._checkpoint.tensors[stored].spec.shape
        if stored is None or shape != tuple(target.shape):
            raise self._mismatch(name, f"{key} is {shape} there and {tuple(target.shape)} here")
        if isinstance(target, GlobalTensor):
            require_all_ranks(target.mesh, f"To be loaded, {key}")
        if target.is_meta or not (isinstance(target, GlobalTensor) or type(target.data) is Tensor):
            raise ShardplanError(
                f"{key} is a {type(target).__name__} on {target.device}. Call parallelize or to_empty before load."
            )
        if target.layout != torch.strided or _is_expanded(target):
            raise ShardplanError(
                f"{key} is sparse or expanded, and has no memory for each entry. Give it that with "
                "to_dense().contiguous() before load."
            )
        return stored

    def _read(self, stored: str, target: Tensor) -> Tensor:
        with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
            return self._checkpoint.read(stored, target, self._rank)

    def _new(self, stored: str, like: Tensor | None = None, rank: int | None = None) -> Tensor:
        """A tensor as it was saved, if it can be. Otherwise a whole one, which is global if `like` is."""
        spec, mesh, layout, *_ = self._checkpoint.tensors[stored]
        device = torch.device("cpu") if like is None else like.device
        if isinstance(like, GlobalTensor) and mesh != like.mesh:
            require_all_ranks(like.mesh, f"To be loaded, {stored}")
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

    def _decoded(self, state: Any, current: Any, is_trial: bool = False) -> Any:
        """A state in new tensors, which lie as those of the `current` one do. A trial has the large current ones."""
        saved = dict(tree.leaves(state))
        likes = {tree.tensor_name(saved.get(keys)): x for keys, x in tree.tensors_in(current)}

        @cache
        def fetch(stored: str) -> Tensor:
            spec, like = self._checkpoint.tensors[stored].spec, likes.get(stored)
            if like is None or like.shape != spec.shape or like.layout != torch.strided:
                return self._new(stored)
            return like if is_trial and _is_large(like) else self._read(stored, _new_like(like, spec.dtype))

        return tree.decode(state, fetch)

    def _try_state(
        self, load_state: Callable[[Any], object], state: Any, current: Any, undo: contextlib.ExitStack
    ) -> None:
        undo.callback(_restorer(load_state, current))
        load_state(self._decoded(state, current, is_trial=True))

    def _tensors(self, name: str, item: Any, state: Any) -> Change:
        """A tensor, or those in dicts and lists, which are filled in place and are then what `load` returns."""
        saved = dict(tree.leaves(state))
        pairs = [
            (self._fitting(name, "/".join(map(str, (name, *keys))), saved.get(keys), x), x)
            for keys, x in tree.tensors_in(item)
        ]
        self._targets.update({(name, stored): x for stored, x in pairs})
        return Change(lambda undo: None, lambda: [self._read(stored, x) for stored, x in pairs])

    def _generator(self, generator: Any, state: Any, rank: int | None = None) -> Change:
        decoded = cache(lambda: tree.decode(state, partial(self._new, rank=rank)))

        def trial(undo: contextlib.ExitStack) -> None:
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(decoded())

        return Change(trial, lambda: generator.set_state(decoded()))  # Again, as another object may have drawn.

    def _stateful(self, name: str, item: Any, state: Any) -> Change:
        current = item.state_dict()
        if isinstance(current, dict):
            self._check_class(name, item, current, tree.entries(state))
        has_large_tensors = any(_is_large(x) for _, x in tree.tensors_in(current))

        def fill() -> None:
            if has_large_tensors:
                item.load_state_dict(self._decoded(state, item.state_dict()))

        return Change(lambda undo: self._try_state(item.load_state_dict, state, item.state_dict(), undo), fill)

    def _module(self, name: str, model: nn.Module, saved: Mapping[str, Any]) -> Change:
        current = model.state_dict(keep_vars=True)
        for keys, where in ((current.keys() - saved.keys(), "here"), (saved.keys() - current.keys(), "there")):
            if keys:
                raise self._mismatch(name, f"{first_few(sorted(keys), 1)} can be found only {where}")
        held = {id(x) for x in (*model.parameters(), *model.buffers()) if not x.is_sparse}
        targets: dict[int, tuple[str, Tensor]] = {}
        for key, x in current.items():
            if id(x) in held:
                stored = self._fitting(name, key, saved[key], x)
                if targets.setdefault(id(x), (stored, x))[0] != stored and x.numel():
                    first = next(each for each, other in current.items() if other is x)
                    raise self._mismatch(name, f"{first} and {key} are tied here, and are two tensors there")
        # Anything else is extra state, or what a hook has made. Only the model knows where that goes.
        others = {key: x for key, x in current.items() if id(x) not in held}
        state = {"dict": [[key, saved[key]] for key in others]}
        load_others = partial(model.load_state_dict, strict=False)

        def trial(undo: contextlib.ExitStack) -> None:
            if others:
                self._try_state(load_others, state, others, undo)

        def fill() -> None:
            for stored, x in targets.values():
                self._read(stored, x)
            if others:
                load_others(self._decoded(state, others))

        return Change(trial, fill)

    def _check_parameters(self, name: str, optimizer: Any) -> None:
        ours, theirs = (
            described_parameters(optimizer, self._objects.values()),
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

    def _optimizer(self, name: str, optimizer: Any, saved: Mapping[str, Any]) -> Change:
        self._check_parameters(name, optimizer)
        groups = [tree.entries(each) for each in saved["param_groups"]]
        self._check_class(name, optimizer, optimizer.defaults, groups[0])
        numbers = [number for group in groups for number in tree.decode(group["params"], str)]
        parameters, own = dict(zip(numbers, parameters_of(optimizer), strict=True)), own_state_keys(optimizer)
        states = {number: tree.entries(each) for number, each in tree.entries(saved["state"]).items()}
        old: dict[Any, Any] = {}
        reused: list[tuple[str, Tensor]] = []
        new = cache(self._new)

        @cache
        def fetch(number: Any, key: Any, stored: str) -> Tensor:
            held = old.get(number, {}).get(key)
            x = self._state_tensor(parameters.get(number), held, key in own, stored)
            if x is held:
                reused.append((stored, x))
            return x

        def load_state() -> None:
            state = {
                number: {key: tree.decode(data, partial(fetch, number, key)) for key, data in each.items()}
                for number, each in states.items()
            }
            rest = {key: tree.decode(data, new) for key, data in saved.items() if key != "state"}
            optimizer.load_state_dict({**rest, "state": state})

        def trial(undo: contextlib.ExitStack) -> None:
            current = optimizer.state_dict()
            undo.callback(_restorer(optimizer.load_state_dict, current))
            old.update(current["state"])
            load_state()
            old.clear()

        def fill() -> None:
            for stored, x in reused:
                self._read(stored, x)
            load_state()

        return Change(trial, fill)

    def _state_tensor(self, p: Tensor | None, held: Any, is_own: bool, stored: str) -> Tensor:
        """State of a parameter's shape lies as the parameter does. If the `held` one fits, it is that, unfilled."""
        spec = self._checkpoint.tensors[stored].spec
        if p is None or spec.shape != tuple(p.shape) or stored.endswith("/step"):
            return self._new(stored, p if spec.shape else torch.empty(0, device="cpu"))
        layout = (gradient_layout(p) if is_own else p.sbp) if isinstance(p, GlobalTensor) else None
        fits = (
            isinstance(held, Tensor)
            and held.layout == torch.strided
            and (held.shape, held.dtype) == (p.shape, spec.dtype)
        )
        if fits and getattr(held, "sbp", None) == layout and not _is_expanded(held):
            return held
        return self._read(stored, _new_like(p, spec.dtype, layout))
