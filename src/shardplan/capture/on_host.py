"""Integers on a GPU that follow from sizes alone, such as positions. To read them there would wait for the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._torch.fake import DispatchMode
from shardplan.capture.tape import Entry, needed_for, replay

_MOST_ENTRIES = 1 << 18
"""Of a tensor."""
_LAST_CALLS = 1 << 10
"""Only so many are searched, so that a loop that looks at each step's values stays linear."""


def computed_on_host(entries: Sequence[Entry], wanted: int) -> Tensor | None:
    """The value on the CPU, if it is made from nothing by small and exact ops."""
    needed, made = needed_for(entries[-_LAST_CALLS:], [wanted], ()), set[int]()
    for entry in needed:
        metas = [result.meta for result in entry.traced.results]
        is_exact = not any(meta.dtype.is_floating_point or meta.dtype.is_complex for meta in metas)
        is_small = all(meta.spec.numel <= _MOST_ENTRIES for meta in metas)
        if entry.key is not None or not (is_exact and is_small and made.issuperset(entry.operands)):
            return None
        made.update(entry.results)
    tensors: dict[int, Tensor] = {}
    with _OnCpu():
        replay(needed, tensors, {wanted})
    return tensors.get(wanted)


class _OnCpu(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return op(*args, **{**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs)
