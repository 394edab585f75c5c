"""Ending a segment: which values Python still holds, and how their stand-ins become real tensors.

Tensors that share memory in one process must do so here. So of several that do, only the root is computed, and the
others are made again as views of it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardplan.capture.meta import meta_of
from shardplan.capture.stand_in import become
from shardplan.capture.tape import Output, Source, Tape
from shardplan.capture.variables import RealVariable, Variable
from shardplan.capture.writer import Writer
from shardplan.eager.global_tensor import GlobalTensor


class Closing:
    def __init__(self, writer: Writer, for_real: bool = True) -> None:
        """Unless it is `for_real`, it only works out the tape."""
        self._writer, self._for_real = writer, for_real
        self._alive = {variable: x for variable in writer.variables if (x := variable.holder()) is not None}
        self._reals: dict[Variable, Tensor] = {}
        self._outputs: dict[Variable, Output] = {}
        self._sources = list(writer.sources)
        self.tensors = [real.original() for real in writer.reals.values()]
        """For each source."""
        self.keys = list(writer.keys)
        for real in writer.reals.values():
            if real.version:
                self._outputs[real] = Output(real.value, real.meta, real.trained, real.position)
            else:
                self._reals[real] = real.tensor
        families: dict[Variable, list[Variable]] = {}
        for variable in self._alive:
            families.setdefault(variable.root or variable, []).append(variable)
        for root, members in families.items():
            self._add_family(root, members)
        self._variables = sorted(self._outputs, key=lambda variable: self._outputs[variable].value)
        outputs = tuple(self._outputs[variable] for variable in self._variables)
        self.tape = Tape(tuple(self._sources), tuple(writer.entries), outputs)

    def _add_family(self, root: Variable, members: list[Variable]) -> None:
        if root in self._reals:
            if self._for_real:
                for view in members:
                    self._add_view_of_source(view)
        elif len(members) == 1 and not isinstance(root, RealVariable):
            self._writer.refresh(only := members[0])
            self._outputs[only] = Output(only.value, only.meta, only.meta.requires_grad)
        else:
            self._outputs.setdefault(root, Output(root.value, root.meta, root.meta.requires_grad))
            for view in members:
                if view is not root and view.meta.requires_grad and view.version == root.version:
                    self._outputs[view] = Output(view.value, view.meta, True, is_view=True)

    def _add_view_of_source(self, view: Variable) -> None:
        """It can be made at once. Calls that read it then take it as a source, so that their gradient passes it."""
        x = self._real(view)
        if view.meta.requires_grad:
            layout = x.sbp if isinstance(x, GlobalTensor) else None
            self._sources.append(Source(view.value, meta_of(x), layout, None))
            self.tensors.append(x)

    def deliver(self, position: int, x: Tensor | None) -> Tensor:
        """Hand over an output, after all earlier ones; for a view, None. Gives the tensor that the forward holds."""
        variable = self._variables[position]
        if x is None:
            return self._real(variable)
        if isinstance(variable, RealVariable):
            with torch.set_grad_enabled(variable.trained):
                x = variable.tensor.copy_(x)
        elif variable in self._alive:
            x = become(self._alive[variable], x)
        self._reals[variable] = x
        return x

    def finish(self) -> list[Tensor]:
        """After all outputs: make the other views. Gives all that the stand-ins have become."""
        return [self._real(variable) for variable in self._alive]

    def _real(self, variable: Variable) -> Tensor:
        if variable not in self._reals:
            base = self._real(variable.parent)
            x = variable.view.of(base)
            x = x.view(x.shape) if x is base else x
            self._reals[variable] = become(self._alive[variable], x) if variable in self._alive else x
        return self._reals[variable]
