"""Torch calls that need more than to be written down: they look at values, or at autograd's state.

Each function here takes the recording, and the function that the forward called with its arguments.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from shardplan._torch import modes
from shardplan._torch.subclass import assert_async
from shardplan.capture import pins
from shardplan.capture.errors import CaptureError, NeedsValues, NotAnOp
from shardplan.capture.invocation import function_name, replaced, tensors_among
from shardplan.capture.metadata import getter
from shardplan.capture.stand_in import StandIn, exchange
from shardplan.eager.global_tensor import GlobalTensor, gather
from shardplan.errors import ShardplanError
from shardplan.kernels.bags import BAGS

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

BY_FUNCTION: dict[Any, Callable[..., Any]] = dict(pins.BY_FUNCTION)
PLAIN_FORMS: dict[str, Callable[..., Any]] = {}
"""By the full name of an `autograd.Function`: what computes the same with torch's own ops."""
FACTORIES = frozenset(
    getattr(torch, name) for name in ("empty", "zeros", "ones", "full", "arange", "eye", "linspace", "scalar_tensor")
)
"""These are written down. Other calls without a tensor, such as `randn`, just run, and give what one process gets."""
_SIZED_BY_VALUES = {"nonzero", "argwhere", "where", "unique", "unique_consecutive", "bincount", "__contains__"}
_SIZED_BY_VALUES |= {"repeat_interleave", "masked_select"}
_BAG_SIGNATURE, _INDEX_DTYPES = inspect.signature(F.embedding_bag), (torch.int32, torch.int64)
LOOKS = "looks at a tensor's values"
_NUMBERS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}


