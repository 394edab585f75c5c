"""The layer, under every way to split it, against a loop over tokens."""

import copy
import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import models
from support.compare import (
    SLOW_CORES,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    pair,
    peak_bytes,
    rank,
    whole_mesh,
)
from support.kernels import each_device
from support.shards import scatter
from torch import nn

import shardplan as sp
from shardplan import B, S
from shardplan.layout.signatures import Split
from shardplan.moe import MoE, experts
from shardplan.planner import search

ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def by_a_loop(layer, x, mask=None, drawn=None):
    """The output, the balance loss, and the tokens routed and dropped. `layer` itself does not run."""
    count, k, tokens = layer.num_experts, layer.top_k, x.reshape(-1, x.shape[-1])
    real = [at for at in range(len(tokens)) if mask is None or mask.flatten()[at]]
    capacity = math.ceil(layer.capacity_factor * k * len(real) / count) if layer.capacity_factor else math.inf
    routed, taken, chances, rows = [0] * count, [0] * count, 0, [0 * token for token in tokens]
    for at in real:
        p = (layer.router.weight @ tokens[at]).softmax(0)
        chosen, chances = p.argsort(descending=True)[:k].tolist(), chances + p
        for place, e in enumerate(chosen):
            weight = p[e] / p[chosen].sum() if k > 1 else p[e]
            routed[e] += 1
            if taken[e] < capacity and not (place and drawn is not None and 2 * weight < drawn[at]):
                taken[e] += 1
                gate, *up = (layer.experts.up_proj[e] @ tokens[at]).split(layer.experts.down_proj.shape[2])
                hidden = ACTIVATIONS[layer.experts.activation](gate) * (up[0] if up else 1)
                rows[at] = rows[at] + weight * (layer.experts.down_proj[e] @ hidden)
    loss = count * (torch.tensor(routed, dtype=x.dtype, device=x.device) / (k * len(real)) * chances / len(real)).sum()
    return torch.stack(rows).view(x.shape), loss, routed, [a - b for a, b in zip(routed, taken, strict=True)]


def check(layer, plain, x, mask=None, drawn=None):
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    layer.zero_grad(), plain.zero_grad()
    got = layer(ours, mask)
    want, loss, routed, dropped = by_a_loop(plain, theirs, mask, drawn)
    outer = torch.randn_like(x)
    ((got * outer).sum() + 3 * layer.balance_loss).backward()
    ((want * outer).sum() + 3 * loss).backward()
    assert (layer.tokens_routed.tolist(), layer.tokens_dropped.tolist()) == (routed, dropped)
    pairs = {"output": (got, want), "balance loss": (layer.balance_loss, loss), "input": (ours.grad, theirs.grad)}
    pairs |= {name: (p.grad, q.grad) for (name, p), q in zip(layer.named_parameters(), plain.parameters(), strict=True)}
    for name, (a, b) in pairs.items():
        assert_near(a, b, name, floor=1e-3, tolerance=1e-10)
    return dropped


