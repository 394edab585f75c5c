"""Running a forward's Python on stand-ins, and writing its torch calls onto tapes.

Nothing that Python did is assumed or undone: it runs at every call. When it asks for what only real tensors can give,
the tape so far is run as one segment, the stand-ins that it still holds become real, and a new tape begins.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardplan._torch import modes
from shardplan.capture import idioms
from shardplan.capture.errors import CaptureError, NeedsValues, NotAnOp
from shardplan.capture.invocation import function_name, replaced, tensors_among
from shardplan.capture.metadata import METADATA
from shardplan.capture.on_host import computed_on_host
from shardplan.capture.stand_in import StandIn, thread
from shardplan.capture.tape import needed_for, replay
from shardplan.capture.variables import RealVariable, Variable
from shardplan.capture.writer import Library, RunFirst, Writer
from shardplan.eager.global_tensor import gather
from shardplan.host.gc_pause import gc_paused
from shardplan.layout.mesh import Mesh

MOST_ENTRIES = 30_000
"""A longer tape is cut."""
_NO_KEYWORDS: Mapping[str, Any] = {}


class Recording(TorchFunctionMode):
    """One call of a model. Subclasses say what it means to run a tape, and a call that can't be on one."""

    is_rehearsal = False

    def __init__(self, library: Library, mesh: Mesh, ignore_pins: bool) -> None:
        super().__init__()
        self.library, self.mesh, self.ignore_pins = library, mesh, ignore_pins
        self.writer = self.new_writer()
        self.module = ""
        """The name of the innermost module that is running."""
        self.stopped: CaptureError | None = None
        """Why all further calls run op by op."""
        self._known: dict[int, Tensor] = {}
        """Values of the tape that were computed ahead of it."""
        self._direct = METADATA
        self._idioms: Mapping[Any, Callable[..., Any]] = idioms.BY_FUNCTION
        self._dispatch_modes = modes.dispatch_mode_count()
        self._checkpoint: Callable[[], object] = lambda: None
        self._region: int | None = None
        self._regions = 0

    def new_writer(self) -> Writer:
        raise NotImplementedError

    def run_tape(self, why: str) -> None:
        """Make every stand-in real, and begin a new tape. `why` completes "It ..."."""
        raise NotImplementedError

    def run_for_real(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], why: CaptureError) -> Any:
        raise NotImplementedError

    def adopts(self, mesh: Mesh) -> bool:
        """Whether a layout on `mesh` can be part of the graph."""
        return mesh == self.mesh and not self.stopped

    def has_hooked_weights(self) -> bool:
        """A reentrant checkpoint runs a backward of its own, in which hooks see only its part of a gradient."""
        return False

    def plans_checkpoints(self) -> bool:
        """Whether the plan recomputes what is under `torch.utils.checkpoint`, without running its Python again."""
        return True

    def is_alike_on_all_ranks(self, x: Tensor) -> bool:
        """Whether that is known, or is checked when the tape is run."""
        raise NotImplementedError

    def stop(self, why: CaptureError) -> None:
        """Run the rest of the call op by op."""
        self.run_tape(str(why))
        self.stopped = why

    def take_writer(self) -> Writer:
        writer, self.writer, self._known = self.writer, self.new_writer(), {}
        return writer

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The collector is off, so that the same stand-ins are alive on every rank."""
        with gc_paused(), modes.without_compiler(), modes.showing_functions(), self.as_current(self), self:
            yield

    @staticmethod
    @contextlib.contextmanager
    def as_current(recording: Recording | None) -> Iterator[None]:
        outer, thread.recording = thread.recording, recording
        try:
            yield
        finally:
            thread.recording = outer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self._direct:
            return function(*args, **kwargs) if kwargs else function(*args)
        if (idiom := self._idioms.get(function)) is not None:
            return idiom(self, function, args, kwargs or _NO_KEYWORDS)
        return self.record(function, args, kwargs or _NO_KEYWORDS)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Make a call as if the forward had."""
        return self.__torch_function__(function, (), args, kwargs)

    def record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            try:
                return self._write(function, args, kwargs)
            except RunFirst as first:
                self.run_tape(str(first))
                return self._write(function, args, kwargs)
        except CaptureError as caught:
            obstacle = caught.with_traceback(None)
        if isinstance(obstacle, NeedsValues):
            return idioms.with_values(self, function, args, kwargs, obstacle)
        if not tensors_among((args, dict(kwargs))):
            return function(*args, **kwargs)
        return self.run_for_real(function, args, kwargs, obstacle)

    def _write(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        writer = self.writer
        if self.stopped or modes.dispatch_mode_count() != self._dispatch_modes or modes.is_transforming():
            raise self.stopped or CaptureError("runs under a function transform or a dispatch mode")
        if not (args and isinstance(args[0], Tensor)) and function not in idioms.FACTORIES:
            if not tensors_among((args, dict(kwargs))):
                raise NotAnOp("is given no tensor")
        pack = modes.pack_hook()
        writer.module, writer.region = self.module, self._region if pack is None else self._region_of(pack)
        traced, operands = writer.look_up(function, args, kwargs)
        if traced.may_raise or len(writer.entries) >= MOST_ENTRIES:
            return self._write_alone(function, args, kwargs, traced.may_raise)
        return writer.write(traced, operands)

    def _write_alone(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], may_raise: bool) -> Any:
        """A call that may raise is a segment of its own, so that the forward can catch the error and go on."""
        why = f"calls {function_name(function)}, which checks its values" if may_raise else "has a very long forward"
        self.run_tape(why)
        self.writer.module = self.module
        result = self.writer.write(*self.writer.look_up(function, args, kwargs))
        if may_raise:
            self.run_tape(why)
        return result

    def _region_of(self, pack: Callable[..., Any]) -> int | None:
        if not modes.is_checkpoints(pack):
            if torch.is_grad_enabled():
                raise CaptureError("runs under hooks for saved tensors")
            return None
        if self._checkpoint() is not pack:
            if not self.plans_checkpoints():
                raise CaptureError(
                    "is in a checkpoint of a model that updates buffers, as its recomputation does again"
                )
            self._checkpoint, self._regions = weakref.ref(pack), self._regions + 1
        return self._regions

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        """From inside the mode's handler: go on recording, with the block's calls as one region."""
        outer, self._regions = self._region, self._regions + 1
        self._region = self._regions
        try:
            with self:
                yield
        finally:
            self._region = outer

    def is_pending(self, x: Any) -> bool:
        """Whether `x` does not hold its values yet."""
        return type(x) is StandIn or (isinstance(x, Tensor) and self.writer.writes_to(x))

    def read(self, item: Any, why: str) -> Any:
        """`item`, with whole plain values in place of its tensors. They are only to be read."""
        pending = [x for x in tensors_among(item) if self.is_pending(x)]
        ahead = self.compute_ahead(pending) if pending else {}
        if ahead is None:
            self.run_tape(why)
        with torch.no_grad(), modes.unwatched():
            return replaced(lambda x: gather((ahead or {}).get(id(x), x)) if isinstance(x, Tensor) else x, item)

    def on_host(self, x: Tensor) -> Tensor | None:
        """The values of a tensor that is not on the CPU, if they can be had without its device."""
        if type(x) is not StandIn or (variable := self.writer.variable(x)).meta.device.type == "cpu":
            return None
        self.writer.refresh(variable)
        with modes.unwatched(), self.as_current(None):
            return computed_on_host(self.writer.entries, variable.value)

    def compute_ahead(self, tensors: Sequence[Tensor]) -> dict[int, Tensor] | None:
        """The values of these tensors by their ids, if they follow from the arguments alone, such as a mask's."""
        writer = self.writer
        if any(type(x) is not StandIn for x in tensors):
            return None
        variables = [writer.variable(x) for x in tensors]
        for variable in variables:
            writer.refresh(variable)
        wanted = [variable.value for variable in variables]
        entries = needed_for(writer.entries, wanted, self._known)
        read = {*wanted, *(value for entry in entries for value in entry.operands)}
        reals = [
            real for real, source in zip(writer.reals.values(), writer.sources, strict=True) if source.value in read
        ]
        if any(entry.key is not None for entry in entries) or not all(map(_is_light, reals)):
            return None
        given = {writer.sources[real.position].value: real.original() for real in reals}
        return dict(zip(map(id, tensors), self._replay(entries, given, wanted), strict=True))

    def _replay(self, entries: Sequence[Any], given: Mapping[int, Tensor], wanted: Sequence[int]) -> list[Tensor]:
        """What the forward still holds is kept, so that a loop that looks at each step's values stays linear."""
        held = {variable.value for variable in self.writer.variables if _is_held(variable)}
        tensors = {**self._known, **given}
        with modes.unwatched(), self.as_current(None):
            replay(entries, tensors, held.union(wanted))
        self._known = {value: x for value, x in tensors.items() if value in held}
        return [tensors[value] for value in wanted]


def _is_light(real: RealVariable) -> bool:
    return not (real.meta.requires_grad or isinstance(real.tensor, nn.Parameter))


def _is_held(variable: Variable) -> bool:
    return variable.holder() is not None
