"""`inputs="local"`: which torch calls on a rank's own rows are proven to be that rank's share of one process's call.

A rule takes the claims about a call's operands, and gives the claim about its results, or None if there is no proof.
A call without a rule has none.

A number that a script takes from its batch, such as `len(y)`, looks like any other. So a sum may not be scaled at all,
and a mean only by a number that is the same on all ranks and is not their number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.job import Job
from shardplan.engine.local_backward import Constant, value_text
from shardplan.ops.calls import tensors_in


@dataclass(frozen=True)
class Rows:
    """One process's tensor is the ranks' tensors joined along `dim`, if all ranks have the same `constants`."""

    job: Job
    counts: tuple[int, ...]
    """How many rows each rank passed the model."""
    dim: int = 0
    constants: frozenset[Constant] = frozenset()
    depth: int = 0
    scaled: bool = False


@dataclass(frozen=True)
class Total:
    """A linear function of sums and means over this rank's rows."""

    has_sum: bool
    sizes: frozenset[float]
    """The numbers of rows and entries that a script could have counted on any rank alike."""


@dataclass(frozen=True)
class Reduction:
    """A sum over `rows`, or a mean in which this rank's rows have `weight`."""

    rows: Rows
    weight: float | None
    total: Total


@dataclass(frozen=True)
class RowCall:
    """A call that has run on plain tensors."""

    name: str
    place: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor
    """The first, if there are several."""
    claims: Mapping[int, Rows | Total]
    """By a tensor's id."""

    @property
    def operands(self) -> list[Tensor]:
        return list(tensors_in((*self.args, *self.kwargs.values())))

    @property
    def numbers(self) -> list[float]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, int | float)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


Rule = Callable[[RowCall, Rows], Rows | Reduction | None]
RULES: dict[str, Rule] = {}

_TIMES, _OVER = {"mul", "rmul", "multiply"}, {"div", "truediv", "divide", "true_divide"}
_ADDS = {"add", "radd", "sub", "rsub", "subtract"}
_COPIES = "clone contiguous detach data to type type_as float double half bfloat16 long int bool cpu cuda"
_RESHAPES = "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze"
_LINEAR = {*_ADDS, *f"{_COPIES} {_RESHAPES} neg negative sum mean stack cat".split()}


def prove(call: RowCall) -> Rows | Total | Reduction | None:
    totals = [claim for claim in call.claims.values() if isinstance(claim, Total)]
    rows = [claim for claim in call.claims.values() if isinstance(claim, Rows)]
    if "alpha" in call.kwargs and call.name in _ADDS:
        return None
    if totals:
        return None if rows else _of_totals(call, totals)
    if len({(each.counts, each.dim) for each in rows}) > 1:
        return None
    if call.name not in _COPIES.split() and any(x.requires_grad and id(x) not in call.claims for x in call.operands):
        return None  # It would get the gradient of this rank's rows alone.
    constants = frozenset().union(*(each.constants for each in rows))
    depth, scaled = 1 + max(each.depth for each in rows), any(each.scaled for each in rows)
    return RULES[call.name](call, Rows(rows[0].job, rows[0].counts, rows[0].dim, constants, depth, scaled))


def _of_totals(call: RowCall, totals: Sequence[Total]) -> Total | None:
    total = Total(any(each.has_sum for each in totals), frozenset().union(*(each.sizes for each in totals)))
    if call.name in _LINEAR:
        return total
    scales = call.name in _TIMES | _OVER and len(call.operands) == 1 and call.args and call.args[0] is call.operands[0]
    if not scales or call.kwargs.get("rounding_mode") or total.has_sum:
        return None
    # A mean times a count is meant as a sum. A mean over a number is how gradients are accumulated.
    factors = [1 / x if x and call.name in _OVER else x for x in call.numbers]
    return None if _may_be_a_count([x for x in factors if abs(x) > 1], total.sizes) else total


def _may_be_a_count(numbers: Iterable[float], sizes: Iterable[float]) -> bool:
    return any(math.isclose(abs(x), size) or math.isclose(abs(x) * size, 1) for x in numbers for size in sizes)


def _sizes(rows: Rows, *own: float) -> frozenset[float]:
    """With unequal numbers of rows, a count shows itself by differing between ranks."""
    counts = {count for count in rows.counts if count}
    alone = sum(map(bool, rows.counts)) == 1
    if alone or len(counts) != 1 or not rows.counts[rows.job.rank]:
        return frozenset()
    return frozenset({*counts, *own})


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _with_constants(call: RowCall, rows: Rows, values: Iterable[Any]) -> Rows:
    """None stands for an operand that is no constant."""
    texts = [value_text(x) if isinstance(x, Tensor) else None if x is None else repr(x) for x in values]
    new = {Constant(call.place, (rows.depth, index), text) for index, text in enumerate(texts) if text is not None}
    return replace(rows, constants=rows.constants | new)


