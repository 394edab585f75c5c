"""One call of a torch function, with numbered slots in place of its tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardplan._torch import modes


class Slot(NamedTuple):
    number: int


class Settings(NamedTuple):
    """The state of the thread that decides which ops a call comes to."""

    grad: bool
    default_dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]
    attention: tuple[bool, ...]

    @staticmethod
    def now() -> Settings:
        return Settings(
            torch.is_grad_enabled(), torch.get_default_dtype(), autocast_state(), modes.attention_backends()
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Settings.now()
        if before == self:
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            dtypes = dict(self.autocast)
            for kind in dict(before.autocast) | dtypes:
                stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
            stack.callback(torch.set_default_dtype, before.default_dtype)
            torch.set_default_dtype(self.default_dtype)
            stack.callback(modes.set_attention_backends, before.attention)
            modes.set_attention_backends(self.attention)
            yield


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    on_cpu = (("cpu", torch.get_autocast_dtype("cpu")),) if torch.is_autocast_enabled("cpu") else ()
    return (*on_cpu, ("cuda", torch.get_autocast_dtype("cuda"))) if torch.is_autocast_enabled("cuda") else on_cpu


class Invocation(NamedTuple):
    key: Hashable
    """Equal only for invocations that do the same."""
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    settings: Settings

    @property
    def name(self) -> str:
        return function_name(self.function)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        args, kwargs = replaced(lambda x: tensors[x.number] if type(x) is Slot else x, (self.args, self.kwargs))
        with self.settings.applied():
            return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{self.name}{self.args}{self.kwargs or ''}"


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", None) or type(function).__name__
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def replaced(replace: Callable[[Any], Any], item: Any) -> Any:
    """A torch function's arguments, with `replace` applied to all but their tuples, lists, dicts and slices."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind([replaced(replace, each) for each in item])
    if kind is dict:
        return {name: replaced(replace, each) for name, each in item.items()}
    if kind is slice:
        return slice(*replaced(replace, (item.start, item.stop, item.step)))
    if isinstance(item, tuple | list) and kind is not Slot and kind is not torch.Size:
        items = [replaced(replace, each) for each in item]
        return item if all(a is b for a, b in zip(items, item, strict=True)) else tuple(items)
    return replace(item)


def tensors_among(item: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            found.append(x)
        return x

    replaced(note, item)
    return found


class View(NamedTuple):
    """How a tensor was made as a view of another."""

    invocation: Invocation
    metas: tuple[Any, ...]
    base: int
    """The slot of the other tensor. The rest only lend their shape or dtype."""
    item: int | None
    """Which of several results it is."""

    def of(self, base: torch.Tensor) -> torch.Tensor:
        tensors = [
            base if slot == self.base else torch.empty((), dtype=meta.dtype, device=meta.device).expand(meta.shape)
            for slot, meta in enumerate(self.metas)
        ]
        result = self.invocation(tensors)
        return result if self.item is None else result[self.item]


def through_views(inner: Invocation, chains: Mapping[int, Sequence[View]]) -> Invocation:
    """`inner`, which writes to views, as a call that is given their bases in those slots, and writes to them."""

    def write(*tensors: torch.Tensor) -> Any:
        views = list(tensors)
        for slot, chain in chains.items():
            for view in chain:
                views[slot] = view.of(views[slot])
        returned = inner(views)
        bases = {id(view): base for view, base in zip(views, tensors, strict=True)}
        return replaced(lambda x: bases.get(id(x), x), returned)

    steps = [(slot, view) for slot, chain in chains.items() for view in chain]
    write.__name__ = f"{inner} through {[(slot, view.invocation, view.item) for slot, view in steps]}"
    key = inner.key, tuple((slot, view.invocation.key, view.metas, view.item) for slot, view in steps)
    slots: set[int] = set()
    replaced(lambda x: slots.add(x.number) if type(x) is Slot else None, (inner.args, inner.kwargs))
    return Invocation(key, write, tuple(map(Slot, range(len(slots)))), {}, inner.settings)