def batch(rows=3, length=5):
    x, mask = torch.randn(rows, length, 6, dtype=torch.float64), torch.ones(rows, length, dtype=torch.int64)
    mask[-1, (length + 1) // 2 :] = 0
    return x, mask


@each_device
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 3, "capacity_factor": 0.7, "activation": "gelu"},
        {"gate": "switch", "capacity_factor": 1.0, "activation": "relu", "gated": False},
        {"gate": "gshard", "capacity_factor": 0.8, "activation": "gelu_tanh"},
    ],
    ids=str,
)
def test_one_process(settings, device, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("shardplan.moe.grouped._BLOCK_BYTES", 1000)
    monkeypatch.setattr("shardplan.moe.grouped._PANEL", 2)
    layer, (x, mask) = (
        MoE(6, 7, 5, dtype=torch.float64, device=device, **settings),
        (each.to(device) for each in batch()),
    )
    numbers = torch.randint(1 << 24, (15,), device=device)
    drawn = numbers / (1 << 24) if layer.gate == "gshard" else None
    monkeypatch.setattr(torch, "randint", lambda *_, **__: numbers)
    for each in (None, mask):
        assert any(check(layer, copy.deepcopy(layer), x, each, drawn)) == ("capacity_factor" in settings)
    check(layer.eval(), copy.deepcopy(layer), x)


def forcing(forward, backward=None):
    """Leaves the planner one way to split the experts' op, and one for its backward."""
    solve = search.Search._solve

    def wanted(site):
        return (backward or forward) if site.bound.rule.keeps is None else forward

    def only(self, candidates, **prices):
        choices = [tuple(Split(f) if f != "B" else None for f in wanted(site)) for site in self._sites]
        kept = [
            [site.bound.signature(chosen, self._mesh)] if site.bound.rule.paired else each
            for site, chosen, each in zip(self._sites, choices, candidates, strict=True)
        ]
        return solve(self, kept, **prices)

    return mock.patch.object(search.Search, "_solve", only)


def split_as(shape, ways, count, capacity_factor, backward=None):
    x, mask = batch()
    layer = MoE(6, 7, count, capacity_factor=capacity_factor, dtype=torch.float64)
    with forcing(ways, backward):
        layer, plain = pair(layer, (x.clone().requires_grad_(), mask), mesh=sp.Mesh(shape))
    (chosen,) = (c for place, (_, c) in sp.plan_of(layer).choices.items() if "forward shardplan.experts" in place)
    assert "".join(c.factor if c else "B" for c in chosen) == ways
    assert any(check(layer, plain, x, mask)) == bool(capacity_factor)
    # Every token picks the first two experts, so the other ranks idle.
    for each in (layer, plain):
        each.router.weight.data.copy_(torch.linspace(2, -2, count)[:, None].expand(count, 6))
    check(layer, plain, x.abs(), mask)
    return layer, plain


@pytest.mark.parametrize(
    ("shape", "ways", "count", "capacity_factor", "backward"),
    [
        ((1,), "B", 5, 0.6, None),
        ((2,), "r", 5, 0.6, None),
        ((2,), "t", 5, 0.6, None),
        ((2,), "h", 5, None, None),
        ((2,), "e", 5, None, "r"),
        ((3,), "r", 2, None, None),
        ((3,), "e", 5, 0.6, None),
        ((2, 2), "rr", 5, 0.6, None),
        ((2, 2), "re", 3, None, None),
        ((2, 2), "hr", 5, None, None),
    ],
    ids=str,
)
def test_each_way_to_split(ranks, shape, ways, count, capacity_factor, backward):
    ranks(math.prod(shape)).run(lambda: split_as(shape, ways, count, capacity_factor, backward) and None)


def five_tokens_then_one():
    layer, plain = split_as((2,), "r", 4, 0.5)
    for rows, length in ((1, 5), (1, 1)):
        check(layer, plain, *batch(rows, length))


def test_capacity_follows_the_global_batch(ranks):
    ranks(2).run(five_tokens_then_one)


def op_by_op():
    mesh, plain = whole_mesh(), MoE(6, 7, 5, capacity_factor=0.8, dtype=torch.float64)
    layer = copy.deepcopy(plain)
    for name in ("up_proj", "down_proj"):
        setattr(layer.experts, name, nn.Parameter(scatter(getattr(layer.experts, name), (S(0),), mesh)))
    for sbp in (S(0), B):
        x, mask = batch()
        assert_near(layer(scatter(x, (sbp,), mesh), mask), by_a_loop(plain, x, mask)[0], tolerance=1e-10)
    check(layer, plain, x, mask)

    # Experts y = w·x, as relu passes these x. The first two tokens go to expert 0.
    x, w = (scatter(each, (S(0),), mesh) for each in (torch.tensor([[1.0], [2], [3], [4]]), torch.ones(2, 1, 1)))
    ids = torch.tensor([[0], [0], [1], [1]])
    experts.experts(x, ids, torch.ones(4, 1), torch.ones(2, 1, 1), w.requires_grad_(), "relu").mean().backward()
    assert w.grad.flatten().tolist() == [0.75, 1.75]


def test_op_by_op(ranks):
    ranks(3).run(op_by_op)


def test_padding_changes_nothing():
    torch.manual_seed(0)
    layer, x = MoE(6, 7, 4, capacity_factor=0.8), torch.randn(2, 8, 6)
    alone, loss = layer(x[0]), layer.balance_loss
    x[1] = torch.nan
    padded = layer(x, torch.tensor([[True], [False]]).expand(2, 8))
    torch.testing.assert_close((padded[0], layer.balance_loss, padded[1]), (alone, loss, torch.zeros(8, 6)))
    assert layer(x, torch.zeros(2, 8)).count_nonzero() == layer.balance_loss == layer(x[:0]).numel() == 0


def test_an_id_past_the_last_expert_is_skipped():
    x, up, down = torch.randn(3, 4), torch.randn(2, 6, 4), torch.randn(2, 4, 3)
    results = [
        experts.experts(x, torch.tensor([[0, e], [e, 1], [e, e]]), torch.ones(3, 2), up, down, "silu")
        for e in (-1, 2, 1 << 40)
    ]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2]) and not results[0][2].any()


