"""The op that stands in a graph for a layout that the forward sets by hand. It copies its operand."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardplan.ir.graph import Call
from shardplan.layout.rule import Rule
from shardplan.layout.sbp import parse_layout
from shardplan.layout.signatures import Signature
from shardplan.ops.registry import rule
from shardplan.ops.samples import sample


@torch.library.custom_op("shardplan_graph::pin", mutates_args=())
def _pin(x: Tensor, layout: str, plain: bool) -> Tensor:
    """With `plain`, the result is handed over as a plain tensor. An empty `layout` leaves the choice to the plan."""
    return x.clone(memory_format=torch.contiguous_format)


@_pin.register_fake
def _fake(x: Tensor, layout: str, plain: bool) -> Tensor:
    return x.new_empty(x.shape)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad, None, None


_pin.register_autograd(_backward)
PIN = torch.ops.shardplan_graph.pin.default


@rule(PIN, samples=[sample((3, 4), "", False)])
def pin() -> Rule:
    return Rule("... -> ...", split="...", linear_in=[{0}])


def pinned_signature(call: Call) -> Signature | None:
    """The only signature that `call` may take, if it is a pin."""
    if call.op is not PIN or not call.args[1]:
        return None
    layout = parse_layout(call.args[1])
    return Signature((None,) * len(layout), (layout,), (layout,))
