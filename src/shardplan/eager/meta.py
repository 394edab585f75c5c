"""Everything about a global tensor but its data."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch

from shardplan.comm.job import JobMesh
from shardplan.layout.sbp import Layout
from shardplan.layout.shards import Shape
from shardplan.layout.strides import dense_strides


class GlobalMeta:
    """A global tensor's geometry, dtype, device, job, mesh and layout. Equal ones are one object, so they hash fast.

    The strides and offset are those that the tensor would have in one process. They decide, as they do there, whether
    `reshape` gives a view; a shard's own strides may differ.
    """

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "is_outside",
        "job_mesh",
        "layout",
        "mesh",
        "offset",
        "placement",
        "shape",
        "strides",
        "wrapper_arguments",
    )

    def __init__(
        self,
        shape: Shape,
        strides: Shape,
        offset: int,
        dtype: torch.dtype,
        device: torch.device,
        job_mesh: JobMesh,
        layout: Layout,
    ) -> None:
        self.shape, self.strides, self.offset = shape, strides, offset
        self.dtype, self.device, self.layout = dtype, device, layout
        self.job_mesh, self.mesh, self.is_outside = job_mesh, job_mesh.ranks or job_mesh.mesh, job_mesh.is_outside
        job_mesh.connect(device)
        self.placement = shape, layout, job_mesh
        """Equal for tensors whose shards hold the same positions."""
        # Each argument takes time to parse, so those that have their default values are left out.
        geometry = (None, None) if strides == dense_strides(shape) and not offset else (strides, offset)
        self.wrapper_arguments = (
            shape,
            *geometry,
            None,
            dtype,
            *(() if device.type == "cpu" else (torch.strided, device)),
        )

    def lies_in(self, order: Shape) -> bool:
        """Whether it is dense, with its dims in `order`. A dim of one entry may have any stride."""
        dims = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in dims)


_metas: WeakValueDictionary[tuple[Any, ...], GlobalMeta] = WeakValueDictionary()


def _interned(*fields: Any) -> GlobalMeta:
    return _metas.get(fields) or _metas.setdefault(fields, GlobalMeta(*fields))


def dense_meta(
    shape: Shape, like: torch.Tensor, job_mesh: JobMesh, layout: Layout, order: Shape | None = None
) -> GlobalMeta:
    """Of a tensor without gaps, with the dtype and device of `like`."""
    return _interned(tuple(shape), dense_strides(shape, order), 0, like.dtype, like.device, job_mesh, layout)


def global_meta_of(
    whole: torch.Tensor, job_mesh: JobMesh, layout: Layout, device: torch.device | None = None
) -> GlobalMeta:
    """Of the global tensor that stands for `whole`, on its device or on `device`."""
    geometry = tuple(whole.shape), whole.stride(), whole.storage_offset()
    return _interned(*geometry, whole.dtype, device or whole.device, job_mesh, layout)
