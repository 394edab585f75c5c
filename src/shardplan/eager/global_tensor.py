"""The tensor that users hold: the global shape outside, this rank's shard inside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardplan._torch import autograd
from shardplan._torch.subclass import RefusesStoring, make_wrapper, no_torch_function, set_geometry
from shardplan.comm.job import JobMesh
from shardplan.comm.transfers import absent, convert
from shardplan.eager import adoption, loans
from shardplan.eager.meshes import MeshChange, common_mesh, moved
from shardplan.eager.meta import GlobalMeta, dense_meta, global_meta_of
from shardplan.eager.overrides import overridable
from shardplan.eager.plain import count_as_whole
from shardplan.errors import ShardplanError
from shardplan.interpreter.kernels import in_memory_order
from shardplan.layout.mesh import Mesh, check_mesh
from shardplan.layout.sbp import SBP, B, Layout, layout_text, replicated, summed_on, without_partial
from shardplan.layout.shards import check_layout
from shardplan.layout.strides import memory_order
from shardplan.ops.calls import tensors_in


class _Alias(Protocol):
    """See `aliasing`."""

    source: GlobalTensor

    def refresh(self) -> None: ...

    def write_back(self) -> None: ...


class _AbsentShard:
    """Stands in for `_local` on a view of a converted alias, or on what is yet to be computed. Others pay nothing."""

    def __get__(self, tensor: Any, owner: type) -> Tensor:
        if tensor._alias is None:
            tensor._local = tensor._compute()
            del tensor._compute
            return tensor._local
        tensor._alias.refresh()
        return tensor._alias_shard


class GlobalTensor(RefusesStoring, Tensor):
    """A tensor that lies on a mesh, with one SBP for each axis. Any torch op on it gives the one-process result.

    All ranks must run the same ops on it, in the same order. That includes `item()` and `print`, which may gather.
    """

    _meta: GlobalMeta
    _local: Tensor = _AbsentShard()  # type: ignore[assignment]
    _writes: list[int] | None = None
    """A count of in-place changes, shared by all views of the same memory."""
    _alias: _Alias | None = None
    _layout_hook: RemovableHandle | None = None
    """For a leaf: the hook that makes its gradient lie as it does. It runs after all others."""
    _reached = True
    """For a leaf: whether the latest backward brought it a gradient."""
    _compressed_axes: tuple[int, ...] = ()
    """For a parameter: where its gradient is left P."""

    __torch_function__ = no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> GlobalTensor:
        raise ShardplanError("Make a GlobalTensor with shardplan.distribute, from_local, or a factory such as zeros.")

    @property
    def mesh(self) -> Mesh:
        return self._meta.mesh

    @property
    def _job_mesh(self) -> JobMesh:
        return self._meta.job_mesh

    @property
    def sbp(self) -> Layout:
        """One SBP for each axis of the mesh."""
        return self._meta.layout

    @overridable
    def to_global(self, sbp: SBP | Sequence[SBP], *, mesh: Mesh | None = None) -> GlobalTensor:
        """The same value in another layout, by the cheapest route. Differentiable. Like `to`, it may return `self`.

        With `mesh`, it moves there. All of the job's ranks must call this, also those that are on neither.
        """
        if mesh is not None and (target := self._job_mesh.job.on(check_mesh(mesh, True))) is not self._job_mesh:
            return _Move.apply(self, check_layout(sbp, self._meta.shape, mesh), target)
        layout = check_layout(sbp, self._meta.shape, self.mesh)
        if layout == self.sbp:
            return self
        return (
            _ToGlobal.apply(self, layout) if self.requires_grad and torch.is_grad_enabled() else copy_as(self, layout)
        )

    @overridable
    def to_local(self) -> Tensor:
        """This rank's shard, sharing its memory. Differentiable; on B and P axes all ranks must use it alike.

        On a rank that is outside the mesh, it has no entries.
        """
        local = _ToLocal.apply(self)
        return local if self._alias is None else loans.read_only(local)

    def requires_grad_(self, mode: bool = True) -> GlobalTensor:
        Tensor.requires_grad_(self, mode)
        if mode and self.is_leaf and self._layout_hook is None:
            # Its fields, not the tensor: a hook that held it would keep it alive for ever.
            self._layout_hook = Tensor.register_hook(self, partial(_receive_gradient, vars(self)))
        return self

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        handle = Tensor.register_hook(self, skipping_none(hook) if self.is_leaf else hook)
        if self._layout_hook is not None:
            autograd.run_hook_last(self, self._layout_hook.id)
        return handle

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        return Tensor.register_post_accumulate_grad_hook(self, skipping_unreached(hook))

    @property
    def requires_grad(self) -> bool:
        return _REQUIRES_GRAD.__get__(self)

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        _REQUIRES_GRAD.__set__(self, mode)
        if mode:
            self.requires_grad_()

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    @overridable
    def data(self, new: Tensor) -> None:
        if not isinstance(new, GlobalTensor):
            count_as_whole(self._job_mesh.job, new, "an assignment to .data")
            new = _adopted(new, self)
        _DATA.__set__(self, new)
        share_memory(new, self)
        self._compressed_axes = tuple(axis for axis in self._compressed_axes if self.sbp[axis] is B)

    @overridable
    def tolist(self) -> Any:
        return gather(self.detach()).tolist()

    @overridable
    def numpy(self, *, force: bool = False) -> Any:
        return gather(self).numpy(force=force)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        values = repr(gather(self.detach()))[len("tensor(") : -1].replace("\n", "\n" + " " * len("Global"))
        trained = ", requires_grad=True" if self.requires_grad else ""
        return f"GlobalTensor({values}, mesh={self.mesh}, sbp={layout_text(self.sbp)}{trained})"

    @overridable
    def __deepcopy__(self, memo: dict[int, Any]) -> GlobalTensor:
        if not self.is_leaf:
            raise ShardplanError("Only a leaf of the autograd graph can be deep-copied. Use x.detach().clone().")
        copy: Any = self.detach().clone()
        copy = (
            torch.nn.Parameter(copy, self.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy.requires_grad_(self.requires_grad)
        )
        copy.grad = None if self.grad is None else self.grad.clone()
        copy._compressed_axes = self._compressed_axes
        memo[id(self)] = copy
        return copy

    def _refuse_storing(self) -> NoReturn:
        raise ShardplanError(
            "A GlobalTensor can't be pickled, or stored by torch.distributed.checkpoint: this rank may hold only a "
            "part of it. On every rank, call shardplan.save(path, model=model) and shardplan.load; or gather it "
            "first, with shardplan.full_state_dict(model) or shardplan.gather(x), and save that on one."
        )


_REQUIRES_GRAD: Any = Tensor.requires_grad
_DATA: Any = Tensor.data


def refuse_plain_holder() -> NoReturn:
    raise ShardplanError(
        "A plain tensor can't take a GlobalTensor as its data, of which this rank may hold only a part. On every rank, "
        "write x.data.copy_(value), or x.data = shardplan.gather(value)."
    )


def skipping_none(hook: Callable[[Tensor], Tensor | None]) -> Callable[[Tensor | None], Tensor | None]:
    """One node of autograd serves many leaves, and hands None to those that a plain backward would not reach."""
    return lambda grad: None if grad is None else hook(grad)


def skipping_unreached(hook: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """`skipping_none`, for a hook that runs after the gradient is accumulated."""
    return lambda leaf: hook(leaf) if getattr(leaf, "_reached", True) else None


def _receive_gradient(fields: dict[str, Any], grad: Tensor | None) -> Tensor | None:
    fields["_reached"] = grad is not None
    return None if grad is None else _as_gradient(grad, fields["_meta"], fields.get("_compressed_axes", ()))


def _adopted(plain: Tensor, holder: GlobalTensor) -> GlobalTensor:
    """The global tensor whose memory `holder` is to share. It lies as `holder` does, unless another has `plain`."""
    if (shared := adoption.view_of_holder(plain, holder)) is not None:
        return shared
    layout = holder.sbp if plain.shape == holder.shape else replicated(holder.mesh.ndim)
    local = shard_of(plain.detach(), layout, holder._job_mesh)
    adoption.note(plain, holder, local)
    return wrap(local, dense_meta(plain.shape, plain, holder._job_mesh, layout))


def wrap(local: Tensor, meta: GlobalMeta) -> GlobalTensor:
    """The global tensor of which `local` is this rank's shard."""
    tensor = make_wrapper(GlobalTensor, *meta.wrapper_arguments)
    tensor._local = absent(local, len(meta.shape)) if meta.is_outside else local
    tensor._meta = meta
    return tensor