def _row_shape(x: Tensor, dim: int) -> tuple[int, ...]:
    return (*x.shape[:dim], *x.shape[dim + 1 :])


def _broadcast(call: RowCall, rows: Rows, shape: Sequence[int], operands: Sequence[Tensor]) -> Rows | None:
    """For operands that broadcast to `shape`. A plain one is data if it has the rows' dim, and else a constant."""
    constants: list[Tensor | None] = []
    for x in operands:
        dim = rows.dim - len(shape) + x.ndim
        has_rows = not shape or (dim >= 0 and x.shape[dim] == shape[rows.dim])
        if id(x) in call.claims and not (has_rows and (x.ndim == len(shape) or math.prod(shape) == 1)):
            return None
        constants.append(None if has_rows else x)
    return _with_constants(call, rows, [*constants, *call.numbers])


@_rule(_COPIES)
def _copy(call: RowCall, rows: Rows) -> Rows | None:
    return rows


@_rule(" ".join([*_ADDS, *_TIMES, *_OVER]))
@_rule("rdiv rtruediv neg negative abs absolute pow rpow square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10")
@_rule("log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc sigmoid logit sign floor ceil round lerp")
@_rule("clamp clamp_min clamp_max clip maximum minimum logaddexp xlogy nan_to_num masked_fill where dropout")
@_rule("relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign log_sigmoid hardtanh hardswish")
@_rule("eq ne lt le gt ge isnan isinf isfinite invert and or xor logical_not logical_and logical_or")
def _pointwise(call: RowCall, rows: Rows) -> Rows | None:
    if call.name == "where" and len(call.args) + len(call.kwargs) == 1:
        return None
    if call.name in {*_TIMES, *_OVER, "rdiv", "rtruediv"}:
        single = [x for x in call.operands if id(x) not in call.claims and x.numel() == 1]
        factors = [*call.numbers, *(x.item() for x in single if not x.ndim or x.ndim < call.result.ndim)]
        if _may_be_a_count(factors, _sizes(rows, call.result.numel())):
            return None
        rows = replace(rows, scaled=rows.scaled or bool(factors))
    return _broadcast(call, rows, call.result.shape, call.operands)


@_rule(_RESHAPES)
def _reshape(call: RowCall, rows: Rows) -> Rows | None:
    """Entries keep their order, so it is enough that no row of the result mixes samples."""
    x, result, own = call.operands[0], call.result, rows.counts[rows.job.rank]
    if rows.dim or (call.name == "unsqueeze" and call.argument(1, "dim") % result.ndim == 0):
        return None
    if own and result.ndim and len(result) % own and result.shape[:1] != x.shape[:1] and result.ndim > 1:
        return None
    return _with_constants(call, rows, [_row_shape(result, 0)])


@_rule("transpose swapaxes permute")
def _transpose(call: RowCall, rows: Rows) -> Rows | None:
    dims, ndim = [*call.args[1:], *call.kwargs.values()], call.result.ndim
    dims = [dim % max(ndim, 1) for dim in (dims[0] if isinstance(dims[0], Sequence) else dims)]
    if call.name == "permute":
        return replace(rows, dim=dims.index(rows.dim))
    return replace(rows, dim=sum(dims) - rows.dim) if rows.dim in dims else rows