def _for(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(idiom: Callable[..., Any]) -> Callable[..., Any]:
        BY_FUNCTION.update(dict.fromkeys(functions, idiom))
        return idiom

    return register


@_for(Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__complex__)
@_for(Tensor.__index__, Tensor.equal, Tensor.allclose, Tensor.is_nonzero, Tensor.__format__, Tensor.__repr__)
@_for(torch.equal, torch.allclose, torch.is_nonzero, GlobalTensor.tolist)
def read(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if modes.is_transforming():
        return recording.record(function, args, kwargs)
    if function in _NUMBERS and (on_host := recording.on_host(args[0])) is not None:
        return function(on_host, *args[1:], **kwargs)
    args, kwargs = recording.read((tuple(args), dict(kwargs)), LOOKS)
    return (Tensor.tolist if function is GlobalTensor.tolist else function)(*args, **kwargs)


@_for(*FACTORIES)
def _factory(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("requires_grad") or kwargs.get("pin_memory"):
        return read(recording, function, args, kwargs)
    if kwargs.get("device") is None and modes.has_function_mode():
        kwargs = {**kwargs, "device": torch.get_default_device()}
    return recording.record(function, args, kwargs)


@_for(torch.tensor, torch.as_tensor, torch.asarray)
def _from_data(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], Tensor) and not kwargs.get("requires_grad"):
        return recording.record(function, args, kwargs)
    return read(recording, function, args, kwargs)


@_for(Tensor.new_tensor)
def _new_tensor(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    like = {"dtype": args[0].dtype, "device": recording.call(getter("device"), args[0])}
    given = {name: value for name, value in kwargs.items() if value is not None}
    return recording.call(torch.tensor, *args[1:], **like | given)


@_for(torch.as_strided, Tensor.as_strided, torch.as_strided_scatter, Tensor.as_strided_scatter)
def _as_strided(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) > 3 + ("scatter" in function.__name__) or kwargs.get("storage_offset") is not None:
        return recording.run_for_real(function, args, kwargs, CaptureError("addresses memory by an offset"))
    return recording.record(function, args, kwargs)


@_for(Tensor.unsqueeze_, Tensor.squeeze_, Tensor.transpose_, Tensor.t_)
def _reshape_in_place(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The object becomes a view of what it was."""
    x = args[0]
    if type(x) is not StandIn:
        return recording.run_for_real(function, args, kwargs, NotAnOp("changes a tensor's shape in place"))
    view = recording.record(getattr(Tensor, function.__name__.removesuffix("_")), args, kwargs)
    if type(x) is not StandIn:
        return function(*args, **kwargs)
    return exchange(x, view)


@_for(getter("requires_grad"))
def _requires_grad(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> bool:
    (x,) = args
    if type(x) is StandIn:
        recording.writer.refresh(variable := recording.writer.variable(x))
        return variable.meta.requires_grad
    real = recording.writer.reals.get(id(x))
    return real.meta.requires_grad if real else function(x)


@_for(getter("data"))
def _data(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A real tensor's `data` has its own count of writes, which `detach` would not."""
    return recording.record(Tensor.detach, args, kwargs) if recording.is_pending(args[0]) else function(*args)


@_for(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    recording.run_for_real(set_data, args, kwargs, NotAnOp("assigns to a tensor's data"))


def set_data(x: Tensor, new: Tensor) -> None:
    """A plain tensor can't take over a global one's memory."""
    x.data = new if isinstance(x, GlobalTensor) else gather(new.detach())


@_for(*map(getter, ("grad", "grad_fn", "is_leaf", "retains_grad", "_version", "_base", "output_nr")))
def _autograd_state(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    (x,) = args
    name = function_name(function)
    if type(x) is StandIn and name in ("grad", "grad_fn", "is_leaf", "retains_grad"):
        trained = recording.call(getter("requires_grad"), x)
        if name != "grad_fn" or not trained:
            return {"is_leaf": not trained, "retains_grad": False}.get(name)
    if not recording.is_pending(x):
        return function(x)
    return recording.run_for_real(function, args, kwargs, NotAnOp(f"reads a tensor's {name}"))


@_for(Tensor.register_hook, Tensor.retain_grad, Tensor.register_post_accumulate_grad_hook, Tensor.requires_grad_)
@_for(Tensor.backward, torch.autograd.backward, torch.autograd.grad, Tensor.detach_, Tensor.numpy, Tensor.__array__)
def _about_tensors(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return recording.run_for_real(function, args, kwargs, NotAnOp(f"calls {function_name(function)}"))


@_for(modes.apply_function)
def _apply_function(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its backward is Python, which must run when the gradient arrives."""
    cls, *given = args
    if plain_form := PLAIN_FORMS.get(f"{cls.__module__}.{cls.__qualname__}"):
        with recording:
            return plain_form(*given, **kwargs)
    is_checkpoint = cls is CheckpointFunction and torch.is_grad_enabled()
    if is_checkpoint and not recording.stopped and recording.plans_checkpoints() and not recording.has_hooked_weights():
        run, _, *arguments = given
        if any(recording.call(getter("requires_grad"), x) for x in arguments if isinstance(x, Tensor)):
            with recording.checkpointing():
                return run(*arguments)
    return recording.run_for_real(modes.apply_unseen, args, kwargs, _applies(cls))


def _applies(cls: type) -> CaptureError:
    kind = NotAnOp if cls.__module__.startswith("torch.") and cls is not CheckpointFunction else CaptureError
    return kind(f"applies the Function {cls.__name__}")


@_for(modes.announce_function)
def _announce_function(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    (cls,) = args
    if (pack := modes.pack_hook()) and modes.is_checkpoints(pack) and recording.plans_checkpoints():
        raise ShardplanError(
            f"On torch {torch.__version__}, an `apply` that was stored earlier can't be planned inside a checkpoint. "
            f"Write {cls.__name__}.apply(...) where it is called."
        )
    recording.run_tape(str(_applies(cls)))


@_for(modes.function_forward)
def _function_forward(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls, *given = args
    if not recording.is_rehearsal:
        return recording.run_for_real(function, args, kwargs, _applies(cls))
    with torch.enable_grad():  # Its operands are still stand-ins, whose gradients autograd can't see.
        operands = given[1:] if given and isinstance(given[0], FunctionCtx) else given
        return recording.run_for_real(modes.apply_unseen, (cls, *operands), kwargs, _applies(cls))


@_for(F.one_hot)
def _one_hot(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """torch's own looks at the values to check them."""
    named = dict(zip(("input", "num_classes"), args, strict=False)) | dict(kwargs)
    x, count = named.get("input", named.get("tensor")), named.get("num_classes", -1)
    if not isinstance(x, Tensor) or x.dtype != torch.int64 or not x.numel():
        return read(recording, function, args, kwargs)
    call = recording.call
    count = call(Tensor.item, count) if isinstance(count, Tensor) else count
    if count == -1:
        count = call(Tensor.item, call(Tensor.max, x)) + 1
    call(assert_async, call(Tensor.all, call(Tensor.ge, x, 0)), "Class values must be non-negative.")
    smaller = call(Tensor.all, call(Tensor.lt, x, count))
    call(assert_async, smaller, "Class values must be smaller than num_classes.")
    classes = call(torch.arange, count, device=call(getter("device"), x))
    return call(Tensor.long, call(Tensor.eq, call(Tensor.unsqueeze, x, -1), classes))


@_for(F.embedding_bag)
def _embedding_bag(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dense sums and means, with arguments that torch accepts, become an op whose table can be split."""
    given = _BAG_SIGNATURE.bind(*args, **kwargs)
    given.apply_defaults()
    ids, table, offsets, norm, _, by_count, mode, sparse, scales, has_end, padding = given.arguments.values()
    is_plain = norm is None and not (by_count or sparse) and mode in (("sum", "mean") if scales is None else ("sum",))
    is_plain = is_plain and table.ndim == 2 and table.dtype.is_floating_point and not ids.is_nested
    if offsets is None:
        fits, has_end = ids.ndim == 2, False
    else:
        fits = ids.ndim == offsets.ndim == 1 and offsets.shape[0] > has_end and offsets.dtype in _INDEX_DTYPES
    fits &= ids.dtype in _INDEX_DTYPES and (scales is None or (scales.shape, scales.dtype) == (ids.shape, table.dtype))
    if not (is_plain and fits and (padding is None or -table.shape[0] <= padding < table.shape[0])):
        return recording.record(function, args, kwargs)
    padding = -1 if padding is None else padding % table.shape[0]
    return recording.call(BAGS, table, ids, offsets, scales, padding, bool(has_end), mode == "mean")


@_for(F.ctc_loss)
def _ctc_loss(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The lengths decide the size of what the backward keeps."""
    named = dict(zip(("log_probs", "targets", "input_lengths", "target_lengths"), args, strict=False))
    named |= kwargs
    for name in ("input_lengths", "target_lengths"):
        if isinstance(named.get(name), Tensor):
            named[name] = recording.read(named[name], LOOKS).flatten().tolist()
    leading = [named.pop(name) for name in ("log_probs", "targets", "input_lengths", "target_lengths")]
    return recording.record(function, (*leading, *args[4:]), named)


@_for(Tensor.__getitem__, Tensor.__setitem__)
def _index(recording: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    index = args[1]
    if type(index) is np.ndarray or (type(index) is tuple and np.ndarray in map(type, index)):
        args = args[0], replaced(lambda x: torch.tensor(x) if type(x) is np.ndarray else x, index), *args[2:]
    return recording.record(function, args, kwargs)


def with_values(recording: Any, function: Any, args: Args, kwargs: Kwargs, obstacle: NeedsValues) -> Any:
    """For a call that can't be traced without data: get the few values that it needs, and keep it on the tape."""
    name, tensors = function_name(function), list({id(x): x for x in tensors_among((args, dict(kwargs)))}.values())
    if name in ("__getitem__", "__setitem__") and any(map(_is_mask, tensors_among(args[1]))):
        if (index := _without_masks(recording, args[0], args[1])) is not None:
            return recording.call(function, args[0], index, *args[2:])
    trained = {id(x) for x in tensors if torch.is_grad_enabled() and recording.call(getter("requires_grad"), x)}
    if obstacle.operand is not None:
        x = tensors[obstacle.operand]
        is_self = bool(args) and x is args[0] and getattr(Tensor, name, None) is function
        if id(x) not in trained and not is_self:
            number = recording.read(x, LOOKS).item()
            args, kwargs = replaced(lambda each: number if each is x else each, (tuple(args), dict(kwargs)))
            return recording.call(function, *args, **kwargs)
    if name in _SIZED_BY_VALUES and "out" not in kwargs:
        if name == "masked_select" and trained and len(args) == 2:
            x, mask = recording.call(torch.broadcast_tensors, *args)
            return recording.call(Tensor.__getitem__, x, mask)
        if name == "repeat_interleave" and trained:
            return _repeat_interleave(recording, *args, **kwargs)
        if name != "unique" or not trained:
            return read(recording, function, args, kwargs)
    return recording.run_for_real(function, args, kwargs, obstacle)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _without_masks(recording: Any, x: Tensor, index: Any) -> tuple[Any, ...] | None:
    """The same index with each mask's positions in its place, or None if a mask does not fit."""
    items = index if isinstance(index, tuple) else (index,)
    widths = [item.ndim if _is_mask(item) else int(item is not None and not isinstance(item, bool)) for item in items]
    result, dim = [], 0
    for item, width in zip(items, widths, strict=True):
        if item is ...:
            width = x.ndim - sum(widths) + 1
        if not _is_mask(item):
            result.append(item)
        elif width and item.shape == x.shape[dim : dim + width]:
            result += recording.read(item, "indexes by a mask").nonzero().T.contiguous().unbind()
        else:
            return None
        dim += width
    return None if any(map(_is_mask, tensors_among(result))) else tuple(result)


def _repeat_interleave(recording: Any, input: Tensor, repeats: Any, dim: int | None = None, **kwargs: Any) -> Any:
    x = input if dim is not None else recording.call(Tensor.flatten, input)
    positions = torch.arange(x.shape[dim or 0], device=recording.call(getter("device"), x))
    index = positions.repeat_interleave(recording.read(repeats, LOOKS), **kwargs)
    return recording.call(Tensor.index_select, x, dim or 0, index)
