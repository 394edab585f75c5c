"""Turning a model's parameters into global tensors, in place."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor, nn

from shardplan._torch import autograd, modules
from shardplan.comm import world
from shardplan.core.errors import ShardplanError
from shardplan.core.mesh import Mesh
from shardplan.core.plan import Plan
from shardplan.core.sbp import Layout, replicated
from shardplan.core.strides import is_dense, memory_order
from shardplan.tensor.distribution import first_ranks_shard
from shardplan.tensor.form import dense_form
from shardplan.tensor.global_tensor import GlobalTensor, in_memory_order, wrap


def shard_model(model: nn.Module, plan: Plan, device: torch.device) -> None:
    """Every rank takes rank 0's values. Parameters stay the same objects, so ties and optimizers go on working."""
    with torch.inference_mode(False), torch.no_grad():
        for name, parameter in model.named_parameters():
            if not isinstance(parameter, GlobalTensor):
                grad, layout = parameter.grad, plan.layouts[name]
                old = replace_parameter(parameter, _sharded(parameter.to(device), parameter, layout, plan.mesh))
                if grad is not None:
                    parameter.grad = _sharded(grad.to_dense().to(device), old, layout, plan.mesh)
            parameter._compressed_axes = plan.compressed.get(name, ())  # type: ignore[attr-defined]
        done: dict[int, tuple[Tensor, Tensor]] = {}
        for module, table in ((each, table) for each in model.modules() for table in modules.tables(each)):
            for name, x in [(name, x) for name, x in table.items() if type(x) is Tensor]:
                if id(x) not in done:  # As `model.to` does, this moves buffers and leaves other attributes.
                    moved = x.to(device) if table is modules.buffer_table(module) else x
                    done[id(x)] = x, _first_ranks(moved, plan.mesh)
                table[name] = done[id(x)][1]


def _first_ranks(x: Tensor, mesh: Mesh) -> Tensor:
    if world.size() > 1 and x.layout == torch.strided and is_dense(x.shape, x.stride()):
        x.data.copy_(first_ranks_shard(x, replicated(mesh.ndim), mesh))
    return x


def _sharded(whole: Tensor, like: Tensor, layout: Layout, mesh: Mesh) -> GlobalTensor:
    order = memory_order(like.shape, like.stride())
    local = in_memory_order(first_ranks_shard(whole, layout, mesh), order)
    return wrap(local, dense_form(like.shape, local, mesh, layout, order))


def replace_parameter(parameter: Tensor, value: GlobalTensor) -> Tensor:
    """Give `parameter` this value, with its own flags, hooks and attributes. Returns what it was."""
    new = nn.Parameter(value, requires_grad=False)
    vars(new).update(vars(parameter) | vars(new))
    trained, (before, after) = parameter.requires_grad, autograd.gradient_hooks(parameter)
    if trained:
        with torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_refuse_old_graph)
    autograd.swap(parameter, new)
    parameter.requires_grad_(trained or bool(before or after))
    for hook in before:
        parameter.register_hook(hook)
    for hook in after:
        parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trained)
    return new


def _refuse_old_graph(grads: object) -> NoReturn:
    raise ShardplanError(
        "This backward is for a forward from before parallelize, whose parameters are gone. Run the forward again."
    )
