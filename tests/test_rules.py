"""Every rule gives the whole op's result on shards, and prices the documented work."""

import pytest
import torch
from support.compare import assert_same_step, pair, whole_mesh
from support.stand_ins import cuda_stand_ins

import shardplan as sp
import shardplan.moe  # It registers every rule.
from shardplan import B, P, Rule, S, sample
from shardplan.layout.signatures import Linear, Split
from shardplan.ops import registry
from shardplan.ops.calls import call_of

aten = torch.ops.aten


@pytest.fixture(scope="module", autouse=True)
def _stand_ins():
    with cuda_stand_ins():
        yield


@pytest.fixture
def own_rules(monkeypatch):
    """Rules that the test registers are gone after it."""
    before = dict(registry.entries)
    yield
    registry.entries.clear()
    registry.entries.update(before)
    registry.rules_changed()


@pytest.mark.parametrize("op", list(registry.entries), ids=str)
def test_rule_passes_the_oracle(op):
    assert sp.check_rule(op) > 0


def _skips_the_collective(shard, x):
    return x.amax() if shard.sizes.n == 1 else shard.gather(x.amax()).amax()


WRONG_RULES = {
    "a summed factor taken as split": (aten.mm, Rule("m k, k n -> m n", split="k"), sample((3, 4), (4, 5))),
    "both sides partial": (aten.mm, Rule("m k, k n -> m n", linear_in=[{0, 1}]), sample((3, 4), (4, 5))),
    "a bias added on each rank": (aten.addmm, Rule("n, m k, k n -> m n", summed="k"), sample((5,), (3, 4), (4, 5))),
    "softmax along a split": (aten._softmax, Rule("m n -> m n", split="n"), sample((3, 4), 1, False)),
    "a sum of the shards' means": (aten.mean, Rule("n ->", summed="n"), sample((5,))),
    "P through a maximum": (aten.relu, Rule("n -> n", linear_in=[{0}]), sample((9,))),
    "a skipped collective": (aten.max, Rule("n ->", exchanged="n", local=_skips_the_collective), sample((3,))),
}


@pytest.mark.parametrize("fault", WRONG_RULES)
def test_oracle_rejects_a_planted_fault(own_rules, fault):
    packet, wrong, arguments = WRONG_RULES[fault]
    sp.rule(packet.default, samples=[arguments])(lambda: wrong)
    with pytest.raises(sp.ShardplanError, match=rf"The rule for {packet.default} .* is wrong on Mesh"):
        sp.check_rule(packet.default)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sp.rule(aten.add_.Tensor)(lambda: None), "changes none of its arguments"),
        (lambda: sp.rule(torch.mm)(lambda: None), "such as torch.ops.aten.mm.default"),
        (lambda: sp.check_rule(aten.linalg_inv_ex.default), "has no rule"),
        (lambda: sp.check_rule(aten.sin.default), "no samples"),
    ],
)
def test_misuse_is_explained(own_rules, attempt, message):
    with pytest.raises(sp.ShardplanError, match=message):
        attempt()


def test_a_pattern_that_does_not_fit_is_explained(own_rules):
    sp.rule(aten.mm.default)(lambda: Rule("m k, n k -> m n"))
    with pytest.raises(sp.ShardplanError, match=r"The rule for aten\.mm\.default is wrong"):
        sp.check_rule(aten.mm.default, [sample((3, 4), (4, 5))])


def works(op, *args, ranks=4):
    """The work of a call: whole, under each factor's split, and under P."""
    args = [torch.empty(each) if isinstance(each, tuple) else each for each in args]
    bound, mesh = registry.bind(call_of(op, args, {}, op(*args))), sp.Mesh(ranks)
    names = {None: "whole"} | {
        c: c.factor if isinstance(c, Split) else "P" for c in (*bound.splits, *bound.declared_linear)
    }
    return {name: bound.work(bound.signature((choice,), mesh), mesh) for choice, name in names.items()}


def conv(x, weight, stride=1, transposed=False, groups=1):
    return x, weight, None, [stride] * 2, [1, 1], [1, 1], transposed, [0, 0], groups


