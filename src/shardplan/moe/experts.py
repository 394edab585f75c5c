"""Dispatch, experts and combine as one op, whose operands and results have static shapes.

What the backward reuses has sizes that depend on the routing, so it can't be a result. It hangs on a ticket instead: a
scalar result that is B under every signature, and so is never converted. It is only a cache. A backward that finds
none, or one from another signature, computes it again, which keeps every pair of signatures right.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan.errors import ShardplanError
from shardplan.kernels.library import define
from shardplan.layout.rule import LocalSizes
from shardplan.moe.dispatch import TokenDispatch
from shardplan.moe.gates import Gate, gate_of
from shardplan.moe.grouped import blocks
from shardplan.ops.kernel import Shard

_UNEVENNESS = 0.1
"""How much more than its share the busiest of two ranks is assumed to get. Only the data could tell."""
_FEW_ROWS = 64
PASSES_OF_AN_EXPERT = 6
"""The backward of one expert holds so many tensors of its inner width."""


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its routes of weight × expert(token). An id that names no expert is skipped.

    `x` is [tokens, d], `ids` and `weights` are [tokens, k], and `down` is [experts, d, h]. `up` is [experts, h, d]; or
    [experts, 2h, d], and then the activation of the first half multiplies the second. A bias has a row for each expert.
    """
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x, up, down = (each.to(torch.get_autocast_dtype(x.device.type)) for each in (x, up, down))
    bias = up_bias if up_bias is None else up_bias.to(x.dtype)
    keep = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, weights, up, down, bias)
    )
    result = EXPERTS(x, ids, weights, up, down, bias, activation, keep)[0]
    if down_bias is None:
        return result
    is_expert = (ids >= 0) & (ids < len(down))
    shares = weights.new_zeros(len(x), len(down)).scatter_add(1, (ids * is_expert).long(), weights * is_expert)
    return result + shares.to(x.dtype) @ down_bias.to(x.dtype)


class _Kept(NamedTuple):
    choices: object
    routes: TokenDispatch
    rows: Tensor | None
    """Only if they came from other ranks."""
    scales: Tensor
    hidden: list[Tensor]
    """For each block, the result of the first matmul."""


_tickets: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def _routes(shard: Shard | None, ids: Tensor, up: Tensor) -> TokenDispatch:
    return TokenDispatch(ids, shard.whole("e") if shard else len(up), shard)


def expected_rows(local: LocalSizes, tokens: int, experts: int) -> float:
    """That the busiest rank's experts get."""
    even = local.t * local.k * (tokens / max(local.r, 1)) * local.e / experts
    return min(tokens * local.k, even * (1 + _UNEVENNESS * math.sqrt(math.log2(experts / local.e))))


def busiest_expert(local: LocalSizes, rows: float) -> float:
    """The rows that it is expected to get, of a rank's."""
    return min(rows, 2 * rows / local.e)


def _rounds(shard: Shard | None, routes: TokenDispatch) -> int:
    """Under a memory limit, tokens that crowd onto few experts go in so many rounds, and nothing is kept of them."""
    if shard is None or not shard.is_limited or not shard.largest.e:
        return 1
    local, rows = shard.largest, expected_rows(shard.largest, shard.whole("t"), shard.whole("e"))
    sizes = 2 * (local.d + local.h), PASSES_OF_AN_EXPERT * local.h
    got, counted = (np.dot(each, sizes) for each in (routes.busiest, (rows + _FEW_ROWS, busiest_expert(local, rows))))
    return math.ceil(got / max(counted, 1))


