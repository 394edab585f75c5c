"""Matrix products. Their work is 2·batch·m·k·n."""

from __future__ import annotations

from shardplan.layout.rule import LocalSizes, Rule, TensorSpec
from shardplan.ops.notation import words
from shardplan.ops.registry import aten, rule
from shardplan.ops.samples import sample


def _work(local: LocalSizes) -> int:
    return 2 * local.outputs[0] * local.k


@rule(aten.mm.default, samples=[sample((6, 4), (4, 5)), sample((1, 7), (7, 2))])
@rule(aten.bmm.default, samples=[sample((3, 2, 4), (3, 4, 5))])
@rule(aten.mv.default, samples=[sample((3, 4), (4,))])
@rule(aten.dot.default, samples=[sample((5,), (5,))])
@rule(
    aten.matmul.default, samples=[sample((2, 3), (4, 3, 2)), sample((2, 1, 2, 3), (3, 3, 2)), sample((3,), (2, 3, 4))]
)
def matmul(a: TensorSpec, b: TensorSpec) -> Rule:
    m, n = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    return Rule(
        f"... {m} k, ... k {n} -> ... {m} {n}",
        split="... m n",
        summed="k",
        # One at a time: a product of two partial sums would lose its cross terms.
        linear_in=[{"a"}, {"b"}],
        work=_work,
        kind="matmul",
    )


@rule(aten.addmm.default, samples=[sample((5,), (3, 4), (4, 5)), sample((3, 1), (3, 2), (2, 2), beta=2, alpha=3)])
@rule(aten.baddbmm.default, samples=[sample((3, 1, 5), (3, 2, 4), (3, 4, 5)), sample((), (3, 2, 4), (3, 4, 5))])
def biased_matmul(bias: TensorSpec, a: TensorSpec, b: TensorSpec) -> Rule:
    batch = "batch" * (a.ndim == 3)
    return Rule(
        f"{words(['batch', 'm', 'n'][3 - bias.ndim :])}, {batch} m k, {batch} k n -> {batch} m n",
        split="batch m n",
        summed="k",
        linear_in=[{"bias", "a"}, {"bias", "b"}],
        addends={"bias"},
        work=_work,
        kind="matmul",
    )
