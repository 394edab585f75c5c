"""What a call of a parallelized model, or of one of its submodules, does."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from shardplan._torch import dynamo, modes, modules
from shardplan._torch.engine import NO_BACKWARD, backward_number
from shardplan.capture.modules import ModuleCall
from shardplan.capture.stand_in import thread
from shardplan.capture.writer import Library
from shardplan.comm import rng
from shardplan.comm.agreement import digest
from shardplan.comm.job import JobMesh
from shardplan.eager.global_tensor import GlobalTensor, as_global, gather
from shardplan.engine.batches import Padding
from shardplan.engine.calls import SAME_BATCH, agreeing_on_call, autocasting, module_facts
from shardplan.engine.compiling import can_compile
from shardplan.engine.current_plan import with_current_parameters
from shardplan.engine.generation import Generation
from shardplan.engine.leaves import Arguments, by_key, leaves, with_argument_leaves, with_leaves
from shardplan.engine.local_inputs import SAME_BUT_FOR_ROWS, LocalInputs
from shardplan.engine.methods import WeakMethod
from shardplan.engine.observers import Observers
from shardplan.engine.offsets import checking_offsets
from shardplan.engine.planned_call import PlannedCall
from shardplan.engine.steps import Steps
from shardplan.engine.wrappers import check_not_wrapped
from shardplan.errors import ShardplanError
from shardplan.executor.step import Target
from shardplan.host.memory import Workspace
from shardplan.host.source import where_running
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import S

MOST_TRACED = 6_000
"""When more distinct torch calls are known, they are forgotten."""
MOST_COMPILED = 4
"""Calls. Compiling for one more would take longer than it saves if sizes keep changing."""
_ROOMY = 0.4
"""A plan that needs at most this share of the memory leaves room for the gaps between the blocks of a workspace."""
_SAME_SUBMODULE = 'Every rank must call a submodule alike, with the same global batch, even under inputs="local".'


class _Thread(threading.local):
    in_call = False
    """Whether a call that the ranks have agreed on has begun and not ended."""


_thread = _Thread()


class Setup(NamedTuple):
    plan: PlanSpec
    target: Target
    padding: Padding | None
    """None unless inputs are local."""
    compiled: bool
    ignore_pins: bool


class ParallelModel:
    """It refers to the model weakly, so that a model is freed when it is dropped."""

    def __init__(self, setup: Setup, library: Library, checkpoint_writes: bool) -> None:
        plan = setup.plan
        self.setup, self.plan, self.library, self.ignore_pins = setup, plan, library, setup.ignore_pins
        self.job, self.checkpoint_writes = setup.target.job_mesh.job, checkpoint_writes
        self._workspace = _workspace(setup)
        self.observers = Observers(self.job, setup.target.device)
        self.steps = Steps(
            plan, setup.target, library, self.observers.in_backward, reads_outputs=setup.padding is not None
        )
        self.generation = Generation(self.steps)
        self.alignments: Any = LRUCache(16)
        self.calls_to_compile = MOST_COMPILED if setup.compiled else 0
        self.is_in_compiled_code, self._has_tried_compiling = False, setup.compiled
        """If the script calls the model from code under `torch.compile`, that counts as `compile=True`."""
        self._digest = f"{digest(repr((plan.mesh, plan.layouts, plan.shapes, plan.compressed))) % (1 << 32):08x}"
        self._local = None if setup.padding is None else LocalInputs(setup.padding, setup.target.job_mesh)
        self._modules: list[tuple[str, weakref.ref[nn.Module]]] = []
        self._names: dict[int, tuple[weakref.ref[Tensor], str | None]] = {}

    def install(self, model: nn.Module) -> None:
        dynamo.keep_out()
        self._take_over(list(model.named_modules()))
        vars(model)["forward"] = _Forward(model, self, vars(model).get("forward"))
        vars(model)["_parallel"] = self
        for module in (each for each in model.modules() if callable(getattr(type(each), "generate", None))):
            method = WeakMethod(module, partial(self._generate, vars(module).get("generate"), module is model))
            method.__signature__ = inspect.signature(cast(Any, module).generate)
            vars(module)["generate"] = method

    def _generate(
        self, own: Callable[..., Any] | None, is_model: bool, module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        generate = own or partial(type(module).generate, module)
        with self.generation.running():
            return (
                self._local.generate(generate, args, kwargs) if self._local and is_model else generate(*args, **kwargs)
            )

    def _take_over(self, named: Sequence[tuple[str, nn.Module]]) -> None:
        self._modules = [(name, weakref.ref(module)) for name, module in named]
        for name, module in named:
            _Call(module, name, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelModel:
        other = memo[id(self)] = ParallelModel(self.setup, dict(self.library), self.checkpoint_writes)
        alive = [(name, module) for name, each in self._modules if (module := each()) is not None]
        other._take_over([(name, copy.deepcopy(module, memo)) for name, module in alive])
        return other

    def name_of(self, x: Tensor) -> str | None:
        known = self._names.get(id(x))
        if known is None or known[0]() is not x:
            if not (isinstance(x, GlobalTensor) and isinstance(x, nn.Parameter)):
                return None
            self._read_names()
            known = self._names.setdefault(id(x), (weakref.ref(x), None))
        return known[1]

    def _read_names(self) -> None:
        """A script may replace parameters, or drop the model and keep a part of it."""
        self._names = {key: known for key, known in self._names.items() if known[1] is None and known[0]() is not None}
        for prefix, each in self._modules:
            if (module := each()) is not None:
                named = module.named_parameters(prefix)
                self._names |= {id(p): (weakref.ref(p), name) for name, p in named if isinstance(p, GlobalTensor)}
                return

    @modes.never_compiled
    def call(self, call: _Call, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`function` is the module's forward, with or without its hooks."""
        check_not_wrapped(call.module())
        if call.name or self._local is None:
            return self._call(call, function, args, kwargs, _SAME_SUBMODULE if call.name else SAME_BATCH)
        return self._local.call(partial(self._call, call, function, remedy=SAME_BUT_FOR_ROWS), args, kwargs)

    def _call(
        self, call: _Call, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], remedy: str
    ) -> Any:
        module, device = call.module(), self.setup.target.device
        generation = self.generation if self.generation.takes_call_of(call.name) else None
        why = _reason_not_to_record(args, kwargs, takes_caches=generation is not None)
        state = module_facts(module) if why and torch.is_grad_enabled() else {"model.training": module.training}
        state = {"the model's plan": self._digest, "torch.compile": self.is_in_compiled_code, **state}
        with (
            agreeing_on_call(self.job, module, args, kwargs, state, device, remedy) as digests,
            self.observers.in_forward(),
            rng.following_first_rank(self.job, rng.generators_of(device), True, digests),
            _in_call(),
            autocasting(self.plan.autocast, device),
        ):
            if self.is_in_compiled_code and not self._has_tried_compiling:
                self.setup, self._has_tried_compiling = (
                    self.setup._replace(compiled=can_compile(self.job, device)),
                    True,
                )
                self.calls_to_compile = MOST_COMPILED * self.setup.compiled
            if self.setup.plan.obstacle and torch.is_grad_enabled():
                args, kwargs = _split_by_rows(self.plan, self.steps.job_mesh, args, kwargs)
            call.was_recorded = why is None
            if why is None:
                return self._record(call, function, args, kwargs, generation)
            self.observers.note_op_by_op(lambda: f"{why}{where_running(sys._getframe())}")
            try:
                with checking_offsets(args, kwargs):
                    returned = function(*args, **kwargs)
            except Exception as error:  # The others may wait in any op.
                self.job.report(error)
                raise
            if modes.is_transforming():
                return returned
            _make_state_plain(module, lambda x, is_buffer: is_buffer and module.training)
            return _with_plain_scalars(returned)

    def _record(
        self,
        call: _Call,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        generation: Generation | None,
    ) -> Any:
        if len(self.library) > MOST_TRACED:
            self.library.clear()
        module, tensors = call.module(), [x for _, x in leaves(by_key(args, kwargs)) if isinstance(x, Tensor)]
        planned = PlannedCall(self, module, call.name, tensors, generation)
        returned = planned.run(function, args, kwargs)
        made = {id(x): x for each in planned.made if (x := each()) is not None}
        if made:
            _make_state_plain(module, lambda x, is_buffer: id(x) in made and (is_buffer or not x.requires_grad))
        return _with_plain_scalars(returned) if any(not x.ndim for x in made.values()) else returned


