"""`x.data = plain` for a global `x`. Two tensors that are given one plain memory share a shard, and so stay equal."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from shardplan._torch import autograd
from shardplan.core.errors import ShardplanError
from shardplan.core.sbp import replicated
from shardplan.tensor.addresses import overlap, permutation
from shardplan.tensor.form import dense_form
from shardplan.tensor.global_tensor import GlobalTensor, shard_of, wrap


class _Adoption(NamedTuple):
    geometry: Tensor
    """The plain tensor's place in its storage, on the meta device, so that the memory is not kept alive."""
    version: int
    holder: ref[GlobalTensor]
    shard: ref[Tensor]

    def current_holder(self) -> GlobalTensor | None:
        holder = self.holder()
        return holder if holder is not None and holder._mirror is None and holder._local is self.shard() else None


_adoptions: WeakKeyDictionary[torch.UntypedStorage, list[_Adoption]] = WeakKeyDictionary()


def adopted(plain: Tensor, holder: GlobalTensor) -> GlobalTensor:
    """The global tensor whose memory `holder` is to share. It lies as `holder` does, unless another has `plain`."""
    geometry = torch.empty(0, dtype=plain.dtype, device="meta")
    geometry.set_(geometry.untyped_storage(), int(plain.storage_offset()), plain.shape, plain.stride())
    others = []
    for each in _adoptions.get(plain.untyped_storage(), ()):
        other = each.current_holder()
        if other is None or other is holder:
            continue
        others.append(each)
        if overlap(each.geometry, geometry):
            return _shared_with(other, each, plain, geometry)
    layout = holder.sbp if plain.shape == holder.shape else replicated(holder.mesh.ndim)
    local = shard_of(plain.detach(), layout, holder.mesh)
    own = _Adoption(geometry, autograd.version(plain), ref(holder), ref(local))
    _adoptions[plain.untyped_storage()] = [*others, own]
    return wrap(local, dense_form(plain.shape, plain, holder.mesh, layout))


def _shared_with(other: GlobalTensor, adoption: _Adoption, plain: Tensor, geometry: Tensor) -> GlobalTensor:
    dims = permutation(adoption.geometry, geometry)
    if dims is None:
        raise ShardplanError(
            "This tensor overlaps one that is the data of another GlobalTensor, and the two would come apart on the "
            "ranks. Assign a view of that GlobalTensor's data instead, or a clone."
        )
    view = other.detach().permute(dims)
    assert isinstance(view, GlobalTensor)
    if autograd.version(plain) != adoption.version:
        view.copy_(plain.detach())
    return view
