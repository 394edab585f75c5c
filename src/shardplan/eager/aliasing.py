"""Keeping views and their bases in step.

Most views of a global tensor are views of its shard. One that needs another layout, such as a row of a tensor that is
split by rows, is a view of a converted copy: a converted alias. That is refreshed when its source has been written
to, and what is written to it goes back to the source.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from shardplan.eager import loans
from shardplan.eager.global_tensor import GlobalTensor, copy_as, shard_of, whole_of, wrap, wrap_view
from shardplan.eager.meta import dense_meta
from shardplan.layout.sbp import Layout, P


class ConvertedAlias:
    def __init__(self, source: GlobalTensor, layout: Layout, involution: Callable[[Tensor], object] | None) -> None:
        # An alias, outside autograd: the graph of `source` may come to hold views of this alias.
        self.source = wrap_view(source._local, source._meta, source)
        self._memory = source._local
        self._involution = involution
        self.copy = copy_as(source, layout)
        if involution:
            involution(self.copy._local)
        self._seen = self._source_writes()

    def _source_writes(self) -> int:
        return self.source._writes[0] + loans.writes(self._memory)  # type: ignore[index]

    def refresh(self) -> None:
        if self._seen != self._source_writes():
            self.copy._local.copy_(shard_of(self.source, self.copy.sbp, self.copy._job_mesh))
            if self._involution:
                self._involution(self.copy._local)
            self._seen = self._source_writes()

    def write_back(self) -> None:
        value = self.copy
        if self._involution:
            value = copy_as(value, value.sbp)
            self._involution(value._local)
        assign(self.source, value)
        self._seen = self._source_writes()


def converted_alias(
    source: GlobalTensor, layout: Layout, involution: Callable[[Tensor], object] | None = None
) -> GlobalTensor:
    """An alias of `source` under `layout`, with a contiguous shard. An in-place `involution` is applied to it."""
    link = ConvertedAlias(source, layout, involution)
    alias = wrap_view(link.copy._local, link.copy._meta, source)
    vars(alias).pop("_local", None)
    vars(alias).update(_alias=link, _alias_shard=link.copy._local)
    return alias


def watch(tensor: GlobalTensor) -> Callable[[], bool]:
    """Gives a function that tells whether the memory has been written to since, also through `data` or `to_local`."""
    tensor._writes = writes = tensor._writes or [0]
    shard = tensor._local
    before = writes[0], loans.writes(shard)
    return lambda: (writes[0], loans.writes(shard)) != before


def written(tensor: GlobalTensor) -> None:
    """To be called after each change to a shard in place."""
    if tensor._alias is not None:
        tensor._alias.write_back()
    elif tensor._writes is not None:
        tensor._writes[0] += 1


def assign(target: Tensor, value: Tensor) -> Tensor:
    """`target.copy_(value)`, for equal shapes and a global tensor on either side."""
    if isinstance(target, GlobalTensor):
        if P in target.sbp and getattr(value, "sbp", None) != target.sbp:
            for keeper in target._job_mesh.job.keepers:
                keeper.notice_overwriting(target._local)
        target._local.copy_(shard_of(value, target.sbp, target._job_mesh))
        written(target)
    else:
        assert isinstance(value, GlobalTensor)
        target.copy_(whole_of(value))
    return target


def assign_shard(target: GlobalTensor, local: Tensor, layout: Layout) -> None:
    """`assign`, from this rank's shard of the value under `layout`."""
    assign(target, wrap(local, dense_meta(target.shape, local, target._job_mesh, layout)))
