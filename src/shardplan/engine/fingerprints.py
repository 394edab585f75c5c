"""For each tensor that a segment reads, a number that is equal on ranks that mean the same tensor.

For a plain tensor it is a checksum, so ranks that hold different values find out. What a segment has computed is the
same on all ranks, and is known by where it came from.
"""

from __future__ import annotations

import ctypes
import zlib

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan._torch import autograd, modes
from shardplan.core.strides import memory_order
from shardplan.tensor.global_tensor import GlobalTensor

_known = WeakIdKeyDictionary()
"""For a plain tensor: its version, and its fingerprint then."""


def checksum(x: Tensor) -> int:
    """A CRC of the sums of runs of words: one read of the data notices a changed entry, or rows in another order."""
    x = modes.unwrapped(x)
    if isinstance(x, GlobalTensor) or x.layout != torch.strided or x.is_nested or x.is_meta or not x.numel():
        return 0
    dense = x.detach().resolve_conj().resolve_neg().permute(memory_order(x.shape, x.stride())).contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.int32 if dense.itemsize >= 4 else torch.uint8)
    if len(data) > 1 << 16:
        whole = len(data) // 256 * 256
        data = torch.cat([data[:whole].view(-1, 256).sum(1, dtype=torch.int32), data[whole:].int()])
    data = data.cpu()
    return zlib.crc32(ctypes.string_at(data.data_ptr(), data.nbytes))


def fingerprint(x: Tensor) -> int:
    if isinstance(x, GlobalTensor):
        return vars(x).get("_origin", 0)
    version, number = _known.get(x, (None, 0))
    if version != autograd.version(x) or x.is_inference() or not x.untyped_storage().resizable():
        set_fingerprint(x, number := checksum(x))
    return number


def set_fingerprint(x: Tensor, number: int) -> None:
    if isinstance(x, GlobalTensor):
        vars(x)["_origin"] = number
    else:
        _known[x] = autograd.version(x), number