def test_the_op_is_well_formed_and_frees_what_it_keeps():
    x, weights, up, down = (torch.randn(s, requires_grad=True) for s in [(5, 4), (5, 2), (3, 6, 4), (3, 4, 3)])
    arguments = x, torch.randint(3, (5, 2)), weights, up.requires_grad_(False), down, "silu"
    assert set(torch.library.opcheck(experts.EXPERTS, (*arguments[:5], None, "silu", True)).values()) == {"SUCCESS"}
    before, y = len(experts._tickets), experts.experts(*arguments)
    assert len(experts._tickets) == before + 1
    with pytest.raises(sp.ShardplanError, match="differentiated twice"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    y.sum().backward()
    assert len(experts._tickets) == before
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(experts.experts(*arguments).float(), y, tolerance=0.05)


def dropping_at_random(shape):
    plain, x = MoE(6, 7, 4, gate="gshard", capacity_factor=0.9, dtype=torch.float64), torch.randn(40, 6).double()
    plain.router.weight.data.mul_(4)
    layer, plain = pair(plain, x.clone().requires_grad_(), mesh=sp.Mesh(shape), strategy="data")
    draws, real = [], torch.randint
    with mock.patch.object(torch, "randint", lambda *a, **k: (draws.append(real(*a, **k)), draws[-1])[1]):
        state = torch.get_rng_state()
        layer(x.clone().requires_grad_(), None)
        torch.set_rng_state(state)
        dropped = check(layer, plain, x, drawn=draws[0] / (1 << 24))
        layer(x.clone().requires_grad_(), None)
    assert not torch.equal(draws[0], draws[-1])
    return dropped


def test_random_routing_drops_the_same_tokens_on_any_ranks(ranks):
    first, *others = (ranks(math.prod(shape)).run(dropping_at_random, shape)[0] for shape in [(1,), (3,), (2, 2)])
    assert any(first) and others == [first] * 2


def own_experts_only():
    x = torch.randn(2000, 32)
    with forcing("r"):
        layer, _ = pair(MoE(32, 16, 33, capacity_factor=1.25), x, pins={"experts": S(0)})
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(x).sum().backward()
    optimizer.step()
    for p in layer.experts.parameters():
        held = (p, p.grad, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"])
        assert {len(each.to_local()) for each in held} == {17 - rank()}
    peaks = []
    for tokens in (x, torch.randn(20_000, 32)):
        layer(tokens).sum().backward()
        peaks.append(peak_bytes(lambda tokens=tokens: layer(tokens).sum().backward()))
    assert 5 < peaks[1] / peaks[0] < 11


def test_a_rank_holds_its_own_experts_and_memory_is_linear_in_tokens(new_ranks):
    new_ranks(2).run(own_experts_only)


@pytest.mark.parametrize(
    ("sizes", "tokens", "way"),
    [((1024, 512, 64), 8192, "r"), ((1024, 16384, 2), 512, "h"), ((64, 64, 4), 1 << 20, "t")],
    ids=["many experts", "two large ones", "tiny ones"],
)
def test_the_planner_chooses(sizes, tokens, way):
    with torch.device("meta"):
        layer, x = MoE(*sizes), torch.empty(tokens, sizes[0], requires_grad=True)
        model = nn.Sequential(nn.Linear(sizes[0], sizes[0]), layer, nn.Linear(sizes[0], sizes[0]))
    plan = sp.plan(model, x, mesh=sp.Mesh(8), machine=sp.Machine())
    assert {c[0].factor for place, (_, c) in plan.choices.items() if "shardplan.experts" in place} == {way}
    assert (
        plan.layouts["1.experts.up_proj"]
        == {"r": (S(0),), "h": (S(1, outer=2),), "t": plan.layouts["1.experts.up_proj"]}[way]
    )
    assert not plan.without_rule


def with_the_other_features():
    """Recomputation under a limit, autocast, and each rank's own rows."""
    model, _ = models.mixtral()
    with pytest.raises(sp.NoPlanFits) as refused:
        sp.plan(model, batch := models.text(4, 32), mesh=whole_mesh(), machine=SLOW_CORES, memory_limit=1)
    limit = re.search('memory_limit="(.*?)"', str(refused.value))[1]
    model, plain = pair(model, batch, memory_limit=limit)
    assert sp.plan_of(model).recomputed
    assert_same_step(model, plain, batch)

    x = torch.randn(5, 6)
    own = x[:1] if rank() else x[1:]
    layer, plain = pair(MoE(6, 7, 4, capacity_factor=0.7), own, inputs="local")
    for each, rows in ((layer, own), (plain, x.roll(-1, 0))):
        (each(rows).square().mean() + each.balance_loss).backward()
    assert_same_gradients(layer, plain)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(layer(own), plain(x.roll(-1, 0)).split(4)[rank()], tolerance=0.05)


def test_with_the_other_features(new_ranks):
    new_ranks(2).run(with_the_other_features)


def unmodified(name, settings):
    model, batch = getattr(models, name)()
    model, plain = pair(model, batch, **settings)
    assert sum("shardplan.experts." in place for place in sp.plan_of(model).choices) == 2
    assert not sp.plan_of(model).without_rule
    assert_same_step(model, plain, batch)
    prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    assert model.eval().generate(**prompt).tolist() == plain.eval().generate(**prompt).tolist()


@pytest.mark.parametrize(
    ("name", "size", "settings"),
    [("mixtral", 2, {}), ("mixtral", 3, {"strategy": "data"}), ("qwen3_moe", 3, {"pins": {"*.experts": S(0)}})],
    ids=str,
)
def test_models_of_transformers(ranks, name, size, settings):
    ranks(size).run(unmodified, name, settings)


def from_a_folder(folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    with torch.device("meta"):
        model = type(plain)(plain.config)
    pins = {"*.0.mlp.experts": S(0), "*.1.mlp.experts.gate_up_proj": S(1, outer=2)}
    sp.parallelize(model, batch := models.text(), weights=folder, device="cpu", machine=SLOW_CORES, pins=pins)
    assert_same_step(model, plain, batch)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_one_by_one_load(ranks, tmp_path, name):
    getattr(models, name)()[0].save_pretrained(tmp_path)
    ranks(2).run(from_a_folder, tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MoE(4, 4, 2, top_k=3), "choose 3 of 2"),
        (lambda: MoE(4, 4, 4, gate="swich"), "Did you mean 'switch'"),
        (lambda: MoE(4, 4, 4, gate="gshard", top_k=3), "is top-2"),
        (lambda: MoE(4, 0, 4), "d_hidden must be an integer, 1 or more"),
        (lambda: MoE(4, 4, 4, capacity_factor=0), "capacity_factor must be a positive"),
        (lambda: MoE(4, 4, 4)(torch.zeros(2, 8)), "d_model=4"),
        (lambda: MoE(4, 4, 4)(torch.zeros(2, 4), torch.ones(3)), "an entry for each token"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(sp.ShardplanError, match=message):
        call()