def _workspace(setup: Setup) -> Workspace | None:
    peak = setup.plan.forecast.peak_memory
    if setup.target.device.type != "cpu" or setup.target.returns_memory:
        return None
    return Workspace(2 * peak) if 0 < peak <= _ROOMY * (setup.plan.machine.memory or 0) else None


@contextlib.contextmanager
def _in_call() -> Iterator[None]:
    outer, _thread.in_call = _thread.in_call, True
    try:
        yield
    finally:
        _thread.in_call = outer


def _reason_not_to_record(args: Sequence[Any], kwargs: Mapping[str, Any], takes_caches: bool) -> str | None:
    if watcher := modes.foreign_watcher():
        return f"is called under {watcher}"
    if not (torch.is_grad_enabled() or takes_caches):
        if any(hasattr(x, "__dict__") and not isinstance(x, Tensor) for _, x in leaves(by_key(args, kwargs))):
            return "is called without gradients on an object, such as a cache, whose sizes never repeat"
    return None


def _make_state_plain(model: nn.Module, wanted: Callable[[Tensor, bool], bool]) -> None:
    """Buffers and statistics that a forward leaves in its modules are whole, so that one rank alone may use them."""
    for module in modules.each_once(model):
        for table in (vars(module), buffers := modules.buffer_table(module)):
            if GlobalTensor in map(type, table.values()):
                for name, x in list(table.items()):
                    if type(x) is GlobalTensor and wanted(x, table is buffers):
                        table[name] = gather(x)