def wrap_later(compute: Callable[[], Tensor], meta: GlobalMeta) -> GlobalTensor:
    """`wrap`, for a shard that is computed when it is first needed."""
    tensor = make_wrapper(GlobalTensor, *meta.wrapper_arguments)
    vars(tensor).update(_compute=compute, _meta=meta)
    return tensor


def wrap_view(local: Tensor, meta: GlobalMeta, base: GlobalTensor) -> GlobalTensor:
    """`wrap`, for a shard that shares the memory of `base`."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):  # autograd gives a view its base's version counter
            return wrap_view(local, meta, base)
    view = make_wrapper(GlobalTensor, *meta.wrapper_arguments)
    view._meta = meta
    if base._writes is None:
        base._writes = [0]
    view._writes = base._writes
    if base._alias is None:
        view._local = local
    else:
        view._alias, view._alias_shard = base._alias, local
    return view


def share_memory(source: GlobalTensor, tensor: GlobalTensor) -> None:
    """Make `tensor` another name for the data of `source`."""
    alias = vars(wrap_view(source._local, source._meta, source))
    for name in ("_local", "_alias", "_alias_shard", "_compute"):
        vars(tensor).pop(name, None)
    vars(tensor).update(alias)


def become(tensor: GlobalTensor, source: GlobalTensor) -> GlobalTensor:
    """`share_memory`, taking the shape and strides too."""
    set_geometry(tensor, source._meta.shape, source._meta.strides, source._meta.offset)
    share_memory(source, tensor)
    return tensor


def shard_of(x: Tensor, layout: Layout, job_mesh: JobMesh) -> Tensor:
    """This rank's shard of `x` under `layout`. A plain tensor counts as B. The result may share the memory of `x`."""
    axes = len(layout)
    if not isinstance(x, GlobalTensor):
        return convert(x, tuple(x.shape), replicated(axes), layout, job_mesh)
    meta = x._meta
    if meta.job_mesh is job_mesh:
        return convert(x._local, meta.shape, meta.layout, layout, job_mesh)
    common_mesh([meta.job_mesh, job_mesh])  # Raises unless one of them has a single axis.
    sbp = meta.layout[0] if meta.mesh.ndim == 1 else layout[0]
    local = convert(x._local, meta.shape, meta.layout, (sbp,) * meta.mesh.ndim, meta.job_mesh)
    local = MeshChange(meta.shape, sbp, meta.mesh, job_mesh).run(local)
    return convert(local, meta.shape, (sbp,) * axes, layout, job_mesh)


