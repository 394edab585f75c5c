"""Running a `Sliced`: its program once for each turn, with that turn's kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.transfer import HALF, Transfer
from shardplan.host.memory import ceiling
from shardplan.interpreter.loop import Kernel, Loop
from shardplan.ir.graph import Call
from shardplan.kernels.matmul.op import add_product
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import P
from shardplan.ops.registry import aten
from shardplan.program.footprint import largest_in_turns, loop_bytes
from shardplan.program.instructions import Sliced


class Total:
    """A result of all turns. Terms in half precision are added in float32, as within one matmul."""

    def __init__(self) -> None:
        self._box: Tensor | None = None

    def add(self, transfer: Transfer, turn: int, part: Tensor) -> None:
        box, sbp = transfer.box(part), transfer.step.source[-1]
        if self._box is None:
            wide = torch.float32 if sbp is P and part.dtype in HALF else None
            self._box, self._transfer, self._dtype = transfer.new_box(box, wide), transfer, part.dtype
        elif sbp is P:
            self._box.add_(box)
            return
        transfer.place(self._box, turn).copy_(box)

    def add_made(self, transfer: Transfer, make: Callable[[], Tensor], add_to: Callable[[Tensor], object]) -> None:
        """A float32 term that nothing else holds. The first becomes the total, and the others are never made."""
        if self._box is None:
            self._box, self._transfer, self._dtype = transfer.box(make()).contiguous(), transfer, torch.float32
        else:
            add_to(transfer.result(self._box))

    def result(self) -> Tensor:
        assert self._box is not None
        box, self._box = self._box, None
        return self._transfer.result(box.to(self._dtype))


def collect(transfer: Transfer, turn: int, part: Tensor, total: Total) -> None:
    total.add(transfer, turn, part)


def add_term(
    call: Call, kernel: Kernel, is_turned: bool, transfer: Transfer, a: Tensor, b: Tensor, total: Total
) -> None:
    """For the result of `call`, or its transpose."""

    def turned(x: Tensor) -> Tensor:
        return x.t() if is_turned else x

    add = add_product if call.op is aten.mm.default else partial(_add_rows, padding=call.args[3])
    total.add_made(transfer, lambda: turned(kernel(a, b)), lambda so_far: add(turned(so_far), a, b))


def _add_rows(table: Tensor, grad: Tensor, ids: Tensor, padding: int) -> None:
    table.index_add_(
        0, ids.flatten(), grad.masked_fill((ids == padding)[..., None], 0).reshape(ids.numel(), table.shape[1])
    )


class Turns:
    """Under a memory limit, a turn reuses the pages of the last, as faulting them in again would take a third of it."""

    def __init__(
        self, action: Sliced, kernels: Sequence[Sequence[Kernel]], mesh: Mesh, most_resident: int | None
    ) -> None:
        """`kernels` has those of each turn. Freed memory is given back so that the process stays under `most_resident`.

        That is 0 or None if none need be.
        """
        names = {register: at for at, register in enumerate((*action.takes, *action.totals))}
        self._positions = [names[register] for register in action.body.inputs]
        self._loop, self._kernels, self._count = Loop(action.body, bool(most_resident)), kernels, len(action.totals)
        self._ceiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if most_resident:  # It is looked at between ops, so one more tensor may come on top.
            most = most_resident - largest_in_turns(action, mesh)
            self._ceiling = partial(ceiling.raised, loop_bytes(action, mesh, "cpu"), most)

    def __call__(self, *inputs: Any) -> Any:
        totals = [Total() for _ in range(self._count)]
        given = [*inputs, *totals]
        with self._ceiling():
            for kernels in self._kernels:
                self._loop.run(kernels, [given[at] for at in self._positions])
        results = [total.result() for total in totals]
        return results[0] if len(results) == 1 else results
