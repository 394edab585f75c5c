"""Keeping views and their bases in step.

Most views of a global tensor are views of its shard. One that needs another layout, such as a row of a tensor that is
split by rows, is a view of a converted copy: a mirror. A mirror is refreshed when its source has been written to, and
what is written to it goes back to the source.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from shardplan.comm.kept_terms import keepers
from shardplan.core.sbp import Layout, P, replicated
from shardplan.tensor import loans
from shardplan.tensor.form import dense_form
from shardplan.tensor.global_tensor import GlobalTensor, copy_as, shard_of, wrap, wrap_view


class Mirror:
    def __init__(self, source: GlobalTensor, layout: Layout, involution: Callable[[Tensor], object] | None) -> None:
        # An alias, outside autograd: the graph of `source` may come to hold views of this mirror.
        self._source = wrap_view(source._local, source._form, source)
        self._memory = source._local
        self._involution = involution
        self.copy = copy_as(source, layout)
        if involution:
            involution(self.copy._local)
        self._seen = self._source_writes()

    def _source_writes(self) -> int:
        return self._source._writes[0] + loans.writes(self._memory)  # type: ignore[index]

    def refresh(self) -> None:
        if self._seen != self._source_writes():
            self.copy._local.copy_(shard_of(self._source, self.copy.sbp, self.copy.mesh))
            if self._involution:
                self._involution(self.copy._local)
            self._seen = self._source_writes()

    def write_back(self) -> None:
        value = self.copy
        if self._involution:
            value = copy_as(value, value.sbp)
            self._involution(value._local)
        assign(self._source, value)
        self._seen = self._source_writes()


def mirror(source: GlobalTensor, layout: Layout, involution: Callable[[Tensor], object] | None = None) -> GlobalTensor:
    """An alias of `source` under `layout`, with a contiguous shard. An in-place `involution` is applied to it."""
    link = Mirror(source, layout, involution)
    alias = wrap_view(link.copy._local, link.copy._form, source)
    vars(alias).pop("_local", None)
    vars(alias).update(_mirror=link, _mirrored=link.copy._local)
    return alias


def written(tensor: GlobalTensor) -> None:
    """To be called after each change to a shard in place."""
    if tensor._mirror is not None:
        tensor._mirror.write_back()
    elif tensor._writes is not None:
        tensor._writes[0] += 1


def assign(target: Tensor, value: Tensor) -> Tensor:
    """`target.copy_(value)`, for equal shapes and a global tensor on either side."""
    if isinstance(target, GlobalTensor):
        if P in target.sbp and getattr(value, "sbp", None) != target.sbp:
            for keeper in keepers:
                keeper.notice_overwriting(target._local)
        target._local.copy_(shard_of(value, target.sbp, target.mesh))
        written(target)
    else:
        assert isinstance(value, GlobalTensor)
        target.copy_(shard_of(value, replicated(value.mesh.ndim), value.mesh))
    return target


def assign_shard(target: GlobalTensor, local: Tensor, layout: Layout) -> None:
    """`assign`, from this rank's shard of the value under `layout`."""
    assign(target, wrap(local, dense_form(target.shape, local, target.mesh, layout)))