# The position of each op's `dim`, and its default.
_DIMS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp", "cumsum", "prod", "sum", "mean", "std", "var"], (1, None)),
    **dict.fromkeys(["amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "flip"], (1, None)),
    **dict.fromkeys(["select", "narrow", "gather", "unbind", "cat", "stack"], (1, None)),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm", "take_along_dim", "chunk", "split"], (2, None)),
    **dict.fromkeys(["normalize", "cosine_similarity"], (2, 1)),
    "sort": (1, -1),
    "topk": (2, -1),
}


def _dims_of(call: RowCall) -> list[int] | None:
    """The dims that the op works along; None for all of them, or if the argument is not dims."""
    position, default = _DIMS[call.name]
    dims = call.argument(position, "axis" if "axis" in call.kwargs else "dim", default)
    dims = list(dims) if isinstance(dims, Sequence) else [dims]
    if not dims or any(type(dim) is not int for dim in dims):
        return None
    ndim = call.result.ndim if call.name == "stack" else call.operands[0].ndim
    return [dim % max(ndim, 1) for dim in dims]


@_rule(" ".join(_DIMS))
def _along_dims(call: RowCall, rows: Rows) -> Rows | Reduction | None:
    x, dims = call.operands[0], _dims_of(call)
    if dims is None or rows.dim in dims:
        if call.name == "sum":
            return _reduction(rows, None, x)
        return _reduction(rows, x.numel(), x) if call.name == "mean" else None
    if call.result.ndim != x.ndim and min(dims) < rows.dim:
        return None
    for each in call.operands:
        if each.ndim != x.ndim or each.shape[rows.dim] != x.shape[rows.dim]:
            return None
    return _with_constants(call, rows, [_row_shape(call.result, rows.dim), *call.numbers])


def _reduction(rows: Rows, weight: float | None, x: Tensor) -> Reduction | None:
    if weight is None and rows.scaled:
        return None
    return Reduction(rows, weight, Total(weight is None, _sizes(rows, x.numel(), weight or x.numel())))


@_rule("getitem")
def _index(call: RowCall, rows: Rows) -> Rows | None:
    x, index = call.args
    first, *rest = (index if isinstance(index, tuple) else (index,)) or (slice(None),)
    if rows.dim or id(x) not in call.claims or not x.ndim:
        return None
    plain = all(each is None or each is ... or type(each) in (int, slice) for each in rest)
    if first is ...:
        by_row = plain and sum(each is not None for each in rest) < x.ndim
    elif isinstance(first, slice):
        by_row = plain and first == slice(None)
    elif isinstance(first, Tensor) and first.dtype == torch.bool:
        by_row = plain and first.ndim > 0
    else:  # As in x[torch.arange(len(x)), labels].
        in_order = isinstance(first, Tensor | range | list) and torch.as_tensor(first).tolist() == list(range(len(x)))
        by_row = in_order and len(rest) == 1 and isinstance(rest[0], Tensor) and rest[0].shape == x.shape[:1]
        rest = []
    return _with_constants(call, rows, [_row_shape(call.result, 0), rest]) if by_row else None


def _loss(call: RowCall, rows: Rows | None, weight: float) -> Rows | Reduction | None:
    """`weight` is what a mean divides by, up to a factor that is the same on all ranks."""
    if rows is None or call.kwargs.get("size_average") is not None or call.kwargs.get("reduce") is not None:
        return None
    reduction = call.kwargs.get("reduction")
    if reduction == "none":
        return rows
    if reduction == "sum":
        return _reduction(rows, None, call.args[0])
    return _reduction(rows, weight, call.args[0]) if reduction in ("mean", "batchmean") else None


@_rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss gaussian_nll_loss soft_margin_loss")
@_rule("binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss margin_ranking_loss")
def _entrywise_loss(call: RowCall, rows: Rows) -> Rows | Reduction | None:
    if call.kwargs.get("weight") is not None and not call.name.startswith("binary"):
        return None
    shape = torch.broadcast_shapes(*(x.shape for x in call.operands))
    if rows.dim and call.kwargs.get("reduction") == "batchmean":
        return None
    return _loss(call, _broadcast(call, rows, shape, call.operands), math.prod(shape))


@_rule("cross_entropy nll_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss")
@_rule("cosine_embedding_loss triplet_margin_loss")
def _loss_by_sample(call: RowCall, rows: Rows) -> Rows | Reduction | None:
    x, target, classes = call.args[0], call.args[1], call.kwargs.get("weight")
    if rows.dim or x.ndim < 2 or id(classes) in call.claims:
        return None
    if any(each.shape[:1] != x.shape[:1] for each in call.operands if each is not classes):
        return None
    weight: float = x.numel()
    if call.name in ("cross_entropy", "nll_loss") and not target.is_floating_point():
        counted = target[target != call.kwargs["ignore_index"]]
        weight = len(counted) if classes is None else float(classes[counted.long()].sum())
    return _loss(call, _with_constants(call, rows, [classes, *call.numbers]), weight)


@_rule("ctc_loss")
def _ctc_loss(call: RowCall, rows: Rows) -> Rows | Reduction | None:
    x = call.args[0]
    if rows.dim != 1 or x.ndim != 3 or list(call.claims) != [id(x)]:
        return None
    return _loss(call, replace(_with_constants(call, rows, call.numbers), dim=0), x.shape[1])
