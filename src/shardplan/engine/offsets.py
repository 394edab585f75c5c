"""An `EmbeddingBag`'s offsets count from the start of a rank's own ids, so they are wrong for the joined ids.

Labels can look just like offsets. So a tensor that looks so is only marked, and the error comes if it is used as such.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplan.eager.global_tensor import gather
from shardplan.engine.leaves import by_key, leaves
from shardplan.errors import ShardplanError

_MARK = "_may_be_local_offsets"


def looks_like_offsets(x: Tensor) -> bool:
    if x.ndim != 1 or x.dtype not in (torch.int32, torch.int64) or not len(x) or x.is_meta:
        return False
    return bool((x[0] == 0) & (x.diff() >= 0).all())


def mark_as_local(x: Tensor) -> Tensor:
    setattr(x, _MARK, True)
    return x


def may_be_local_offsets(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The marked tensors among a call's arguments."""
    return [x for _, x in leaves(by_key(args, kwargs)) if isinstance(x, Tensor) and hasattr(x, _MARK)]


def checking_offsets(args: Sequence[Any], kwargs: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """A context for the Python of a model's forward on these arguments. It does nothing unless one is marked."""
    marked = may_be_local_offsets(args, kwargs)
    return _OffsetsCheck(marked) if marked else contextlib.nullcontext()


class _OffsetsCheck(TorchFunctionMode):
    def __init__(self, marked: Sequence[Tensor]) -> None:
        self._marked = marked

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding_bag or function is torch.embedding_bag:
            offsets = args[2] if len(args) > 2 else kwargs.get("offsets")
            if offsets is not None:
                self._check(offsets)
        return function(*args, **kwargs)

    def _check(self, offsets: Tensor) -> None:
        # By value, as the forward may have cast them, or added or dropped the last one.
        values = offsets.tolist()
        for marked in self._marked:
            own = gather(marked).tolist()
            if own in (values, values[:-1]) or own[:-1] == values:
                raise ShardplanError(
                    "These offsets of an EmbeddingBag count from the start of each rank's own ids, so they are wrong "
                    "for the global batch. Join the bags' lengths, and take the offsets from those:\n"
                    "    ids, lengths = shardplan.join((ids, lengths))\n"
                    "    offsets = lengths.cumsum(0) - lengths"
                )
