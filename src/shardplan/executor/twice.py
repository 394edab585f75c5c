"""A backward that can be differentiated (`create_graph=True`): the tape is run again, op by op, under autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.capture.stitch import Backward
from shardplan.capture.tape import Entry, Tape, replay, run_entry
from shardplan.errors import ShardplanError
from shardplan.ir.graph import Node
from shardplan.ops.kernel import with_arguments
from shardplan.ops.registry import as_sequence, aten

Draws = Mapping[tuple[int, int], Sequence[Tensor]]


class _Flag:
    is_set = False


class _Diversion:
    """In a later backward, what reaches an output's second copy must go to the first, and pass the hooks there."""

    def __init__(self, own_backward: _Flag) -> None:
        self._own_backward = own_backward
        self.taken: Tensor | None = None

    def take(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or self._own_backward.is_set:
            return None
        self.taken = grad
        return torch.zeros_like(grad)


class _Divert(torch.autograd.Function):
    """On an operand of the call that makes the copy, so that its backward comes after the copy's."""

    @staticmethod
    def forward(ctx: Any, diversion: _Diversion, operand: Tensor, point: Tensor) -> Tensor:
        ctx.diversion = diversion
        ctx.set_materialize_grads(False)
        return operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, Tensor | None]:
        taken, ctx.diversion.taken = ctx.diversion.taken, None
        return None, grad, taken


class Twice:
    def __init__(self, tape: Tape, tensors: Sequence[Tensor], points: Mapping[int, Tensor], draws: Draws) -> None:
        """`points` are the outputs that the script holds, and `draws` what the planned forward's random ops gave."""
        self._tape, self._draws = tape, draws
        self._points = {tape.outputs[position].value: x for position, x in points.items()}
        self._own_backward = _Flag()
        # Through an alias, a source that was computed from another is a point of its own.
        self._values = {source.value: x.view_as(x) for source, x in zip(tape.sources, tensors, strict=True)}
        replay(tape.entries, self._values, {output.value for output in tape.outputs}, self._run)

    def _run(self, entry: Entry, operands: list[Tensor]) -> Sequence[Tensor]:
        held = [index for index, value in enumerate(entry.results) if value in self._points]
        diversions = {index: _Diversion(self._own_backward) for index in held}
        for index, diversion in diversions.items():
            slot = entry.traced.results[index].depends[0]
            operands[slot] = _Divert.apply(diversion, operands[slot], self._points[entry.first + index])
        results = run_entry(entry, operands) if entry.key is None else self._run_with_draws(entry, entry.key, operands)
        for index, diversion in diversions.items():
            results[index].register_hook(diversion.take)
        return results

    def _run_with_draws(self, entry: Entry, key: int, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        fragment = entry.traced.forward
        values = dict(enumerate(operands)) | dict(fragment.constants)
        for node in fragment.nodes:
            tensors = [values[value] for value in node.inputs]
            if node.draw is not None:
                results = _drawn_again(node, tensors, self._draws.get((key, node.draw[1])))
            else:
                is_view = node.call.op in (aten.view.default, aten._unsafe_view.default)
                results = as_sequence(with_arguments(aten.reshape if is_view else node.call.op, node.call)(*tensors))
            values.update(zip(node.outputs, (x for x in results if x is not None), strict=False))
        pairs = zip(fragment.outputs, entry.traced.results, strict=True)
        return [values[value] if result.meta.requires_grad else values[value].detach() for value, result in pairs]

    def gradients(self, which: Backward, tangents: Mapping[int, Tensor]) -> dict[int, Tensor]:
        outputs = [self._values[output.value] for output in self._tape.outputs]
        if which.wanted is None:
            sources = enumerate(self._tape.sources)
            ends = {at: self._values[source.value] for at, source in sources if source.meta.requires_grad}
        else:
            ends = {which.wanted: outputs[which.wanted]}
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._own_backward, "is_set", False)
            self._own_backward.is_set = True
            for at in which.stops - {which.wanted}:
                given = tangents.get(at)
                hook = outputs[at].register_hook(torch.zeros_like if given is None else lambda _, given=given: given)
                stack.enter_context(hook)
            starts = [outputs[at] for at in tangents]
            grads = torch.autograd.grad(
                starts, list(ends.values()), list(tangents.values()), create_graph=True, allow_unused=True
            )
        return {at: grad for at, grad in zip(ends, grads, strict=True) if grad is not None}


def _drawn_again(node: Node, operands: Sequence[Tensor], drawn: Sequence[Tensor] | None) -> Sequence[Tensor]:
    if drawn is None:  # Nothing used it.
        return as_sequence(with_arguments(node.call.op, node.call)(*operands))
    if node.call.op is aten.native_dropout.default:
        kept = 1 - node.call.args[1]
        return operands[0] * drawn[1] * (kept and 1 / kept), drawn[1]
    if any(word in str(node.call.op) for word in ("attention", "rrelu")):
        raise ShardplanError(
            f"{node.call.op} draws random numbers inside one kernel, so it can't be differentiated twice. Turn its "
            "dropout off, or run the forward under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    return drawn
