"""What a call of a parallelized model does: run its planned step if there is one, and otherwise run op by op."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardplan._torch import modules
from shardplan.api.calls import SAME_BATCH, agree_on_call, module_facts, running_eagerly
from shardplan.api.ddp import check_outside_ddp
from shardplan.api.leaves import Arguments, by_key, leaves, with_argument_leaves, with_leaves
from shardplan.api.local_inputs import SAME_BUT_FOR_ROWS, Padding, join_batches, own_rows
from shardplan.api.steps import Found, Steps, fingerprint
from shardplan.capture.structure import take_apart
from shardplan.capture.trace import Capture, Input, Request
from shardplan.comm import world
from shardplan.comm.agreement import digest
from shardplan.core.errors import ShardplanWarning
from shardplan.core.graph import Size
from shardplan.core.plan import Plan
from shardplan.core.sbp import S
from shardplan.tensor import stream
from shardplan.tensor.global_tensor import GlobalTensor, as_global, gather


def plain_forward(model: nn.Module) -> Callable[..., Any]:
    """The model's own forward, whether or not it has been parallelized."""
    forward = model.forward
    return forward.__wrapped__ if isinstance(forward, ParallelForward) else forward


class ParallelForward:
    """Stands in for `model.forward`, with the same signature. `padding` is None unless inputs are local."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        plan: Plan,
        device: torch.device,
        padding: Padding | None,
        compiled: bool,
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.plan = plan
        self._model, self._device, self._padding, self._compiled = model, device, padding, compiled
        self._plan_digest = digest(repr((plan.mesh, plan.layouts, plan.shapes, plan.compressed)))
        self._steps = Steps(model, forward, plan, device, compiled)
        self._running = False
        self._warned = False

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelForward:
        model, forward = copy.deepcopy(self._model, memo), self.__wrapped__
        bound = isinstance(forward, MethodType)
        forward = MethodType(forward.__func__, model) if bound else copy.deepcopy(forward, memo)  # type: ignore[attr-defined]
        return ParallelForward(model, forward, self.plan, self._device, self._padding, self._compiled)

    def remember(self, request: Request, captured: Capture) -> None:
        """Use a trace that was made for planning."""
        self._steps.remember(request, captured)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._running or self._steps.tracing:  # The model calls itself.
            return self.__wrapped__(*args, **kwargs)
        check_outside_ddp(self._model)
        if self._padding is None:
            return self._run(args, kwargs, SAME_BATCH)
        arguments, counts = join_batches(args, kwargs, self._padding)
        return own_rows(self._run(*arguments, SAME_BUT_FOR_ROWS), counts)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], remedy: str) -> Any:
        request, tensors = _request(args, kwargs)
        found = self._steps.look_up(request) if isinstance(request, Request) else request
        facts = functools.partial(self._facts, eager=isinstance(found, str) and torch.is_grad_enabled())
        agreement = agree_on_call(self._model, args, kwargs, facts, self._device, remedy, fingerprint(found))
        if isinstance(request, Request):  # Only now, so that a call that ranks disagree on leaves their caches alike.
            found = self._steps.settle(request, found, agreement.same_graph)
        if isinstance(found, Found):
            return self._run_planned(found, tensors, agreement.key)
        self._warn(found)
        with running_eagerly(self._model, agreement, self._device):
            return self._run_eagerly(args, kwargs)

    def _facts(self, eager: bool) -> dict[str, object]:
        """A graph speaks for the state of the model's modules. Without one, they are asked."""
        flags = module_facts(self._model) if eager else {"model.training": self._model.training}
        return {"the model's plan": f"{self._plan_digest % (1 << 32):08x}", **flags}

    def _run_planned(self, found: Found, tensors: list[Tensor], key: int) -> Any:
        captured, step = found.trace.capture, self._steps.step(*found)
        outputs = step([*(slot.get() for slot in captured.held), *tensors], key)
        if step.draws:
            stream.own_key()
        assert captured.results is not None
        results = [
            outputs[x] if type(x) is int else x[0].evaluate(found.sizes) if isinstance(x[0], Size) else x[0]
            for x in captured.leaves
        ]
        returned, assigned = captured.results.fill(results)
        for slot, x in zip(captured.assigned, assigned, strict=True):
            slot.put(gather(x))
        return returned

    def _run_eagerly(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch.is_grad_enabled() and _splits_by_batch(self.plan):
            args, kwargs = self._split_batch(args, kwargs)
        self._running = True
        try:
            returned = self.__wrapped__(*args, **kwargs)
        finally:
            self._running = False
        if self._model.training:
            for table in map(modules.buffer_table, self._model.modules()):
                table.update({name: gather(x) for name, x in table.items() if isinstance(x, GlobalTensor)})
        return with_leaves(lambda _, x: gather(x) if isinstance(x, GlobalTensor) and not x.ndim else x, returned)

    def _split_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        mesh = self.plan.mesh
        rows = next((len(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim), None)

        def split(path: Any, x: Any) -> Any:
            batched = len(path) == 1 and type(x) is Tensor and x.layout == torch.strided and x.ndim and len(x) == rows
            return as_global(x, mesh).to_global((S(0),) * mesh.ndim) if batched else x

        return with_argument_leaves(split, args, kwargs)

    def _warn(self, obstacle: str | None) -> None:
        if obstacle and not self._warned and world.rank() == 0:
            self._warned = True
            warnings.warn(
                f"The model {obstacle}, so this call runs op by op and not from a plan. The results are the same, but "
                "each op costs some 10 to 40 µs more, and collectives are neither planned nor overlapped.",
                ShardplanWarning,
                stacklevel=6,
            )


def _request(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Request | str, list[Tensor]]:
    """The call to trace, with its tensors; or why there is none, which is empty if that is no cause for a warning."""
    if not torch.is_grad_enabled():
        if any(hasattr(x, "__dict__") and not isinstance(x, Tensor) for _, x in leaves(by_key(args, kwargs))):
            return "", []  # Inference with an object that the model updates, such as a cache. No two calls are alike.
    try:
        structure, tensors = take_apart((args, kwargs))
        return Request(structure, tuple(map(Input.of, tensors))), tensors
    except Exception:
        return "is passed an object that can't be copied", []


def _splits_by_batch(plan: Plan) -> bool:
    whole = not any(isinstance(sbp, S) for layout in plan.layouts.values() for sbp in layout)
    return plan.strategy in ("data", "zero") or (plan.strategy == "auto" and whole)
