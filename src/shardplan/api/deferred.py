"""Parallelizing a model at its first call, which is the example. Until then a trainer may change it as it likes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplan._torch import dynamo, modes, modules
from shardplan.api.example import Call, ExampleRejected
from shardplan.api.parallelize import parallelize
from shardplan.capture.modules import ModuleCall
from shardplan.engine.methods import WeakMethod


class Deferred:
    """A model that waits for `parallelize`. Unless it `is_trained`, its plan has no gradients and no optimizer."""

    def __init__(self, model: nn.Module, settings: Mapping[str, Any], is_trained: bool) -> None:
        self.model, self.settings, self._is_trained = model, dict(settings), is_trained
        self.afterwards: list[Callable[[], object]] = []
        if any(map(modules.is_compiled_in_place, model.modules())):
            self.settings.setdefault("compile", True)
        self.shared: tuple[object, ...] = ()
        """As in `Call`."""
        dynamo.keep_out()
        self._wait()
        if callable(getattr(type(model), "generate", None)) and "generate" not in vars(model):
            method = WeakMethod(model, _generate)
            vars(model)["generate"] = method

    @property
    def lacks_values(self) -> bool:
        return "weights" in self.settings or any(p.is_meta for p in self.model.parameters())

    def _wait(self) -> None:
        for name, module in self.model.named_modules():
            if not name or next(module.parameters(), None) is not None:
                _FirstCall(module, name, self)

    def plan_for(self, examples: Sequence[Call]) -> None:
        """Parallelize it with the first example that it accepts."""
        for module in self.model.modules():
            modules.take_over_calls(module, None)
        try:
            with torch.inference_mode(False), contextlib.nullcontext() if self._is_trained else _frozen(self.model):
                self._try(examples)
        except BaseException:
            self._wait()
            raise
        for action in self.afterwards:
            action()

    def _try(self, examples: Sequence[Call]) -> None:
        """An evaluation may come first, but the plan is for training."""
        is_evaluated = self._is_trained and not any(module.training for module in self.model.children())
        ways: list[Any] = [_training] * is_evaluated + [contextlib.nullcontext]
        attempts = [(mode, example) for example in examples for mode in ways]
        for count, (mode, example) in enumerate(attempts, 1):
            with contextlib.suppress(*[ExampleRejected] * (count < len(attempts))), mode(self.model):
                parallelize(self.model, example._replace(shared=self.shared), **self.settings)
                return


def deferred_of(model: nn.Module) -> Deferred | None:
    call = modules.taken_over_by(modules.without_compile(model))
    return call.deferred if isinstance(call, _FirstCall) else None


class _FirstCall(ModuleCall):
    def __init__(self, module: nn.Module, name: str, deferred: Deferred) -> None:
        super().__init__(module, name)
        self.deferred = deferred

    @modes.never_compiled
    def unrecorded(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A backbone's arguments often suit the whole model, whose plan then has the head too."""
        whole = Call(args, kwargs)
        self.deferred.plan_for([whole, Call(args, kwargs, partial(_part, self.name))] if self.name else [whole])
        return module(*args, **kwargs)


def _part(name: str, model: nn.Module) -> nn.Module:
    return model.get_submodule(name)


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The plan is for training on the prompts."""
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if (deferred := deferred_of(model)) and isinstance(ids, Tensor) and not ids.is_floating_point():
        with contextlib.suppress(ExampleRejected):
            deferred.plan_for([Call((), {"input_ids": ids, "labels": ids})])
    return type(model).generate(model, *args, **kwargs)


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    try:
        model.train()
        yield
    finally:
        for module, training in before:
            module.training = training


@contextlib.contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    trained = [p.requires_grad_(False) for p in model.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for p in trained:
            p.requires_grad_(True)
