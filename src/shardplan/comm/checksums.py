"""Checksums of tensors, by which ranks compare values without sending them."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from shardplan._torch.subclass import has_values

_ROW = 1021
"""Words of 8 bytes. A prime, so that these rows don't line up with a tensor's own."""
_FOLDED_ABOVE = {"cpu": 1 << 16, "cuda": 1 << 20}
"""Bytes. On a GPU, a small tensor is copied in less time than it takes to launch the sums."""


def checksum(x: Tensor) -> int:
    """A hash of the bits of a plain tensor's entries, in their logical order. It is 0 if there are none to read."""
    return start_checksum(x)()


def is_late(x: Tensor) -> bool:
    """Whether its checksum is there only when the device has done all that came before."""
    return x.is_cuda


def start_checksum(x: Tensor) -> Callable[[], int]:
    """Of the values that `x` has now. Only the call of the result waits for a GPU, and for none of its later work."""
    if not has_values(x) or not x.numel():
        return lambda: 0
    if x.layout != torch.strided:
        entries = x.detach().to_sparse_coo().coalesce()
        indices, values = start_checksum(entries.indices()), start_checksum(entries.values())
        return lambda: indices() ^ values()
    if not x.is_contiguous() or x.is_conj() or x.is_neg():
        unexpanded = tuple(slice(None if stride else 1) for stride in x.stride())
        x = x.detach()[unexpanded].resolve_conj().resolve_neg().contiguous()
    x = _folded(x.detach()) if x.nbytes > _FOLDED_ABOVE["cuda" if x.is_cuda else "cpu"] else x
    if not x.is_cuda:
        number = _crc(x.cpu())
        return lambda: number
    copy, copied = x.detach().to("cpu", non_blocking=True), torch.cuda.current_stream(x.device).record_event()

    def finish() -> int:
        if not copied.query():
            copied.synchronize()
        return _crc(copy)

    return finish


def _crc(x: Tensor) -> int:
    return zlib.crc32((ctypes.c_char * x.nbytes).from_address(x.data_ptr()))


def _folded(x: Tensor) -> Tensor:
    """Sums of a contiguous tensor's words by rows and by columns, which run at the speed of memory, on any device.

    A word that changes, or two that change places, change the sum of a row or of a column.
    """
    data = x.as_strided((x.numel(),), (1,)).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _ROW)
    table = data[:whole].view(torch.int64).view(-1, _ROW)
    return torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), data[whole:]])
