"""This rank's share of a parameter and of its gradient, whether the model is plain or parallelized."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.group import Group
from shardplan.comm.job import Job
from shardplan.eager.aliasing import written
from shardplan.eager.global_tensor import GlobalTensor, gather, gradient_layout, shard_of, wrap
from shardplan.eager.meta import dense_meta
from shardplan.layout.sbp import Layout, P, S, without_partial


class Share:
    """On a plain model, the ranks' gradients have the true one as their mean. Those of a plan have it as their sum.

    So a plan's are `unit` = 1/N times as large. Its state is kept in that unit too, and is an ordinary P tensor.
    """

    def __init__(self, job: Job, parameter: Tensor, settings: dict[str, Any], state: dict[str, Any]) -> None:
        self.parameter, self.settings, self.state = parameter, settings, state
        self.dtype = torch.promote_types(parameter.dtype, torch.float32)
        self._job_mesh = parameter._job_mesh if isinstance(parameter, GlobalTensor) else None
        self.is_plain = self._job_mesh is None
        self.groups: tuple[Group, ...]
        """Those over which the gradient is yet to be summed."""
        if isinstance(parameter, GlobalTensor):
            self.weight, self.layout = parameter._local, gradient_layout(parameter)
            self.groups = self._groups_where(lambda sbp: sbp is P)
            self.splitting = self._groups_where(lambda sbp: isinstance(sbp, S))
        else:
            self.weight, self.layout, self.splitting = parameter.detach(), (), ()
            self.groups = (job.everyone(parameter.device),) if job.size > 1 else ()
        self.ranks = math.prod(group.size for group in self.groups)
        self.unit = 1 / self.ranks if self._job_mesh else 1.0
        self.grad = self._own_gradient()
        """Flat, in `dtype`. It may be the parameter's own."""
        self.sparse_entries: int | None = None
        """For a sparse gradient: how many entries are not 0, on the rank with the most."""
        if self.grad is not None and parameter.grad is not None and parameter.grad.layout != torch.strided:
            self.sparse_entries = int(self.grad.count_nonzero())

    def _groups_where(self, test: Any) -> tuple[Group, ...]:
        assert self._job_mesh is not None
        axes = [axis for axis, sbp in enumerate(self.layout) if test(sbp) and self._job_mesh.mesh.shape[axis] > 1]
        return tuple(self._job_mesh.group(axis, self.weight.device) for axis in axes)

    def _own_gradient(self) -> Tensor | None:
        if (grad := self.parameter.grad) is None:
            return None
        grad = grad if grad.layout == torch.strided else grad.to_dense()
        local = shard_of(grad, self.layout, self._job_mesh) if self._job_mesh else gather(grad)
        return local.to(self.dtype).contiguous().view(-1)

    @property
    def is_compressed(self) -> bool:
        """In this step."""
        started = self.settings["steps_taken"] >= self.settings["rampup_begin_step"]
        large = self.parameter.numel() >= self.settings["min_numel"] and self.weight.numel() > 0
        return started and large and self.sparse_entries is None and (self.is_plain or self.ranks > 1)

    def stored(self, key: str, like_weight: bool = False) -> Tensor:
        """This rank's state under `key`, flat. At first it is 0, or with `like_weight`, a copy of the weight."""
        whole = without_partial(self.layout)
        layout = whole if like_weight else self.layout
        if (held := self.state.get(key)) is None:
            local = self.weight.new_zeros(self.weight.shape, dtype=self.dtype)
            local = local.copy_(self.weight) if like_weight else local
        elif self._job_mesh is None:
            local = gather(held).contiguous()
        elif isinstance(held, GlobalTensor) and held.sbp == layout:
            local = held._local.contiguous()
        else:  # Loaded from elsewhere. Each rank takes an equal term.
            local = shard_of(held, whole, self._job_mesh).contiguous() * (1 if like_weight else self.unit)
        if local is not getattr(held, "_local", held):
            self.state[key] = self.like_parameter(local, layout)
        return local.view(-1)

    def master(self) -> Tensor:
        """The weight in `dtype`: itself, or a copy that is part of the state."""
        if self.weight.dtype == self.dtype:
            return self.weight
        return self.stored("master", like_weight=True).view(self.weight.shape)

    def like_parameter(self, local: Tensor, layout: Layout | None = None) -> Tensor:
        if not isinstance(self.parameter, GlobalTensor):
            return local
        return wrap(
            local, dense_meta(self.parameter.shape, local, self.parameter._job_mesh, layout or self.parameter.sbp)
        )

    def changed(self) -> None:
        """To be called after a change to `weight`."""
        if isinstance(self.parameter, GlobalTensor):
            written(self.parameter)
        torch.autograd.graph.increment_version(self.parameter)
