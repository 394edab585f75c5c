"""Tensors of a model that lie on one memory, so that a change of one is a change of the other.

Two that hold the same entries, with their dims in any order, go on sharing a shard. Any other overlap is refused.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardplan.api.held import held_data
from shardplan.api.plans import Plan
from shardplan.eager.addresses import overlap, permutation, span
from shardplan.eager.global_tensor import GlobalTensor, wrap_view
from shardplan.eager.meta import GlobalMeta, dense_meta
from shardplan.errors import ShardplanError
from shardplan.layout.sbp import Layout, S, permuted
from shardplan.layout.shards import Shape, local_shape
from shardplan.layout.strides import memory_order


class Alias(NamedTuple):
    """A tensor that is `source.permute(dims)`."""

    source: str
    dims: Shape

    def layout(self, of_source: Layout) -> Layout:
        return permuted(of_source, self.dims)

    def view(self, source: GlobalTensor) -> GlobalTensor:
        shape, strides = (tuple(each[dim] for dim in self.dims) for each in (source.shape, source.stride()))
        form = dense_meta(shape, source, source._job_mesh, self.layout(source.sbp), memory_order(shape, strides))
        return wrap_view(_permuted_shard(source, self.dims, form), form, source)


def model_aliases(model: nn.Module) -> dict[str, Alias]:
    """The parameters and plain attributes that lie on the memory of an earlier parameter."""
    tensors, refused = {}, {name for name, _ in model.named_buffers()}
    parameters = dict(model.named_parameters())
    for name, x in held_data(model).items():
        if isinstance(x, Tensor):
            tensors[name] = x
        elif x.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # No tensor has its dtype or its strides.
                tensors[name] = torch.from_numpy(x)
        if isinstance(x, np.ndarray) or (x.requires_grad and name not in parameters):
            refused.add(name)
    return aliases_among(tensors, parameters, refused)


def aliases_among(
    tensors: Mapping[str, Tensor], parameters: Collection[str], refused: Collection[str]
) -> dict[str, Alias]:
    """`parameters` names the first of `tensors`. Those in `refused` must stay plain, so they can share no shard."""
    aliases: dict[str, Alias] = {}
    for source, name in _near_pairs(tensors):
        if source not in parameters or source in aliases:
            continue
        dims = permutation(tensors[source], tensors[name])
        if dims is not None and name not in refused:
            aliases[name] = Alias(source, dims)
        elif dims is not None or overlap(tensors[source], tensors[name]):
            raise ShardplanError(
                f"{name} lies on the memory of the parameter {source}, and the two would come apart when that is "
                "split over the ranks. Only a parameter or a detached attribute with the same entries, transposed or "
                f"not, can share it. Take the view of {source} in the forward, or make {name} a clone."
            )
    return aliases


def _near_pairs(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """The pairs whose ranges of addresses meet, in the order of `tensors`."""
    spans = defaultdict(list)
    for position, x in enumerate(tensors.values()):
        if x.layout == torch.strided and x.numel():
            spans[x.untyped_storage() if x.is_meta else x.device].append((*span(x), position))
    pairs = []
    for each in spans.values():
        reaching: list[tuple[int, int]] = []
        for start, end, position in sorted(each):
            reaching = [(stop, other) for stop, other in reaching if stop > start]
            pairs += [sorted((other, position)) for _, other in reaching]
            reaching.append((end, position))
    names = list(tensors)
    return ((names[first], names[second]) for first, second in sorted(pairs))


def with_shared_layouts(plan: Plan, model: nn.Module, pinned: Collection[str]) -> Plan:
    """`plan`, with one layout for all parameters on one memory: a pinned one's, or else the most finely split."""
    groups: dict[str, dict[str, Shape]] = {}
    for name, (source, dims) in model_aliases(model).items():
        if name in plan.layouts:
            groups.setdefault(source, {source: tuple(range(len(dims)))})[name] = dims
    if not groups:
        return plan
    layouts, compressed = dict(plan.layouts), dict(plan.compressed)
    for group in groups.values():
        leader = max(group, key=lambda name: (name in pinned, sum(isinstance(x, S) for x in plan.layouts[name])))
        inverse = tuple(group[leader].index(dim) for dim in range(len(group[leader])))
        for name, dims in group.items():
            layouts[name] = permuted(permuted(plan.layouts[leader], inverse), dims)
            if layouts[name] == plan.layouts[name]:
                continue
            if name in pinned:
                raise ShardplanError(
                    f"{leader} and {name} lie on one memory, but their pins split it in two ways. Pin only one of them."
                )
            compressed.pop(name, None)
    return dataclasses.replace(plan, layouts=layouts, compressed=compressed)


def _permuted_shard(source: GlobalTensor, dims: Shape, form: GlobalMeta) -> Tensor:
    """One without entries has them missing from its first dim."""
    local, job_mesh = source._local.permute(dims), source._job_mesh
    return (
        local if local.numel() else local.view(local_shape(form.shape, form.layout, job_mesh.mesh, job_mesh.coordinate))
    )
