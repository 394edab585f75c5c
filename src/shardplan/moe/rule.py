"""How experts may be split on an axis, and what that costs.

t   tokens are split, and experts replicated
h   each expert is split inside, which leaves P
e   experts are split; every rank sees all tokens and leaves P
r   tokens and experts are both split, and rows travel by all-to-all
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shardplan.layout.rule import LocalSizes, Rule, TensorSpec
from shardplan.moe.experts import (
    EXPERTS,
    EXPERTS_BACKWARD,
    PASSES_OF_AN_EXPERT,
    backward,
    busiest_expert,
    expected_rows,
    forward,
)
from shardplan.moe.gates import Clamped, is_interleaved
from shardplan.ops.registry import rule
from shardplan.ops.samples import integers, sample

_MOVING_AN_ENTRY = 60
"""Gathering an entry of a row and summing it back takes as long as so many of a matmul's operations."""


def _rule(
    x: TensorSpec,
    up: TensorSpec,
    down: TensorSpec,
    activation: str,
    side: str,
    passes: int,
    keep: bool,
    run: Callable[..., Any],
) -> Rule:
    """`side` is the pattern, with {} for the six operands. A pass is the matmuls of one forward."""
    (tokens, _), (experts, _, width) = x.shape, down.shape
    halves = up.shape[1] // max(width, 1)
    hidden = f"(h {halves})" if is_interleaved(activation) else f"({halves} h)"

    def entries(count: Callable[[LocalSizes], float]) -> Callable[[LocalSizes], float]:
        return lambda local: expected_rows(local, tokens, experts) * count(local)

    def scratch(local: LocalSizes) -> float:
        rows = expected_rows(local, tokens, experts)
        inner = PASSES_OF_AN_EXPERT * passes / 2 * local.h * busiest_expert(local, rows)
        return rows * local.d * (passes + 2 * (local.r < tokens)) + inner

    return Rule(
        side.format(f"t d, t k, t k, e {hidden} d, e d h, e {hidden}", hidden=hidden),
        summed="t e h",
        contiguous="e",
        paired={"r": ("t", "e")},
        kind="matmul",
        work=entries(lambda local: passes * local.d * (2 * (halves + 1) * local.h + _MOVING_AN_ENTRY)),
        exchange=lambda local: 2 * local.t * local.k * local.d,
        scratch=scratch,
        keeps=entries(lambda local: halves * local.h + local.d * (local.r < tokens)) if keep else None,
        local=run,
    )


_OPERANDS = (4, 2), integers((4, 2), 5, -1), (4, 2), (4, 4, 2), (4, 2, 2)
_CASES = [(None, "silu"), ((4, 4), Clamped(1.5, 1.0).name)]


def _ticket() -> torch.Tensor:
    return torch.zeros((), dtype=torch.uint8)


@rule(EXPERTS, samples=[sample(*_OPERANDS, *case, True) for case in _CASES])
def experts(x: TensorSpec, *, up: TensorSpec, down: TensorSpec, activation: str, keep: bool) -> Rule:
    return _rule(x, up, down, activation, "{} -> t d,", 1, keep, partial(forward, activation=activation, keep=keep))


@rule(
    EXPERTS_BACKWARD,
    samples=[sample((4, 2), *_OPERANDS, bias, _ticket, name, [True] * 4 + [bool(bias)]) for bias, name in _CASES],
)
def experts_backward(
    x: TensorSpec, *, up: TensorSpec, down: TensorSpec, activation: str, output_mask: Sequence[bool]
) -> Rule:
    pattern = "t d, {}, -> t d, t k, e {hidden} d, e d h, e {hidden}"
    return _rule(
        x, up, down, activation, pattern, 2, False, partial(backward, activation=activation, output_mask=output_mask)
    )
