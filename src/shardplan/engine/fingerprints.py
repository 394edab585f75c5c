"""For each tensor that a segment reads, a number that is equal on ranks that mean the same tensor.

For a plain tensor it is a checksum, so ranks that hold different values find out. What a segment has computed is the
same on all ranks, and is known by where it came from.
"""

from __future__ import annotations

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan._torch import autograd
from shardplan.comm.checksums import checksum
from shardplan.eager.global_tensor import GlobalTensor

_known = WeakIdKeyDictionary()
"""For a plain tensor: its version, and its fingerprint then."""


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