def whole_of(x: GlobalTensor) -> Tensor:
    """On every rank of the job. The result may share the memory of `x`."""
    source = x._job_mesh
    if source.names_ranks:
        return moved(x._local, x._meta.shape, x.sbp, source, (B,), source.job.all_ranks)
    return shard_of(x, replicated(x.mesh.ndim), source)


def job_meshes_of(items: Iterable[Any]) -> list[JobMesh]:
    return list(dict.fromkeys(x._job_mesh for x in tensors_in(items) if isinstance(x, GlobalTensor)))


def job_mesh_of(items: Iterable[Any]) -> JobMesh:
    """Where the global tensors among an op's arguments meet."""
    return common_mesh(job_meshes_of(items))


def copy_as(x: GlobalTensor, layout: Layout) -> GlobalTensor:
    """A contiguous copy of `x` under `layout`, outside autograd."""
    local = shard_of(x, layout, x._job_mesh)
    if local is x._local:
        local = local.clone(memory_format=torch.contiguous_format)
    return wrap(local, dense_meta(x._meta.shape, local, x._job_mesh, layout))


def as_global(x: Tensor, job_mesh: JobMesh) -> GlobalTensor:
    """`x` on that mesh. A plain tensor stands for a B one. Differentiable."""
    if isinstance(x, GlobalTensor):
        return x if x._job_mesh is job_mesh else _ToMesh.apply(x, job_mesh)
    count_as_whole(job_mesh.job, x, "a global tensor's value or gradient")
    if job_mesh.names_ranks:  # All ranks get the plain tensor's gradient.
        whole = FromShard.apply(x, global_meta_of(x, job_mesh.job.all_ranks, (B,)))
        return whole.to_global(replicated(job_mesh.mesh.ndim), mesh=job_mesh.ranks)
    return FromShard.apply(x, global_meta_of(x, job_mesh, replicated(job_mesh.mesh.ndim)))


