"""Recording a call only to plan it. Nothing is run in parallel or written to, and the whole call is one graph.

Values that the forward asks for are computed op by op from the weights; or if there are none yet, are made up. A plan
that rests on wrong values is slower than it could be, and as right as any.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardplan._torch import modes
from shardplan.capture import idioms
from shardplan.capture.closing import Closing
from shardplan.capture.errors import CaptureError
from shardplan.capture.invocation import function_name, replaced, tensors_among
from shardplan.capture.links import Links
from shardplan.capture.metadata import METADATA, getter
from shardplan.capture.recording import Recording
from shardplan.capture.stand_in import StandIn, become
from shardplan.capture.stitch import stitch
from shardplan.capture.tape import needed_for
from shardplan.capture.variables import RealVariable, Variable
from shardplan.capture.writer import Library, Writer
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.ir.graph import Graph
from shardplan.layout.mesh import Mesh

MOST_NODES = 50_000
_WHERE = {getter(name): name for name in ("device", "is_meta", "is_cpu", "is_cuda")}
_WITHOUT_EFFECT = ("__set__", "retain_grad", "backward", "detach_", "data", "set_data")


class CantPlan(Exception):
    """The message completes "The model ..."."""


class _Writer(Writer):
    """Its tape is never run, so it need not be cut where memory is shared or changes."""

    def _check_memory_is_its_own(self, written: RealVariable) -> None:
        pass

    def _check_is_unchanged(self, read: RealVariable) -> None:
        pass


class Rehearsal(Recording):
    is_rehearsal = True

    def __init__(
        self, model: nn.Module, device: torch.device, mesh: Mesh, ignore_pins: bool, wholes: Mapping[int, Tensor]
    ) -> None:
        """`wholes` has the values of some global tensors, by their ids."""
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.device, self._wholes = device, wholes
        super().__init__(Library(), mesh, ignore_pins)
        self._direct = METADATA - _WHERE.keys()
        self._idioms = idioms.BY_FUNCTION | dict.fromkeys(_WHERE, Rehearsal._where)
        self._outside: dict[int, Tensor] = {}
        """The values of the stand-ins for what ran outside the tape."""
        self._leaves: set[Variable] = set()
        """Those that the forward has made need a gradient, such as the parameters of a layer that it builds."""
        self.pinned_mesh: Mesh | None = None
        self.has_guessed = False
        self.add_sources(list(model.parameters()))

    def new_writer(self) -> Writer:
        return _Writer(self.library, None, lambda x: self._names.get(id(x)), self.device)

    def add_sources(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            with contextlib.suppress(CaptureError):
                self.writer.variable(x)

    def _where(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Tensors seem to be where they will be. A scalar on the CPU can meet any tensor."""
        (x,) = args
        device = self.device if type(x) is not StandIn and (x.ndim or x.is_meta) else x.device
        return device if _WHERE[function] == "device" else f"is_{device.type}" == _WHERE[function]

    def adopts(self, mesh: Mesh) -> bool:
        if mesh and mesh.ranks:
            raise CantPlan(f"sets a layout on {mesh}")
        if self.pinned_mesh not in (None, mesh):
            raise CantPlan(f"sets layouts on both {self.pinned_mesh} and {mesh}")
        self.mesh = self.pinned_mesh = mesh
        return True

    def is_alike_on_all_ranks(self, x: Tensor) -> bool:
        return True

    def stop(self, why: CaptureError) -> None:
        raise CantPlan(str(why))

    def run_tape(self, why: str) -> None:
        if len(self.writer.entries) > MOST_NODES:
            raise _too_long()

    def read(self, item: Any, why: str) -> Any:
        values = {id(x): self._value(x) for x in tensors_among(item)}
        return replaced(lambda x: values[id(x)] if isinstance(x, Tensor) else x, item)

    def _value(self, x: Tensor) -> Tensor:
        writer = self.writer
        if type(x) is not StandIn and id(x) not in writer.reals:
            return self._guess(x, torch.ones) if (value := self._real_value(x)) is None else value
        writer.refresh(variable := writer.variable(x))
        self._known |= self._outside
        entries = needed_for(writer.entries, [variable.value], self._known)
        read = {variable.value, *(value for entry in entries for value in entry.operands)}
        given = {}
        for source, real in zip(writer.sources, writer.reals.values(), strict=True):
            if source.value in read:
                value = self._real_value(real.tensor)
                if value is None and source.name:
                    return self._guess(variable.meta, torch.zeros)
                given[source.value] = self._guess(source.meta, torch.ones) if value is None else value
        return self._replay(entries, given, [variable.value])[0].detach()

    def _real_value(self, x: Tensor) -> Tensor | None:
        x = self._wholes.get(id(x), x)
        return None if x.is_meta or isinstance(x, GlobalTensor) else x.detach().to(self.device if x.ndim else x.device)

    def _guess(self, like: Any, fill: Any) -> Tensor:
        """Ones suit a mask and token ids, and zeros an answer to "is there any NaN?"."""
        self.has_guessed = True
        return fill((), dtype=like.dtype, device=self.device).expand(like.shape)

    def run_for_real(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], why: CaptureError) -> Any:
        name = function_name(function)
        if name in _WITHOUT_EFFECT or getattr(function, "__name__", None) == "__set__":
            return args[0] if name == "detach_" else None
        if name == "grad_fn" and type(args[0]) is StandIn and args[0]._variable in self._leaves:
            return None
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            return function(torch.zeros((), requires_grad=True), *args[1:], **kwargs)
        if function is Tensor.requires_grad_:
            return self._require_grad(args[0], *args[1:], **kwargs)
        if function is torch.autograd.grad:
            outputs, inputs = (tensors_among(each) for each in args[:2])
            is_twice = kwargs.get("create_graph")
            return tuple(self._depending_on([*outputs, x] if is_twice else [], x, None) for x in inputs)
        return self._run_on_copies(function, args, kwargs)

    def _require_grad(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        if requires_grad and not self.call(getter("requires_grad"), x):
            variable = self.writer.variable(x)
            with torch.enable_grad():
                new = self.call(Tensor.add, x, torch.zeros((), dtype=x.dtype, requires_grad=True))._variable
            variable.value, variable.meta, variable.root = new.value, new.meta, None
            self._leaves.add(variable)
        return x

    def _run_on_copies(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For the results' shapes and values. In the graph they only depend on the operands that need a gradient."""
        originals = list({id(x): x for x in tensors_among((args, dict(kwargs)))}.values())
        if modes.is_transforming():  # Its wrappers can't be opened, and hold stand-ins.
            self._make_real(originals)
            return function(*args, **kwargs)
        trained = [x for x in originals if self.call(getter("requires_grad"), x)]
        copies = {id(x): self._value(x).clone() for x in originals}
        for x in trained:
            copies[id(x)] = copies[id(x)].requires_grad_().clone()
        given = replaced(lambda x: copies[id(x)] if isinstance(x, Tensor) else x, (tuple(args), dict(kwargs)))
        with self.as_current(None), modes.without_saved_tensor_hooks():
            returned = function(*given[0], **given[1])
        given_back = {id(copies[id(x)]): x for x in originals}

        def result(x: Any) -> Any:
            if id(x) in given_back and given_back[id(x)].shape == x.shape:
                return given_back[id(x)]
            if isinstance(x, Tensor) and x.requires_grad and x.layout == torch.strided:
                return self._depending_on(trained, x, x.detach())
            return x

        return replaced(result, returned)

    def _make_real(self, tensors: Sequence[Tensor]) -> None:
        for x in map(modes.unwrapped, tensors):
            if type(x) is StandIn:
                with modes.unwatched():
                    become(x, self._value(x).clone())

    def _depending_on(self, operands: Sequence[Tensor], like: Tensor, value: Tensor | None) -> Tensor:
        total = self.call(torch.zeros, like.shape, dtype=like.dtype, device=self.call(getter("device"), like))
        for x in operands:
            term = x if x.shape == like.shape else self.call(Tensor.sum, x)
            total = self.call(Tensor.add, total, self.call(Tensor.to, term, like.dtype))
        if value is not None:
            self._outside[total._variable.value] = value
        return total

    def graph(self) -> tuple[Graph, dict[int, Tensor]]:
        """With the tensor for each of its inputs. What the forward returned must still be held."""
        tape = Closing(self.writer, for_real=False).tape
        graph, sources, *_ = stitch(tape, Links(tape).likely_backward())
        if len(graph.nodes) > MOST_NODES:
            raise _too_long()
        tensors = (self._wholes.get(id(real.tensor), real.tensor) for real in self.writer.reals.values())
        return graph, dict(zip(sources, tensors, strict=True)) | dict(graph.constants)

    def close(self) -> None:
        """After the copy of the model has gone. A stand-in that is still held, by a cache say, gets its values."""
        if any(variable.holder() is not None for variable in self.writer.variables):
            gc.collect()
        for variable in list(self.writer.variables):
            if (x := variable.holder()) is not None and type(x) is StandIn:
                self.has_guessed = False
                with contextlib.suppress(RuntimeError, IndexError):  # The example has been rejected for that.
                    value = self._value(x).clone()
                    if not self.has_guessed:
                        become(x, value)
        self.take_writer().release()


def _too_long() -> CantPlan:
    return CantPlan(f"runs more than {MOST_NODES:,} ops in a step, which is the limit for a search")
