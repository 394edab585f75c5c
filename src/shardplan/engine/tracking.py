"""`inputs="local"`: following what a script computes from its rows, so that only proven gradients reach the model.

The script never holds the real tensor, but an alias whose own backward raises. A call with a proof (`row_rules`) runs
on the real tensors, and so passes that by. Any other use, even one that no Python sees, such as a custom `Function`,
takes the alias: its value is right, and a gradient through it is an error.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan._torch import autograd
from shardplan._torch.subclass import detached_as, without_torch_function
from shardplan.comm.default_job import default_job
from shardplan.comm.job import Job
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.engine import local_backward
from shardplan.engine.leaves import leaves, with_leaves
from shardplan.engine.row_rules import RULES, Reduction, RowCall, Rows, Total, prove
from shardplan.host.source import where_running

Claim = Rows | Total | str
"""What is proven of a tensor, or else the first op that had no proof."""

_UNSEEN = "a custom autograd Function, or a write in place"
_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad", "retains_grad"}
_WATCHING = {"register_hook", "retain_grad"}
_AS_PLAIN = {"repr", "format", "reduce_ex", "deepcopy"}
_SHAPE_ONLY = {f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_SHAPE_ONLY |= {f"new_{name}" for name in ("empty", "zeros", "ones", "full", "tensor")}
_SHAPE_OF_OTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class _Record(NamedTuple):
    real: Tensor
    claim: Claim
    version: int
    requires_grad: bool


class OwnRows(Tensor):
    """A tensor that is computed from this rank's rows of a model's output."""

    _record: _Record

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            job = default_job()
            try:
                return _call(job, function, tuple(args), kwargs or {}, sys._getframe(1))
            except Exception as error:
                # A loss, and not a metric, which one rank may compute alone.
                if torch.is_grad_enabled() and getattr(function, "__module__", None) == "torch.nn.functional":
                    job.report(error)
                raise


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, real: Tensor, job: Job, what: str) -> Tensor:
        ctx.job, ctx.what = job, what
        return detached_as(OwnRows, real)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        local_backward.refuse(ctx.job, ctx.what)


def tracked(job: Job, real: Tensor, claim: Claim) -> Tensor:
    """The alias of `real` that the script gets."""
    with without_torch_function():
        alias = _Alias.apply(real, job, claim if isinstance(claim, str) else _UNSEEN)
        trained = alias.requires_grad
        alias._record = _Record(real if trained else real.detach(), claim, autograd.version(real), trained)
    return alias


def untracked_rows(x: Any) -> Any:
    """`x` as a plain tensor that can be joined. Unless it is proven to be rows, a gradient through it still raises."""
    if not isinstance(x, OwnRows):
        return x
    with without_torch_function():
        claim = _claim_of(x)
        return x._record.real if isinstance(claim, Rows) and claim.dim == 0 else x.as_subclass(Tensor)


def _claim_of(x: OwnRows) -> Claim:
    record = vars(x).get("_record")
    if record is None or (record.version, record.requires_grad) != (autograd.version(x), x.requires_grad):
        return record.claim if record and isinstance(record.claim, str) else _UNSEEN
    return record.claim


def _name_of(function: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__iadd__`. Only torch's own functions have one."""
    owner = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
    name = getattr(owner, "__name__", "")
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"):
        return name[3:-2]
    return name.strip("_") if (getattr(owner, "__module__", None) or "torch").split(".")[0] == "torch" else repr(name)


def _real(path: Any, x: Any) -> Any:
    return x._record.real if isinstance(x, OwnRows) and not isinstance(_claim_of(x), str) else x


def _call(job: Job, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType) -> Any:
    name = _name_of(function)
    if name in _AS_PLAIN:
        return function(args[0].detach().requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
    if name in _AUTOGRAD:
        args, kwargs = with_leaves(_real, (args, kwargs))
        watched = args[1:2] if function is torch.autograd.grad else args[:1] if name in _WATCHING else ()
        for _, x in leaves((watched, kwargs.get("inputs"))):
            if isinstance(x, Tensor):
                local_backward.check_is_last(x)
        return function(*args, **kwargs)
    if name in _SHAPE_ONLY or (name in _SHAPE_OF_OTHER and not isinstance(args[0], OwnRows)):
        return function(*args, **kwargs)

    args, kwargs = with_leaves(lambda _, x: gather(x) if isinstance(x, GlobalTensor) else x, (args, kwargs))
    sources = [x for _, x in leaves((args, kwargs)) if isinstance(x, OwnRows)]
    claims = [_claim_of(x) for x in sources]
    unproven = next((claim for claim in claims if isinstance(claim, str)), None)
    if unproven or name not in RULES or "out" in kwargs or not args or not sources:
        return _run_unproven(job, function, args, kwargs, unproven or name, caller, located=bool(unproven))
    if _writes_first(function, kwargs) and not isinstance(args[0], OwnRows):
        return _write_to_plain(job, function, name, args, kwargs, caller)

    real_args, real_kwargs = with_leaves(_real, (args, kwargs))
    result = function(*real_args, **real_kwargs)
    results = [x for _, x in leaves(result) if isinstance(x, Tensor)]
    if not results:
        return result
    place = name + where_running(caller)
    proven = {id(x._record.real): claim for x, claim in zip(sources, claims, strict=True) if not isinstance(claim, str)}
    if name == "mul" and caller.f_globals.get("__name__") == "torch.amp.grad_scaler":
        proof: Rows | Total | Reduction | None = next(iter(proven.values()))
    else:
        with torch.no_grad():
            proof = prove(RowCall(name, place, real_args, real_kwargs, results[0], proven))
    if isinstance(proof, Reduction):
        _meet_in_backward(results[0], proof, place)
        proof = proof.total
    claim = proof or place
    if isinstance(args[0], OwnRows) and result is real_args[0] and result.requires_grad == args[0].requires_grad:
        if autograd.version(result) != args[0]._record.version:
            args[0]._record = args[0]._record._replace(claim=claim, version=autograd.version(result))
        return args[0]
    return with_leaves(lambda _, x: tracked(job, x, claim) if isinstance(x, Tensor) else x, result)


def _writes_first(function: Any, kwargs: Mapping[str, Any]) -> bool:
    name = function.__name__
    operator = name.startswith("__i") and name[3:-2] in RULES
    return operator or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def _write_to_plain(job: Job, function: Any, name: str, args: Any, kwargs: Mapping[str, Any], caller: FrameType) -> Any:
    """`total += loss` binds `total` to what is returned. The plain tensor that it was takes the alias."""
    result = None
    if name in ("add", "sub"):
        result = _call(job, getattr(torch, name), (args[0].clone(), *args[1:]), kwargs, caller).to(args[0].dtype)
    written = _run_unproven(job, function, args, kwargs, name, caller, located=False)
    return result if isinstance(result, OwnRows) and result.requires_grad else written


def _run_unproven(job: Job, function: Any, args: Any, kwargs: Any, what: str, caller: FrameType, located: bool) -> Any:
    result = function(*args, **kwargs)
    given = {id(x) for _, x in leaves((args, kwargs))}

    def track(path: Any, x: Any) -> Any:
        if type(x) is not Tensor or id(x) in given or x.layout != torch.strided or x.is_nested:
            return x
        return tracked(job, x, what if located else what + where_running(caller))

    return with_leaves(track, result)


def _meet_in_backward(result: Tensor, reduction: Reduction, place: str) -> None:
    if result.requires_grad:
        rows = reduction.rows
        result.register_hook(
            lambda grad: local_backward.through_reduction(
                rows.job, grad, place, rows.counts, rows.constants, reduction.weight
            )
        )
