"""Which calls of CPU attention go to the kernel. For any call, a mask that is causal is noticed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan._torch import schema
from shardplan._torch.bindings import is_unwatched
from shardplan._torch.schema import Op
from shardplan.host import residence
from shardplan.host.processor import replaces_products, vector_lanes
from shardplan.kernels.library import cpu_kernels, is_plain_float32
from shardplan.ops.attention import CPU, CPU_BACKWARD
from shardplan.ops.registry import kernel_overrides, prepared_operands

_MASK_ROWS = 256
LEAST = 16, 1 << 15
"""Queries, and scores in all. With fewer, lanes idle or compiling does not pay."""
_MOST_FEATURES = 256
_SHORT = 1024
"""Up to so many keys, torch's blocks of 512 skip little of a causal mask, however fast MKL's products are."""
_verdicts = WeakIdKeyDictionary()
"""For a mask that can't change: what `_as_causal` gave, or None before it is asked."""


def attend(op: Op, *args: Any, **kwargs: Any) -> Any:
    named = schema.named_arguments(op, args, kwargs)
    query, mask = named["query"], named["attn_mask"]
    if is_unwatched(query):
        length = query.shape[-2]
        if (
            length >= _MASK_ROWS
            and type(mask) is Tensor
            and mask.shape[-2:] == (length,) * 2
            and not named["is_causal"]
        ):
            named = {**named, **_verdict(mask)}
            args, kwargs = schema.call_form(op, named)
        if _supports(named):
            return _run(op, named)
    return op(*args, **kwargs)


def _supports(named: Mapping[str, Any]) -> bool:
    query, key, mask = named["query"], named["key"], named["attn_mask"]
    if not (vector_lanes() and query.ndim == 4 == key.ndim and key.numel()) or named["dropout_p"]:
        return False
    (rows, heads, length, features), (_, shared, keys, _) = query.shape, key.shape
    fits = key.shape == named["value"].shape == (rows, shared, keys, features) and not heads % shared
    if mask is not None:
        sizes = zip(mask.shape[::-1], (keys, length, heads, rows), strict=False)
        fits &= mask.ndim in (2, 4) and mask.shape[-1] == keys and all(size in (1, full) for size, full in sizes)
    if "out" in named:
        fits &= named["out"].shape == named["grad_out"].shape == query.shape
        fits &= named["logsumexp"].shape == query.shape[:3] and 2 * rows * shared >= torch.get_num_threads()
    is_plain = all(is_plain_float32(x) for x in named.values() if isinstance(x, Tensor))
    pays = length >= LEAST[0] and rows * heads * length * keys >= LEAST[1] and (keys <= _SHORT or replaces_products())
    return fits and is_plain and pays and not features % 8 and features <= _MOST_FEATURES


def _run(op: Op, named: Mapping[str, Any]) -> Any:
    def by_rows(name: str) -> Tensor:
        return named[name] if named[name].stride(-1) == 1 else named[name].contiguous()

    cpu, has_mask = cpu_kernels("attention"), named["attn_mask"] is not None
    query, key, value = map(by_rows, ("query", "key", "value"))
    mask = by_rows("attn_mask").expand(*query.shape[:3], key.shape[2]) if has_mask else query
    shape = cpu.Shape(vector_lanes(), query.shape[3], bool(named["is_causal"]), has_mask)
    scale = query.shape[3] ** -0.5 if named["scale"] is None else named["scale"]
    if op is CPU_BACKWARD:
        return cpu.gradients(
            shape, scale, named["logsumexp"], query, key, value, mask, *map(by_rows, ("out", "grad_out"))
        )
    if residence.is_tight:  # Now, as a backward starts at the step's peak.
        cpu.backward.compile((shape,))
    return cpu.attend(shape, scale, query, key, value, mask)


def _unchanging(mask: Tensor) -> Tensor:
    """A program never writes over memory while a view of it is in use. So all layers can share one look at the mask."""
    _verdicts[view := mask.view(mask.shape)] = None
    return view


kernel_overrides.update({op: partial(attend, op) for op in (CPU, CPU_BACKWARD)})
prepared_operands.update({CPU: (3, _unchanging), CPU_BACKWARD: (6, _unchanging)})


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
