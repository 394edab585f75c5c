"""What people shard for: bags of embeddings, experts with biases, long rows; and dropout's masks."""

import pytest
import torch
import transformers
from support import models
from support.compare import assert_same_step, pair, whole_mesh
from torch import nn

import shardplan as sp
from shardplan import B, S
from shardplan.kernels import library
from shardplan.layout.signatures import Split


class Bags(nn.Module):
    def __init__(self, rows=11, width=6):
        super().__init__()
        self.ragged = nn.EmbeddingBag(rows, width, mode="mean", padding_idx=-2)
        self.weighted = nn.EmbeddingBag(rows, width, mode="sum", include_last_offset=True)
        self.square = nn.EmbeddingBag(rows, width, mode="mean")
        self.scale, self.out = nn.Linear(1, 1), nn.Linear(width, 1)

    def forward(self, ids, offsets):
        scales = self.scale(ids[:, None].float())[:, 0]
        sums = self.ragged(ids, offsets[:-1]) + self.weighted(ids, offsets, scales) + self.square(ids.view(4, -1))
        return self.out(sums.tanh()).square().mean()


def bags(sbp):
    batch = torch.tensor([9, 9, 0, 10, 3, 9, 4, 4, 7, 1, 2, 5]), torch.tensor([0, 2, 2, 9, 12])
    parallel, plain = pair(Bags(), batch, strategy="tensor", pins=dict.fromkeys(["ragged", "weighted", "square"], sbp))
    with sp.profile(parallel) as profile:
        assert_same_step(parallel, plain, batch)
    assert profile.wholly_planned
    return {choices[0].factor for place, (_, choices) in sp.plan_of(parallel).choices.items() if ".bags" in place}


@pytest.mark.parametrize(("sbp", "factor"), [(S(0), "v"), (S(1), "d")])
def test_a_bags_table_is_used_where_it_lies(ranks, sbp, factor):
    assert ranks(3).run(bags, sbp)[0] == {factor}


def test_tables_that_no_device_could_hold_with_their_gradients_get_a_plan():
    with torch.device("meta"):
        model, batch = Bags(1 << 25, 128), (torch.empty(1 << 20, dtype=torch.int64), torch.empty(5, dtype=torch.int64))
    plan = sp.plan(model, batch, mesh=sp.Mesh(8), machine=sp.Machine.preset("h100"), optimizer="sgd")
    assert plan.peak_memory < 30 << 30
    assert (B,) not in [plan.layouts[f"{name}.weight"] for name in ("ragged", "weighted", "square")]


def biased_experts(pins):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.GptOssConfig(
        vocab_size=101, num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2, head_dim=6, **sizes
    )
    model, batch = transformers.GptOssForCausalLM(config), models.text()
    for p in model.model.layers[0].mlp.parameters():
        nn.init.normal_(p, std=3)  # Enough to reach the limits.
    parallel, plain = pair(model, batch, strategy="tensor", pins=pins)
    assert_same_step(parallel, plain, batch)
    return {
        choices[0].factor for place, (_, choices) in sp.plan_of(parallel).choices.items() if "plan.experts" in place
    }


@pytest.mark.parametrize(
    ("pins", "factors"),
    [({"*.experts": S(0)}, "er"), ({"*.gate_up_proj": S(2, inner=2), "*.down_proj": S(1)}, "h")],
)
def test_experts_with_biases_are_split(ranks, pins, factors):
    found = ranks(2).run(biased_experts, pins)[0]
    assert found and found <= set(factors)


def one_head_and_one_long_row():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model, batch = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **sizes)),
        models.text(1, 2048),
    )
    parallel, plain = pair(model, batch)
    assert_same_step(parallel, plain, batch)
    plan = sp.plan_of(parallel)
    assert "sequence" in plan.splits
    return [choices for place, (_, choices) in plan.choices.items() if "flash_attention" in place]


def test_causal_attention_is_split_by_queries(ranks):
    assert ranks(3).run(one_head_and_one_long_row)[0] == [(Split("q"),)] * 2


def masks(shape, layout, chance, device_of_triton):
    x = sp.distribute(torch.ones(shape), sbp=layout, mesh=whole_mesh())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "TRITON_DEVICE", device_of_triton)
        torch.manual_seed(0)
        return sp.gather(torch.native_dropout(x, chance, True)[1])


def test_masks_are_the_same_under_any_split_and_kernel(ranks):
    want = ranks(2).run(masks, (4, 6, 12), S(0), 0.3, "cuda")[0]
    for size, layout, triton in ((3, S(1), "cuda"), (2, S(2, outer=3), "cuda"), (3, S(2), "cpu")):
        assert torch.equal(ranks(size).run(masks, (4, 6, 12), layout, 0.3, triton)[0], want)


def test_masks_have_the_right_rate_and_no_pattern(ranks):
    mask = ranks(2).run(masks, (1024, 1024), S(0), 0.3, "cuda")[0].double()
    normal = (mask - 0.7) / 0.21**0.5
    assert abs(normal.mean()) < 4 / 1024
    for each in (normal, normal.T):
        products = (each @ each.T / 32).fill_diagonal_(0)
        assert products.abs().max() < 6 and products.std() == pytest.approx(1, abs=0.01)
