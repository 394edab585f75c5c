"""`x.data = plain` for a global `x`. Two tensors that are given one plain memory share a shard, and so stay equal."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from shardplan._torch import autograd
from shardplan.eager.addresses import overlap, permutation
from shardplan.errors import ShardplanError


class _Adoption(NamedTuple):
    geometry: Tensor
    """The plain tensor's place in its storage, on the meta device, so that the memory is not kept alive."""
    version: int
    holder: ref[Any]
    shard: ref[Tensor]


_adoptions: WeakKeyDictionary[torch.UntypedStorage, list[_Adoption]] = WeakKeyDictionary()


def note(plain: Tensor, holder: Tensor, shard: Tensor) -> None:
    """`holder` is about to take `shard`, which has its part of `plain`."""
    own = _Adoption(_geometry(plain), autograd.version(plain), ref(holder), ref(shard))
    _adoptions[plain.untyped_storage()] = [*(each for each, _ in _others(plain, holder)), own]


def view_of_holder(plain: Tensor, holder: Tensor) -> Any:
    """If another global tensor than `holder` has been given the entries of `plain`: its view that stands for them."""
    geometry = _geometry(plain)
    for adoption, other in _others(plain, holder):
        if overlap(adoption.geometry, geometry):
            dims = permutation(adoption.geometry, geometry)
            if dims is None:
                raise ShardplanError(
                    "This tensor overlaps one that is the data of another GlobalTensor, and the two would come apart "
                    "on the ranks. Assign a view of that GlobalTensor's data instead, or a clone."
                )
            view = other.detach().permute(dims)
            if autograd.version(plain) != adoption.version:
                view.copy_(plain.detach())
            return view
    return None


def _others(plain: Tensor, holder: Tensor) -> list[tuple[_Adoption, Any]]:
    """The other global tensors that still have the shard that they got from this memory."""
    found = []
    for each in _adoptions.get(plain.untyped_storage(), ()):
        other = each.holder()
        if other is not None and other is not holder and other._alias is None and other._local is each.shard():
            found.append((each, other))
    return found


def _geometry(plain: Tensor) -> Tensor:
    geometry = torch.empty(0, dtype=plain.dtype, device="meta")
    return geometry.set_(geometry.untyped_storage(), int(plain.storage_offset()), plain.shape, plain.stride())
