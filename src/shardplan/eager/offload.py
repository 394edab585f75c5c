"""Shards that a GPU reads and writes as its own, but whose memory is the host's.

CUDA maps page-locked memory at the same address for every device. So optimizers, checkpoints and any other op work on
such a shard unchanged, at the speed of the link to the host.
"""

from __future__ import annotations

import math
import weakref

import torch
from torch import Tensor

from shardplan._torch.subclass import storage_at
from shardplan.layout.shards import Shape
from shardplan.layout.strides import dense_strides

_models: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def empty_on_host(shape: Shape, order: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    held = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    result = torch.empty(0, dtype=dtype, device=device)
    storage = storage_at(held.data_ptr(), size, result.device)
    weakref.finalize(storage, _release, held, result.device).atexit = False
    return result.set_(storage, 0, shape, dense_strides(shape, order))


def _release(held: Tensor, device: torch.device) -> None:
    """The allocator does not know of the kernels that may still use it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_likes_on_host(shard: Tensor) -> None:
    """From now on, what is made like it, as an optimizer's state is, lies on the host."""
    _models.add(shard.untyped_storage())


def has_likes_on_host(shard: Tensor) -> bool:
    return bool(_models) and shard.untyped_storage() in _models