def test_conv_work():
    found = works(aten.convolution.default, *conv((8, 3, 32, 32), (16, 3, 3, 3)))
    assert found == {"whole": 7_077_888, "n": 1_769_472, "o": 1_769_472, "i": 7_077_888 // 3}


def test_conv_work_counts_groups():
    found = works(aten.convolution.default, *conv((2, 8, 5, 5), (12, 2, 3, 3), groups=4))
    assert (found["whole"], found["g"]) == (2 * 9 * 2 * 2 * 12 * 25, 2 * 9 * 2 * 2 * 3 * 25)


def test_a_strided_conv_costs_what_its_transpose_and_each_gradient_do():
    x, weight, y = (2, 4, 9, 9), (6, 4, 3, 3), (2, 6, 5, 5)
    forward = works(aten.convolution.default, *conv(x, weight, 2))["whole"]
    assert forward == 2 * 9 * 4 * 2 * 6 * 25
    assert works(aten.convolution.default, *conv(y, weight, 2, transposed=True))["whole"] == forward
    for mask in ([True, False, False], [False, True, False], [True, True, False]):
        assert works(aten.convolution_backward.default, y, *conv(x, weight, 2), mask)["whole"] == sum(mask) * forward


def test_pool_work_and_partial_sums():
    most, average = (
        works(op.default, (8, 16, 32, 32), [2, 2]) for op in (aten.max_pool2d_with_indices, aten.avg_pool2d)
    )
    assert list(most.values()) == [131_072, 32_768, 32_768]
    assert average == {**most, "P": 131_072}


def test_matmul_work():
    assert works(aten.mm.default, (64, 128), (128, 256)) == {
        **dict.fromkeys(["whole", "P"], 4_194_304),
        **dict.fromkeys("mnk", 1_048_576),
    }
    found = works(aten.matmul.default, (16, 32), (4, 32, 8))
    assert (found.pop("whole"), found.pop("P"), list(found.values())) == (32_768, 32_768, [8_192] * 4)


def test_softmax_work():
    assert list(works(aten._softmax.default, (8, 4, 16, 16), -1, False).values()) == [81_920] + [20_480] * 3


def test_work_is_that_of_the_largest_shard():
    assert works(aten.mm.default, (5, 2), (2, 3))["m"] == 2 * 2 * 2 * 3


def test_views_are_free_and_other_ops_count_entries():
    assert set(works(aten.view.default, (8, 4), [32]).values()) == {0}
    assert works(aten.add.Tensor, (8, 4), (4,))["whole"] == 32 + 4 + 32


def test_matmul_signatures():
    a, b = torch.empty(4, 6), torch.empty(6, 8)
    bound = registry.bind(call_of(aten.mm.default, (a, b), {}, a @ b))
    choices = (Split("m"), Split("n"), Split("k"), Linear((0,)), Linear((1,)))
    assert set(choices) == {*bound.splits, *bound.declared_linear}
    assert list(map(bound.sbps, choices)) == [(S(0), B, S(0)), (B, S(1), S(1)), (S(1), S(0), P), (P, B, P), (B, P, P)]


def use_a_custom_op():
    @torch.library.custom_op("shardplan_tests::weighted_rows", mutates_args=())
    def weighted_rows(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        assert x.is_contiguous()
        return (x * weight).sum(1)

    weighted_rows.register_fake(lambda x, weight: x.new_empty(x.shape[0]))
    weighted_rows.register_autograd(
        lambda ctx, grad: (grad[:, None] * ctx.saved_tensors[1], grad @ ctx.saved_tensors[0]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    class Model(torch.nn.Linear):
        def forward(self, x):
            return weighted_rows(super().forward(x), self.bias)

    x, weight = torch.randn(5, 4), torch.randn(4)
    split = sp.distribute(x, mesh=whole_mesh(), sbp=S(0))
    assert weighted_rows(split, weight).sbp == (B,)
    parallel, plain = pair(Model(4, 6), x)
    assert list(sp.plan_of(parallel).without_rule) == ["shardplan_tests.weighted_rows.default"]
    assert_same_step(parallel, plain, x)

    @sp.rule(weighted_rows, samples=[sample((5, 4), (4,))])
    def rule(x, weight):
        return Rule("m k, k -> m", split="m", summed="k", work=lambda local: 2 * local.m * local.k)

    assert sp.check_rule(weighted_rows) > 0
    assert weighted_rows(split, weight).sbp == (S(0),)
    torch.testing.assert_close(sp.gather(weighted_rows(split.to_global(S(1)), weight)), x @ weight)
    parallel, plain = pair(Model(4, 6), x)
    assert not sp.plan_of(parallel).without_rule
    assert_same_step(parallel, plain, x)


def test_a_custom_op_runs_replicated_until_it_has_a_rule(ranks):
    ranks(2).run(use_a_custom_op)