@overridable
def gather(x: Tensor) -> Tensor:
    """The whole of `x` as a new plain tensor, on every rank. A plain tensor is returned as it is. Differentiable."""
    if not isinstance(x, GlobalTensor):
        return x
    return _Gather.apply(x)


def gradient_layout(leaf: GlobalTensor) -> Layout:
    return summed_on(leaf._compressed_axes, without_partial(leaf.sbp))


def _as_gradient(grad: Tensor, leaf: GlobalMeta, compressed_axes: tuple[int, ...]) -> Tensor:
    """A leaf's gradient lies as the leaf does, so that an optimizer's ops need no communication; or is left P."""
    layout, order = summed_on(compressed_axes, without_partial(leaf.layout)), memory_order(leaf.shape, leaf.strides)
    wanted = leaf if layout == leaf.layout else dense_meta(leaf.shape, grad, leaf.job_mesh, layout, order)
    if isinstance(grad, GlobalTensor) and grad._meta.placement == wanted.placement and grad._alias is None:
        is_alike = grad._meta is wanted or (not grad._meta.offset and grad._meta.lies_in(order))
        if is_alike and grad._local.permute(order).is_contiguous():
            return grad
    if not isinstance(grad, GlobalTensor):
        count_as_whole(leaf.job_mesh.job, grad, "a global tensor's gradient")
    if grad.is_sparse:
        return grad
    if torch.is_grad_enabled():
        return as_global(grad, leaf.job_mesh).to_global(layout)
    local = shard_of(grad, layout, leaf.job_mesh)
    if local is (grad._local if isinstance(grad, GlobalTensor) else grad):
        local = local.clone()  # autograd keeps what a hook returns, and `grad` may be another leaf's gradient too
    return wrap(in_memory_order(local, order), dense_meta(leaf.shape, local, leaf.job_mesh, layout, order))


class _ToGlobal(torch.autograd.Function):
    """The value does not change, so neither does its gradient. It goes back to where the value came from."""

    @staticmethod
    def forward(ctx: Any, x: GlobalTensor, layout: Layout) -> GlobalTensor:
        ctx.meta = x._meta
        return copy_as(x, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return as_global(grad, ctx.meta.job_mesh).to_global(without_partial(ctx.meta.layout)), None


class _ToMesh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: GlobalTensor, job_mesh: JobMesh) -> GlobalTensor:
        ctx.job_mesh, layout = x._job_mesh, x.sbp[:1] * job_mesh.mesh.ndim
        local = shard_of(x, layout, job_mesh).clone(memory_format=torch.contiguous_format)
        return wrap(local, dense_meta(x.shape, x, job_mesh, layout))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return as_global(grad, ctx.job_mesh), None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: GlobalTensor, layout: Layout, target: JobMesh) -> GlobalTensor:
        ctx.meta, ctx.target = x._meta, target
        local = moved(x._local, x._meta.shape, x.sbp, x._job_mesh, layout, target)
        return wrap(local, dense_meta(x.shape, x, target, layout))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return as_global(grad, ctx.target).to_global(without_partial(ctx.meta.layout), mesh=ctx.meta.mesh), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: GlobalTensor) -> Tensor:
        ctx.meta = x._meta
        whole = whole_of(x)
        return whole.clone() if whole is x._local else whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return as_global(grad, ctx.meta.job_mesh).to_global(without_partial(ctx.meta.layout))


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: GlobalTensor) -> Tensor:
        ctx.meta = x._meta
        return x._local.new_empty(0) if x._meta.is_outside and not x.ndim else loans.lend(x._local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        meta = ctx.meta
        return FromShard.apply(
            gather(grad).clone(), dense_meta(meta.shape, grad, meta.job_mesh, without_partial(meta.layout))
        )


class FromShard(torch.autograd.Function):
    """`wrap`, with a gradient. Each term of a P value gets the whole gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, meta: GlobalMeta) -> GlobalTensor:
        ctx.meta, ctx.shape = meta, local.shape
        return wrap(local.detach().resolve_conj().resolve_neg(), meta)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        local = as_global(grad, ctx.meta.job_mesh).to_global(without_partial(ctx.meta.layout)).to_local()
        return local.new_zeros(ctx.shape) if ctx.meta.is_outside else local.clone(), None
