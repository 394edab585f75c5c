"""CPU attention that skips the future: it notices a causal mask, and takes long causal sequences in bands of queries.

A band meets only the keys up to its last query, in a few large products. torch's kernel makes many small ones, in
blocks of 512 keys, of which a causal mask hides more.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan._torch import schema
from shardplan._torch.bindings import is_unwatched
from shardplan._torch.schema import Op
from shardplan.host.processor import replaces_products
from shardplan.kernels.matmul.op import matmul, product, supports
from shardplan.ops.attention import CPU, CPU_BACKWARD
from shardplan.ops.registry import kernel_overrides, prepared_operands

_SAVED = "query", "key", "value", "out", "logsumexp", "grad_out"
_MASK_ROWS = 256
BAND, LEAST_LENGTH = 128, 512
_SCORES = 1 << 19
"""Heads are taken together until a band has so many scores."""
_verdicts = WeakIdKeyDictionary()
"""For a mask that can't change: what `_as_causal` gave, or None before it is asked."""


def attend(op: Op, *args: Any, **kwargs: Any) -> Any:
    named = schema.named_arguments(op, args, kwargs)
    query, mask = named["query"], named["attn_mask"]
    if is_unwatched(query) and (length := query.shape[-2]) >= _MASK_ROWS:
        if type(mask) is Tensor and mask.shape[-2:] == (length, length) and not named["is_causal"]:
            named = {**named, **_verdict(mask)}
            args, kwargs = schema.call_form(op, named)
        if _supports_bands(named):
            scale = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
            if op is CPU:
                return _forward(query, named["key"], named["value"], scale)
            return _backward(*(named[name] for name in _SAVED), scale=scale)
    return op(*args, **kwargs)


def _unchanging(mask: Tensor) -> Tensor:
    """A program never writes over memory while a view of it is in use. So all layers can share one look at the mask."""
    _verdicts[view := mask.view(mask.shape)] = None
    return view


kernel_overrides.update({op: partial(attend, op) for op in (CPU, CPU_BACKWARD)})
prepared_operands.update({CPU: (3, _unchanging), CPU_BACKWARD: (len(_SAVED), _unchanging)})


def _verdict(mask: Tensor) -> dict[str, Any]:
    if mask not in _verdicts:
        return _as_causal(mask)
    if _verdicts[mask] is None:
        _verdicts[mask] = _as_causal(mask)
    return _verdicts[mask]


def _as_causal(mask: Tensor) -> dict[str, Any]:
    """The arguments that say that a mask is causal, if it is. Models pass one for padded rows, or in any case."""
    # In bands of rows: all but a square on the diagonal is then a rectangle, which a reduction reads in one pass.
    causal, only, length = _future(mask, _MASK_ROWS), True, mask.shape[-1]
    for at, rows in zip(range(0, length, _MASK_ROWS), mask.split(_MASK_ROWS, -2), strict=True):
        past, now, future = rows.tensor_split([at, at + _MASK_ROWS], -1)
        due = causal[: length - at, : length - at]
        only = only and torch.equal(now, due.expand_as(now)) and _is_all(past, 0)
        if not ((only or torch.equal(now + due, now)) and _is_all(future, -torch.inf)):
            return {}
    return {"is_causal": True, "attn_mask": None} if only else {"is_causal": True}


def _future(like: Tensor, size: int) -> Tensor:
    return like.new_full((size, size), -torch.inf).triu_(1)


def _is_all(x: Tensor, value: float) -> bool:
    return not x.numel() or bool(x.amax() == value and (value == -torch.inf or x.amin() == value))


def enabled() -> bool:
    """With more threads, torch's kernel has the better split: a head for each."""
    return replaces_products() and torch.get_num_threads() == 1


def _supports_bands(named: Mapping[str, Any]) -> bool:
    query, key, value = named["query"], named["key"], named["value"]
    causal = named["is_causal"] and named["attn_mask"] is None and not named["dropout_p"]
    alike = key.shape == value.shape and all(query.shape[dim] == key.shape[dim] for dim in (0, 2, 3))
    plain = query.dtype == key.dtype == value.dtype == torch.float32 and query.numel() and key.numel()
    return (
        causal
        and alike
        and plain
        and query.shape[2] >= LEAST_LENGTH
        and not query.shape[1] % key.shape[1]
        and enabled()
    )


def _groups(queries: list[Tensor], keys: list[Tensor]) -> Iterator[list[Tensor]]:
    """Some heads of one row of the batch: of tensors that have the queries' heads, and of those that have the keys'."""
    rows, heads, length, _ = keys[0].shape
    repeats, step = queries[0].shape[1] // heads, max(1, _SCORES // (BAND * length))
    for row in range(rows):
        for first in range(0, heads, step):
            for repeat in range(repeats):
                own = [x[row, repeat::repeats] for x in queries] + [x[row] for x in keys]
                yield [x[first : first + step] for x in own]


def _bands(query: Tensor, key: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Each band's queries, and their scores."""
    length, future, scaled = query.shape[1], _future(query, BAND), query * scale
    for start in range(0, length, BAND):
        band = slice(start, end := min(start + BAND, length))
        scores = matmul(scaled[:, band], key[:, :end].mT)
        now = scores[..., start:]
        torch.add(now.tril(), future[: end - start, : end - start], out=now)
        yield band, scores


def _exp_(x: Tensor) -> Tensor:
    """torch's `exp` is MKL's, which is several times slower here."""
    return x.mul_(1 / math.log(2)).exp2_()


def _forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    rows, heads, length, _ = query.shape
    result, logsumexp = torch.empty_like(query), query.new_empty(rows, length, heads).mT
    for q, out, log, k, v in _groups([query, result, logsumexp[..., None]], [key, value]):
        for band, scores in _bands(q, k, scale):
            # Like torch, give zeros for a query whose scores are all −∞.
            top = scores.amax(2, keepdim=True).nan_to_num_(torch.nan, torch.inf, 0)
            total = _exp_(scores.sub_(top)).sum(2, keepdim=True).clamp_min_(1)
            torch.div(matmul(scores, v[:, : band.stop]), total, out=out[:, band])
            torch.add(total.log(), top, out=log[:, band])
    return result, logsumexp


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if supports(a, b, 3):
        product(a, b, total, total)
    else:
        for each in zip(total, a, b, strict=True):
            Tensor.addmm_(*each)


def _backward(*tensors: Tensor, scale: float) -> tuple[Tensor, ...]:
    query, key, value, result, logsumexp, grad = tensors
    grads = [x.new_zeros(x.transpose(1, 2).shape).transpose(1, 2) for x in (query, key, value)]
    per_query = [query, result, logsumexp[..., None], grad, grads[0]]
    for q, out, log, d_out, d_q, k, v, d_k, d_v in _groups(per_query, [key, value, *grads[1:]]):
        means = (out * d_out).sum(2, keepdim=True)
        for band, scores in _bands(q, k, scale):
            chances, past = _exp_(scores.sub_(log[:, band])), slice(band.stop)
            _add_product(d_v[:, past], chances.mT, d_out[:, band])
            d_scores = matmul(d_out[:, band], v[:, past].mT).sub_(means[:, band]).mul_(chances)
            _add_product(d_q[:, band], d_scores, k[:, past])
            _add_product(d_k[:, past], d_scores.mT, q[:, band])
    return grads[0].mul_(scale), grads[1].mul_(scale), grads[2]