def forward(
    shard: Shard | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    activation: str,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    routes, gate = _routes(shard, ids, up), gate_of(activation, down.shape[2])
    if (rounds := _rounds(shard, routes)) > 1:
        result = torch.empty_like(x)
        for part in (slice(first, None, rounds) for first in range(rounds)):
            own = _routes(shard, ids[part], up)
            result[part] = _forward(shard, own, gate, x[part], weights[part], up, down, bias, False)[0]
        return result, x.new_zeros((), dtype=torch.uint8)
    return _forward(shard, routes, gate, x, weights, up, down, bias, keep)


def _forward(
    shard: Shard | None,
    routes: TokenDispatch,
    gate: Gate,
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    rows, scales, kept = routes.dispatch(x), routes.dispatch_each(weights), []
    out = torch.empty_like(rows) if keep and routes.travels else rows
    for block in blocks(routes.counts, up, down):
        hidden = block.plus(block.times(rows[block.rows], up.mT), bias)
        block.times(gate.forward(hidden).mul_(scales[block.rows]), down.mT, out[block.rows])
        if keep:
            kept.append(hidden)
    ticket = x.new_zeros((), dtype=torch.uint8)
    if keep:
        travelled = rows if routes.travels else None
        _tickets[ticket.untyped_storage()] = _Kept(shard and shard.signature_key, routes, travelled, scales, kept)
    return routes.combine(out), ticket


def backward(
    shard: Shard | None,
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    ticket: Tensor,
    activation: str,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    kept = _tickets.get(ticket.untyped_storage())
    if kept and kept.choices != (shard and shard.signature_key):
        kept = None
    routes, gate = kept.routes if kept else _routes(shard, ids, up), gate_of(activation, down.shape[2])
    if kept or (rounds := _rounds(shard, routes)) <= 1:
        return _backward(kept or _afresh(routes, weights), gate, grad, x, up, down, bias, output_mask)
    operands = x, weights, up, down, bias
    totals = [
        torch.zeros_like(y) if on and y is not None else None for y, on in zip(operands, output_mask, strict=True)
    ]
    for part in (slice(first, None, rounds) for first in range(rounds)):
        own = _afresh(_routes(shard, ids[part], up), weights[part])
        terms = _backward(own, gate, grad[part], x[part], up, down, bias, output_mask)
        for total, term, place in zip(totals, terms, [part] * 2 + [slice(None)] * 3, strict=True):
            if total is not None and term is not None:
                total[place] += term
        del terms
    return tuple(totals)


def _afresh(routes: TokenDispatch, weights: Tensor) -> _Kept:
    return _Kept(None, routes, None, routes.dispatch_each(weights), [])


def _backward(
    kept: _Kept,
    gate: Gate,
    grad: Tensor,
    x: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    routes = kept.routes
    rows = routes.dispatch(x) if kept.rows is None else kept.rows
    grads, scale_grads = routes.dispatch(grad), torch.empty_like(kept.scales)
    up_grad, down_grad = (
        w.new_empty(w.shape) if on and not len(w) else None for w, on in zip((up, down), output_mask[2:4], strict=True)
    )
    bias_grad = up.new_zeros(up.shape[:2]) if output_mask[4] else None
    for index, block in enumerate(blocks(routes.counts, up, down)):
        inputs, outer, scales = rows[block.rows], grads[block.rows], kept.scales[block.rows]
        hidden = kept.hidden[index] if kept.hidden else block.plus(block.times(inputs, up.mT), bias)
        (active, derive), inner = gate.again(hidden), block.times(outer, down)
        if output_mask[1]:
            torch.sum(inner * active, 1, keepdim=True, dtype=scales.dtype, out=scale_grads[block.rows])
        if output_mask[3]:
            down_grad = block.outer(outer, active.mul_(scales), down_grad, len(down))
        hidden_grad = derive(inner.mul_(scales))
        if bias_grad is not None and hidden_grad.numel():
            bias_grad[block.experts] = block.sums(hidden_grad)
        if output_mask[2]:
            up_grad = block.outer(hidden_grad, inputs, up_grad, len(up))
        if output_mask[0]:
            block.times(hidden_grad, up, outer)
    return (
        routes.combine(grads) if output_mask[0] else None,
        routes.combine_each(scale_grads) if output_mask[1] else None,
        up_grad,
        down_grad,
        bias_grad,
    )


def _fake_forward(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    if not x.dtype == up.dtype == down.dtype or (x.shape[0], x.shape[1]) != (ids.shape[0], up.shape[2]):
        raise ShardplanError(f"Tokens of {tuple(x.shape)} {x.dtype} don't fit experts of {tuple(up.shape)} {up.dtype}.")
    return x.new_empty(x.shape), x.new_empty((), dtype=torch.uint8)


def _fake_backward(grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, *rest: Any) -> Any:
    operands = x, weights, up, down, rest[0]
    return tuple(t.new_empty(t.shape) if on else None for t, on in zip(operands, rest[-1], strict=True))


_OPERANDS = "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? bias"
EXPERTS = define(
    f"experts({_OPERANDS}, str activation, bool keep) -> (Tensor, Tensor)",
    partial(forward, None),
    _fake_forward,
    differentiable=True,
)
EXPERTS_BACKWARD = define(
    f"experts_backward(Tensor grad, {_OPERANDS}, Tensor ticket, str activation, bool[5] output_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    partial(backward, None),
    _fake_backward,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.activation = inputs[6]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6], output[1])


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> Any:
    if torch.is_grad_enabled():
        raise ShardplanError("Experts can't be differentiated twice. Take the gradient without create_graph=True.")
    if grad is None:
        return (None,) * 8
    wanted = [ctx.needs_input_grad[position] for position in (0, 2, 3, 4, 5)]
    x, weights, up, down, bias = EXPERTS_BACKWARD(grad, *ctx.saved_tensors, ctx.activation, wanted)
    return x, None, weights, up, down, bias, None, None


torch.library.register_autograd(EXPERTS, _differentiate, setup_context=_save)
