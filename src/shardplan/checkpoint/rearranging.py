"""Applying a function of whole tensors to sources, without reading them.

The function runs on the meta device. Where it only cuts, joins and transposes, a shard of a result is read straight
from the sources. Any other result is computed whole when it is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplan._torch import autograd
from shardplan.checkpoint.pieces import runs_of
from shardplan.checkpoint.sources import Computed, Concatenation, Source, View

Function = Callable[[Sequence[Tensor]], Mapping[str, Tensor]]


def rearranged(function: Function, sources: Sequence[Source], dtypes: Sequence[torch.dtype]) -> dict[str, Source]:
    """The results of `function`, which is given each source in its one of `dtypes`."""

    def compute(name: str) -> Tensor:
        return function([x.part(runs_of(x.shape), dtype) for x, dtype in zip(sources, dtypes, strict=True)])[name]

    tracer = _Tracer()
    with torch.inference_mode(False), torch.no_grad():
        blanks = [torch.empty(x.shape, dtype=dtype, device="meta") for x, dtype in zip(sources, dtypes, strict=True)]
        for blank, source in zip(blanks, sources, strict=True):
            tracer.add(blank, source)
        with tracer:
            results = function(blanks)
    return {
        name: tracer.source_of(x) or Computed(tuple(x.shape), x.dtype, partial(compute, name))
        for name, x in results.items()
    }


class _Tracer(TorchFunctionMode):
    """It follows only the functions that copy, as a view's strides tell where it lies."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[torch.UntypedStorage, tuple[Tensor, Source, int]] = {}

    def add(self, x: Tensor, source: Source | None) -> None:
        """`x` must fill its storage."""
        if source is not None:
            self._known.setdefault(x.untyped_storage(), (x, source, autograd.version(x)))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.cat, torch.stack):
            self.add(result, self._joined(result, *args, **kwargs or {}))
        elif function is Tensor.contiguous:
            self.add(result, self.source_of(args[0]))
        return result

    def _joined(self, result: Tensor, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Source | None:
        dim, parts = dim % result.ndim, []
        for x in tensors:
            part = self.source_of(x.unsqueeze(dim) if x.ndim < result.ndim else x)
            if part is None or x.dtype != result.dtype or others:
                return None
            parts.append(part)
        return Concatenation(tuple(result.shape), result.dtype, parts, dim)

    def source_of(self, x: Tensor) -> Source | None:
        """None unless `x` is a box inside a known tensor that has not been written to."""
        if x.untyped_storage() not in self._known or not x.numel():
            return None
        base, source, version = self._known[x.untyped_storage()]
        if x.dtype != base.dtype or autograd.version(base) != version:
            return None
        by_stride = {base.stride(dim): dim for dim in range(base.ndim) if base.size(dim) > 1}
        starts, offset = [0] * base.ndim, int(x.storage_offset())
        for stride in sorted(by_stride, reverse=True):
            starts[by_stride[stride]], offset = divmod(offset, stride)
        dims = []
        for size, stride in zip(x.shape, x.stride(), strict=True):
            dim = by_stride.pop(stride, None) if size > 1 else None
            if size > 1 and (dim is None or starts[dim] + size > base.size(dim)):
                return None
            dims.append(dim)
        return View(tuple(x.shape), x.dtype, source, tuple(starts), tuple(dims))