def _with_plain_scalars(returned: Any) -> Any:
    return with_leaves(lambda _, x: gather(x) if isinstance(x, GlobalTensor) and not x.ndim else x, returned)


def _split_by_rows(plan: PlanSpec, job_mesh: JobMesh, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """A plan without a graph has no choices for ops. They then split as their operands lie."""
    whole = not any(isinstance(sbp, S) for layout in plan.layouts.values() for sbp in layout)
    rows = next((len(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim), None)
    by_rows = plan.strategy in ("data", "zero") or (plan.strategy == "auto" and whole)

    def split(path: Any, x: Any) -> Any:
        batched = len(path) == 1 and type(x) is Tensor and x.layout == torch.strided and x.ndim and len(x) == rows
        return as_global(x, job_mesh).to_global((S(0),) * plan.mesh.ndim) if batched and by_rows else x

    return with_argument_leaves(split, args, kwargs)


class _Call(ModuleCall):
    def __init__(self, module: nn.Module, name: str, parallel: ParallelModel) -> None:
        super().__init__(module, name)
        self.parallel = parallel
        self.was_recorded = True
        """Whether its latest call was. A recomputation must do the same, to draw the same random numbers."""

    def recorded(self, recording: Any) -> None:
        if (pack := modes.pack_hook()) and modes.is_checkpoints(pack) and not recording.plans_checkpoints():
            self.was_recorded = False

    def unrecorded(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = modules.call_with_hooks(module)
        if isinstance(vars(module).get("forward"), _Forward):  # That does the rest, and the hooks get real tensors.
            return function(*args, **kwargs)
        return self.outermost(function, args, kwargs)

    def outermost(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _thread.in_call:
            self.was_recorded = False
        elif self.name and not any(isinstance(p, GlobalTensor) for p in self.module().parameters()):
            pass
        elif self.was_recorded or backward_number() == NO_BACKWARD:
            self.parallel.is_in_compiled_code = dynamo.is_active()
            return self.parallel.call(self, function, args, kwargs)
        with _in_call() if not self.was_recorded else contextlib.nullcontext():
            return function(*args, **kwargs)


class _Forward(WeakMethod):
    """Stands in for `model.forward`, with the same signature. `own` is a forward that the model had as an attribute."""

    def __init__(self, model: nn.Module, parallel: ParallelModel, own: Callable[..., Any] | None) -> None:
        super().__init__(model, type(model).forward)
        self._parallel, self.own = parallel, own
        self.__name__, self.__doc__ = "forward", (own or self._function).__doc__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(model := self.model).forward.__get__(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.recording is not None:
            return self.__wrapped__(*args, **kwargs)
        call = modules.taken_over_by(self.model)
        call = call if isinstance(call, _Call) else _Call(self.model, "", self._parallel)
        return call.outermost(self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Forward:
        return _Forward(*copy.deepcopy((self.model, self._parallel, self.own), memo))


def current_plan(item: object) -> PlanSpec | None:
    """That of a parallelized model, with the parameters that it has now. None for anything else."""
    if isinstance(item, nn.Module) and isinstance(parallel := vars(item).get("_parallel"), ParallelModel):
        return with_current_parameters(parallel.plan, item)
    return None


def parallel_model_of(model: nn.Module) -> ParallelModel:
    parallel = vars(modules.without_compile(model)).get("_parallel") if isinstance(model, nn.Module) else None
    if not isinstance(parallel, ParallelModel):
        raise ShardplanError(
            "This model has no plan. Pass the model that shardplan.parallelize returned, or call shardplan.plan."
        )
    return parallel
