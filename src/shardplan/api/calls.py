"""Making sure that all ranks make the same call of a model or of a submodule, before it can corrupt anything."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplan._torch import autograd
from shardplan.api.leaves import argument_name, by_key, leaves
from shardplan.api.replicas import check_replicas_when_due
from shardplan.comm import world
from shardplan.comm.agreement import require_same
from shardplan.core.strides import memory_order
from shardplan.tensor import stream
from shardplan.tensor.global_tensor import GlobalTensor

_SCALARS = (bool, int, float, complex, str, type(None), torch.dtype)
SAME_BATCH = (
    "Every rank must make the same call, with the same global batch. If each rank loads its own rows, as with a "
    'DistributedSampler, pass parallelize inputs="local"; otherwise seed the data loader alike on all ranks.'
)


def call_facts(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """All that ranks must agree on in a call, but for the data."""
    return {argument_name(path): describe(item) for path, item in leaves(by_key(args, kwargs))}


def describe(item: Any) -> str:
    if not isinstance(item, Tensor):
        return repr(item) if isinstance(item, _SCALARS) else type(item).__name__
    order = memory_order(item.shape, item.stride()) if item.layout == torch.strided else ()
    notes = [f"dims in the order {order}"] * (list(order) != sorted(order)) + ["requires grad"] * item.requires_grad
    notes += [f"sbp {item.sbp}"] if isinstance(item, GlobalTensor) else []
    return ", ".join([f"shape {tuple(item.shape)}", str(item.dtype), *notes])


def _checksum(x: Tensor) -> int:
    """A CRC of the sums of runs of words: one read of the data notices a changed entry, or rows in another order."""
    if x.layout != torch.strided or not x.numel():
        return 0
    dense = x.detach().resolve_conj().resolve_neg().permute(memory_order(x.shape, x.stride())).contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.int32 if dense.itemsize >= 4 else torch.uint8)
    if len(data) > 1 << 16:
        whole = len(data) // 256 * 256
        data = torch.cat([data[:whole].view(-1, 256).sum(1, dtype=torch.int32), data[whole:].int()])
    return zlib.crc32(data.cpu().numpy().data)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


def module_facts(module: nn.Module) -> dict[str, object]:
    """What a script may have changed in a model on some ranks only."""
    flags = {f"{name}.requires_grad": p.requires_grad for name, p in module.named_parameters()}
    return {**flags, **{f"{name or 'model'}.training": each.training for name, each in module.named_modules()}}


class Agreement(NamedTuple):
    key: int
    """For the random stream: the state of rank 0's generators, hashed."""
    same_generators: bool
    same_graph: bool


def agree_on_call(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Callable[[], Mapping[str, object]],
    device: torch.device,
    remedy: str,
    graph: int = 0,
) -> Agreement:
    """Raise on every rank unless all call `module` alike. When all is well, this is one small message."""
    key = stream.state_digest(stream.generators_of(device))
    if world.size() == 1:
        return Agreement(key, True, True)
    facts = {
        "the call": f"a forward of {type(module).__name__}",
        "whether gradients are on": torch.is_grad_enabled(),
        "autocast": autocast_state(),
        **call_facts(args, kwargs),
    }
    for path, x in leaves(by_key(args, kwargs)):
        if isinstance(x, Tensor) and not isinstance(x, GlobalTensor):
            facts[f"the values of {argument_name(path)}"] = f"checksum {_checksum(x):08x}"
    own = key, stream.state_digest([], python=True), graph
    rows = require_same({**facts, **state()}, remedy, own, lambda: {**facts, **module_facts(module)})
    check_replicas_when_due(module)
    return Agreement(rows[0][0], all(row[:2] == rows[0][:2] for row in rows), all(row[2] == graph for row in rows))


_open: list[object] = []
"""The parallelized models and submodules whose calls have begun and not ended."""
_outermost_submodule = contextlib.ExitStack()


@contextlib.contextmanager
def running_eagerly(module: nn.Module, agreement: Agreement, device: torch.device) -> Iterator[None]:
    """For a call that the ranks have agreed on."""
    _open.append(module)
    try:
        with stream.following_first_rank(stream.generators_of(device), python=True, agree=agreement.same_generators):
            yield
    finally:
        _open.pop()


@contextlib.contextmanager
def checking_submodules(model: nn.Module) -> Iterator[None]:
    """Unless the block raises, a submodule that the script calls by itself is from now on checked as the model is."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if module is not model and next(module.parameters(), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(_begin_submodule, with_kwargs=True, prepend=True))
                hooks.enter_context(module.register_forward_hook(_end_submodule, always_call=True))
        yield
        hooks.pop_all()


def _begin_submodule(module: nn.Module, args: Any, kwargs: Any) -> None:
    if _open or torch.compiler.is_compiling() or autograd.running_node_number() is not None:
        return  # A part of a checked call, or of its trace, or of its recomputation in the backward.
    if isinstance(parameter := next(module.parameters(), None), GlobalTensor):
        remedy = 'Every rank must call a submodule alike, with the same global batch, even under inputs="local".'
        agreement = agree_on_call(module, args, kwargs, lambda: module_facts(module), parameter.device, remedy)
        _outermost_submodule.enter_context(running_eagerly(module, agreement, parameter.device))


def _end_submodule(module: nn.Module, args: Any, output: Any) -> None:
    if _open and _open[-1] is module:
        _outermost_submodule.close()
