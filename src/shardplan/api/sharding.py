"""Turning a model's parameters into global tensors, in place, and keeping them so when others are assigned."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardplan._torch import autograd, modules
from shardplan.api.held import held_data, held_facts, take_first_ranks_values
from shardplan.api.shared_memory import aliases_among, model_aliases
from shardplan.comm.job import JobMesh
from shardplan.eager.distribution import first_ranks_shard
from shardplan.eager.global_tensor import (
    GlobalTensor,
    shard_of,
    skipping_none,
    skipping_unreached,
    wrap,
)
from shardplan.eager.meta import dense_meta
from shardplan.eager.offload import empty_on_host, keep_likes_on_host
from shardplan.engine.wrappers import check_holds_no_ddp, refuse_wrappers
from shardplan.errors import ShardplanError
from shardplan.interpreter.kernels import in_memory_order
from shardplan.ir.plan import STATE, WEIGHTS, PlanSpec
from shardplan.layout.sbp import Layout
from shardplan.layout.strides import memory_order


def sharding_facts(model: nn.Module) -> dict[str, str]:
    """What ranks must agree on before `shard_model`. Raises if the model can't be sharded."""
    check_holds_no_ddp(model)
    shared = {f"the memory of {name}": f"{x.source}'s, dims {x.dims}" for name, x in model_aliases(model).items()}
    return held_facts(model) | shared


def shard_model(model: nn.Module, plan: PlanSpec, job_mesh: JobMesh, device: torch.device) -> None:
    """Every rank takes rank 0's values. Parameters stay the same objects, so ties and optimizers go on working."""
    aliases, parameters, held = model_aliases(model), dict(model.named_parameters()), held_data(model)
    with torch.inference_mode(False), torch.no_grad():
        for name, parameter in parameters.items():
            if not isinstance(parameter, GlobalTensor):
                grad, layout = parameter.grad, plan.layouts[name]
                if name in aliases:
                    value = aliases[name].view(parameters[aliases[name].source])  # type: ignore[arg-type]
                else:
                    local = first_ranks_shard(parameter.to(device), layout, job_mesh)
                    if WEIGHTS in plan.offloaded and local.numel():
                        order = memory_order(parameter.shape, parameter.stride())
                        local = empty_on_host(tuple(local.shape), order, local.dtype, device).copy_(local)
                    value = _sharded(local, parameter, layout, job_mesh)
                replace_parameter(parameter, value)
                if grad is not None:
                    local = first_ranks_shard(grad.to_dense().to(device), layout, job_mesh)
                    parameter.grad = _sharded(local, parameter, layout, job_mesh)
            if STATE in plan.offloaded:
                keep_likes_on_host(parameter._local)  # type: ignore[attr-defined]
            parameter._compressed_axes = plan.compressed.get(name, ())  # type: ignore[attr-defined]
        for name in aliases.keys() - parameters.keys():
            replace_parameter(held[name], aliases[name].view(parameters[aliases[name].source]))  # type: ignore[arg-type]
        _move_buffers(model, device)
    take_first_ranks_values(job_mesh.job, model)
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            module.register_load_state_dict_pre_hook(_shard_assigned)
    refuse_wrappers(model)


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    """As `model.to` does, this leaves other attributes where they are."""
    moved = {buffer: buffer.to(device) for buffer in model.buffers() if type(buffer) is Tensor}
    for table in map(modules.buffer_table, model.modules()):
        table.update({name: moved[x] for name, x in table.items() if x in moved})


def _sharded(local: Tensor, like: Tensor, layout: Layout, job_mesh: JobMesh) -> GlobalTensor:
    order = memory_order(like.shape, like.stride())
    return wrap(in_memory_order(local, order), dense_meta(like.shape, local, job_mesh, layout, order))


def replace_parameter(parameter: Tensor, value: GlobalTensor) -> Tensor:
    """Give `parameter` this value, with its own flags, hooks and attributes. Returns what it was."""
    new = nn.Parameter(value, requires_grad=False) if isinstance(parameter, nn.Parameter) else value
    vars(new).update(vars(parameter) | vars(new))
    trained = parameter.requires_grad
    if trained:
        with torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_refuse_old_graph)
    autograd.swap(parameter, new)
    autograd.reattach_hooks(parameter, skipping_none, skipping_unreached)
    parameter.requires_grad_(trained)
    return new


def restore_parameter(parameter: Tensor, old: Tensor) -> None:
    """Undo `replace_parameter`, which returned `old`."""
    assert isinstance(parameter, GlobalTensor)
    if parameter._layout_hook is not None:
        parameter._layout_hook.remove()
    autograd.swap(parameter, old)


def _refuse_old_graph(grads: object) -> NoReturn:
    raise ShardplanError(
        "This backward is for a forward from before parallelize, whose parameters are gone. Run the forward again."
    )


def _shard_assigned(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Under `load_state_dict(assign=True)`, each new parameter lies as the one that it replaces.

    The outermost module's hook does it for all beneath, as only that one sees which entries share their memory. `state`
    is torch's own copy of the user's dict.
    """
    if not modules.load_assigns(metadata):
        return
    replaced = {
        key: old
        for name, old in module.named_parameters(remove_duplicate=False)
        if isinstance(old, GlobalTensor) and _fits(state.get(key := prefix + name), old)
    }
    buffers = [prefix + name for name, _ in module.named_buffers(remove_duplicate=False)]
    plain = {key: state[key] for key in (*replaced, *buffers) if type(state.get(key)) in (Tensor, nn.Parameter)}
    aliases = aliases_among(plain, replaced, buffers)
    for key, old in replaced.items():
        given = state[key]
        if key in aliases and isinstance(given, nn.Parameter) and given is plain[aliases[key].source]:
            state[key] = state[aliases[key].source]
            continue
        if key in aliases:
            value = aliases[key].view(state[aliases[key].source])
        elif key in plain:
            value = _sharded(shard_of(given.detach(), old.sbp, old._job_mesh).clone(), given, old.sbp, old._job_mesh)
        else:
            value = given
        state[key] = value if isinstance(value, nn.Parameter) else nn.Parameter(value, requires_grad=False)
        if value.sbp == old.sbp:
            state[key]._compressed_axes = old._compressed_axes


def _fits(given: Any, old: GlobalTensor) -> bool:
    """Any other entry is left for torch to assign or to report."""
    dense = type(given) in (Tensor, nn.Parameter, GlobalTensor) and given.layout == torch.strided
    return dense and given.shape == old.shape and not given.is_meta
