"""Fused attention for a rank's share of the queries, against all keys.

A causal kernel counts positions from 0. So each run of queries meets the keys before it with no mask, and its own keys
causally, and the two results are merged by their logsumexps, as in ring attention (Liu, Zaharia and Abbeel, 2023).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplan._torch.schema import Op
from shardplan.ops.kernel import Shard
from shardplan.ops.notation import Named, call_with, tensor_argument_names
from shardplan.ops.registry import aten

_MULTIPLE = 32
"""The memory-efficient kernel pads its logsumexp to that."""
_PER_QUERY = ("query", "out", "logsumexp", "grad_out", "grad_out_")
_PADDED = (aten._scaled_dot_product_efficient_attention_backward.default,)


def attend_some(op: Op, named: Named, shard: Shard, tensors: Sequence[Any], blocks: int) -> Any:
    """Of each of `blocks` equal blocks of the queries, this rank has the same run."""
    given = dict(zip(tensor_argument_names(op), tensors, strict=True))
    if not named["is_causal"]:
        return _call(op, named, given, False)
    parts = _parts(given, shard, blocks)
    return _backward(op, named, given, parts) if "out" in named else _forward(op, named, given, parts)


def _call(op: Op, named: Named, given: dict[str, Any], is_causal: bool) -> list[Any]:
    queries = given["query"].shape[2]
    if "out" in given:
        padding = -queries % _MULTIPLE if op in _PADDED else 0
        logsumexp = F.pad(given["logsumexp"], (0, padding), value=torch.inf) if padding else given["logsumexp"]
        given = {**given, "logsumexp": logsumexp.contiguous()}
    sizes = {name: size for name, size in (("max_q", queries), ("max_k", given["key"].shape[2])) if name in named}
    results = list(call_with(op, named, list(given.values()), is_causal=is_causal, **sizes))
    if "out" not in given:
        results[1] = results[1][:, :, :queries]
    return results


_Part = tuple[slice, slice, bool]
"""Local queries, the keys that they meet, and whether causally."""


def _parts(given: dict[str, Any], shard: Shard, blocks: int) -> Iterator[list[_Part]]:
    width, block = shard.sizes.q, given["key"].shape[2] // blocks
    for number in range(blocks):
        own, start = slice(number * width, (number + 1) * width), number * block + shard.start("q")
        yield [(own, slice(start, start + width), True), *[(own, slice(start), False)] * bool(start)]


def _narrowed(given: dict[str, Any], queries: slice, keys: slice) -> dict[str, Any]:
    spans = dict.fromkeys(_PER_QUERY, queries) | {"key": keys, "value": keys}
    return {name: x[:, :, spans[name]] if name in spans else x for name, x in given.items()}


def _forward(op: Op, named: Named, given: dict[str, Any], runs: Iterator[list[_Part]]) -> list[Any]:
    query = given["query"]
    out, logs = query.new_empty(*query.transpose(1, 2).shape[:3], given["value"].shape[3]).transpose(1, 2), []
    for parts in runs:
        results = [_call(op, named, _narrowed(given, queries, keys), causal) for queries, keys, causal in parts]
        logs.append(total := torch.stack([each[1] for each in results]).logsumexp(0))
        shares = ((each[1] - total).exp().view(*total.shape[:3], 1) for each in results)
        out[:, :, parts[0][0]] = sum(each[0] * share for each, share in zip(results, shares, strict=True))
    return [out, torch.cat(logs, 2), *results[0][2:]]


def _backward(op: Op, named: Named, given: dict[str, Any], runs: Iterator[list[_Part]]) -> list[Any]:
    """With the merged result and logsumexp, the kernel gives each part's exact share of the gradients."""
    operands: list[Tensor] = [given[name] for name in ("query", "key", "value")]
    totals = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in operands]
    for queries, keys, causal in (part for parts in runs for part in parts):
        results = _call(op, named, _narrowed(given, queries, keys), causal)
        for total, span, term in zip(totals, (queries, keys, keys), results, strict=False):
            if term is not None:
                total[:, :, span] += term
    return [*(total.to(x.dtype) for total, x in zip(totals, operands, strict=True)), *results[3:]]
