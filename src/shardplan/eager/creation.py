"""Factories. Each rank allocates only its own shard."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import torch

from shardplan.comm import rng
from shardplan.comm.default_job import default_job
from shardplan.comm.job import JobMesh
from shardplan.eager.aliasing import written
from shardplan.eager.global_tensor import GlobalTensor, wrap
from shardplan.eager.meta import dense_meta
from shardplan.eager.offload import empty_on_host
from shardplan.eager.overrides import overridable
from shardplan.errors import ShardplanError
from shardplan.kernels.random_fill import fill_by_position
from shardplan.layout.mesh import Mesh, check_mesh
from shardplan.layout.sbp import SBP, Layout, P
from shardplan.layout.shards import Shape, check_layout

Device = torch.device | str | int | None
Size = int | Sequence[int]


class _Placement(TypedDict):
    mesh: Mesh
    sbp: SBP | Sequence[SBP]


class _Options(_Placement, total=False):
    dtype: torch.dtype | None
    device: Device
    requires_grad: bool


class _SizedOptions(_Options, total=False):
    shape: Size
    size: Size


@overridable
def empty(
    *sizes: Size,
    shape: Size | None = None,
    size: Size | None = None,
    mesh: Mesh,
    sbp: SBP | Sequence[SBP],
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> GlobalTensor:
    """A global tensor whose values are not set. It writes nothing and communicates nothing.

    As with torch's factories, the sizes are given one by one, or as a sequence. Its keyword is `shape`, or torch's
    `size`.
    """
    shape = given_shape(sizes, shape, size)
    layout = check_layout(sbp, shape, check_mesh(mesh, True))
    if not isinstance(dtype, torch.dtype | None):
        raise ShardplanError(f"dtype must be a torch.dtype, such as torch.float32, not {dtype!r}.")
    return allocate(shape, layout, default_job().on(mesh), dtype, device).requires_grad_(requires_grad)


@overridable
def empty_like(
    x: GlobalTensor, *, sbp: SBP | Sequence[SBP] | None = None, dtype: torch.dtype | None = None, device: Device = None
) -> GlobalTensor:
    """`empty`, with the shape and mesh of `x`, and unless they are given, its layout, dtype and device."""
    if not isinstance(x, GlobalTensor):
        raise ShardplanError(
            f"x must be a GlobalTensor, not {type(x).__name__}. Use empty(x.shape, mesh=..., sbp=...)."
        )
    return empty(
        x.shape,
        mesh=x.mesh,
        sbp=x.sbp if sbp is None else sbp,
        dtype=dtype or x.dtype,
        device=x.device if device is None else device,
    )


@overridable
def zeros(*sizes: Size, **options: Unpack[_SizedOptions]) -> GlobalTensor:
    """A global tensor of zeros. It takes the arguments of `empty`."""
    return fill(empty(*sizes, **options), 0)


@overridable
def ones(*sizes: Size, **options: Unpack[_SizedOptions]) -> GlobalTensor:
    """A global tensor of ones. It takes the arguments of `empty`."""
    return fill(empty(*sizes, **options), 1)


@overridable
def full(*sizes_and_value: Any, **options: Any) -> GlobalTensor:
    """`full(shape, fill_value)`: one value, whose type sets the default dtype. It takes the keywords of `empty`."""
    sizes, value = given_value(sizes_and_value, options)
    options["dtype"] = options.get("dtype") or torch.full((), value).dtype
    return fill(empty(*sizes, **options), value)


@overridable
def rand(*sizes: Size, **options: Unpack[_SizedOptions]) -> GlobalTensor:
    """Uniform in [0, 1), the same under one seed for every layout and mesh. It takes the arguments of `empty`."""
    return fill_randomly(empty(*sizes, **options), normal=False)


@overridable
def randn(*sizes: Size, **options: Unpack[_SizedOptions]) -> GlobalTensor:
    """Standard normal values, the same under one seed for every layout and mesh. It takes the arguments of `empty`."""
    return fill_randomly(empty(*sizes, **options), normal=True)


def given_shape(sizes: Sequence[Size], shape: Size | None, size: Size | None) -> Shape:
    """The shape that a factory is given, in one of its three ways."""
    positional = (sizes[0] if len(sizes) == 1 else sizes) if sizes else None
    given = [each for each in (positional, shape, size) if each is not None]
    if len(given) != 1:
        raise ShardplanError("Give the shape once, as in empty(8, 16, ...), empty((8, 16), ...) or shape=(8, 16).")
    return check_shape(given[0])


def given_value(args: Sequence[Any], options: dict[str, Any]) -> tuple[Sequence[Any], Any]:
    """The positional sizes of `full`, and its value, which is taken out of `options` if it is there."""
    if "fill_value" in options:
        return args, options.pop("fill_value")
    if len(args) != 2:
        raise ShardplanError("full takes a shape and a value, as in full((8, 16), 0.5, ...).")
    return args[:1], args[1]


def check_shape(shape: Any) -> Shape:
    """Return a user's `shape` argument as a tuple, or say what is wrong with it."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if min(sizes, default=0) >= 0:
            return sizes
    except TypeError:
        pass
    raise ShardplanError(f"shape must be a sequence of integers that are not negative, such as (8, 16), not {shape!r}.")


def allocate(
    shape: Shape,
    layout: Layout,
    job_mesh: JobMesh,
    dtype: torch.dtype | None,
    device: Device,
    order: Shape | None = None,
    on_host: bool = False,
) -> GlobalTensor:
    """`empty`, for checked arguments, with the dims in `order` in memory."""
    sizes = job_mesh.local_shape(shape, layout)
    order = order or tuple(range(len(shape)))
    if on_host and dtype and device and all(sizes):
        local = empty_on_host(sizes, order, dtype, torch.device(device))
    else:
        local = torch.empty_permuted(sizes, order, dtype=dtype, device=device)
    return wrap(local, dense_meta(shape, local, job_mesh, layout, order))


def fill(x: GlobalTensor, value: Any) -> GlobalTensor:
    """Set every entry. Under P, the first rank holds the value and the others zero."""
    first = not any(sbp is P and index for sbp, index in zip(x.sbp, x._job_mesh.coordinate, strict=True))
    x._local.fill_(value if first else 0)
    written(x)
    return x


def fill_randomly(
    x: GlobalTensor, *, normal: bool, shift: float = 0, scale: float = 1, generator: torch.Generator | None = None
) -> GlobalTensor:
    if not (x.is_floating_point() or x.is_complex()):
        raise ShardplanError(f"Uniform and normal values need a floating-point or complex dtype, not dtype={x.dtype}.")
    job = x._job_mesh.job
    job.network.start(x.device)
    key = rng.next_key(job, generator)
    fill_by_position(x._local, x._meta.shape, x.sbp, x._job_mesh, key, normal=normal, shift=shift, scale=scale)
    written(x)
    return x
