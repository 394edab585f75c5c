"""What makes a step faster leaves its results as they are."""

import platform
import resource
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.compare import assert_near, assert_same_state, assert_same_step, pair, warns_on_the_first_rank
from torch import nn

import shardplan as sp
from shardplan._torch import inductor
from shardplan.kernels.attention import op as attention

needs_compiler = pytest.mark.skipif(bool(inductor.missing_compiler(torch.device("cpu"))), reason="needs a C++ compiler")


def ops_in(run):
    with torch.profiler.profile() as profile:
        run()
    return {event.name for event in profile.events()}


class Gated(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y.tanh() * y.sigmoid()).T[1:].T, y


def compiling():
    x = torch.randn(5, 4)
    model, plain = pair(Gated(4, 6), x, strategy="data", compile=True)
    assert_same_step(model, plain, x)
    assert not {"aten::tanh", "aten::sigmoid_backward"} & ops_in(lambda: model(x)[0].sum().backward())


@needs_compiler
def test_compiling_fuses_pointwise_ops(ranks):
    ranks(2).run(compiling)


class Masked(Gated):
    def forward(self, x):
        places = torch.arange(self.out_features)
        return super().forward(x)[1] @ ((places[:, None] <= places) & (places != 2)).float()


def compiling_around_a_mask():
    x = torch.randn(5, 4)
    model, plain = pair(Masked(4, 6), x, strategy="data", compile=True)
    assert_same_step(model, plain, x)
    assert {"aten::le", "aten::ne"} <= ops_in(lambda: model(x).sum().backward())


@needs_compiler
def test_masks_are_left_to_the_kernels_of_torch(ranks):
    ranks(2).run(compiling_around_a_mask)


def without_a_compiler():
    x = torch.randn(5, 4)
    with (
        mock.patch("shutil.which", return_value=None),
        warns_on_the_first_rank(r"needs a C\+\+ compiler .* uncompiled"),
    ):
        assert_same_step(*pair(Gated(4, 6), x, compile=True), x)


def test_without_a_compiler_it_says_so_and_runs(ranks):
    ranks(2).run(without_a_compiler)


def fusing_a_transformer():
    runs = []
    model, batch = models.gpt2()
    with (
        mock.patch.object(inductor, "compiled", lambda function, inputs: (runs.append(function), function)[1]),
        mock.patch("shardplan.engine.compiling.missing_compiler", return_value=None),
    ):
        assert_same_step(*pair(model, batch, strategy="tensor", compile=True), batch)
    assert len(runs) > 5


def test_cutting_a_transformer_into_runs_keeps_its_results(ranks):
    ranks(2).run(fusing_a_transformer)


def stepping():
    x = torch.randn(4, 3, 5, 5)
    model, plain = pair(nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last), x, strategy="tensor")
    for settings, is_fused in (({}, True), ({"foreach": False}, False)):
        optimizers = [torch.optim.AdamW(each.parameters(), **settings) for each in (model, plain)]
        assert_same_step(model, plain, x)
        model.weight.grad = model.weight.grad.contiguous()  # Its memory no longer runs as the weight's does.
        assert ["aten::_fused_adamw_" in ops_in(each.step) for each in optimizers] == [is_fused, False]
        assert optimizers[0].state_dict()["param_groups"] == optimizers[1].state_dict()["param_groups"]
        assert_same_state(model, plain)


def test_adam_is_fused_unless_the_script_chooses(ranks):
    ranks(2).run(stepping)


class Attention(nn.Linear):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(*super().forward(x).chunk(3, -1), attn_mask=mask)


def attending():
    x, causal = torch.randn(2, 2, 300, 8), torch.ones(2, 1, 300, 300, dtype=torch.bool).tril()
    model, plain = pair(Attention(8, 24), (x, causal))
    padded, leaky = causal.clone(), causal.clone()
    padded[0, :, :, :40] = padded[1, :, :, 200:] = False
    leaky[1, 0, 7, 290] = True
    for mask in (causal, padded, leaky, causal.mT.contiguous()):
        assert_same_step(model, plain, (x, mask))
    with torch.profiler.profile(record_shapes=True) as profile, mock.patch.object(attention, "vector_lanes", int):
        assert_near(model(x, causal), plain(x, causal))
    assert [each.concrete_inputs[4] for each in profile.events() if "for_cpu" in each.name] == [True, False]


class ChangingMask(nn.Linear):
    """Two layers share a causal mask. The third's is not causal, and can be computed in the same memory."""

    def forward(self, x, bias):
        mask = bias * 2
        for layer in range(3):
            mask = mask.clamp_min(-1) if layer == 2 else mask
            x = F.scaled_dot_product_attention(*super().forward(x).chunk(3, -1), attn_mask=mask)
        return x


def attending_in_layers():
    x, bias = torch.randn(2, 2, 300, 8), torch.full((2, 1, 300, 300), -torch.inf).triu(1)
    model, plain = pair(ChangingMask(8, 24), (x, bias))
    with mock.patch.object(attention, "_as_causal", wraps=attention._as_causal) as look:
        assert_same_step(model, plain, (x, bias))
    assert look.call_count == 2
    for _ in range(2):
        with torch.no_grad():
            assert_near(model(x, bias), plain(x, bias))
        bias.numpy()[..., 7, 290] = 0  # torch does not see this write.
    assert_same_step(model, plain, (x, bias))


def test_each_mask_is_looked_at_once_a_step(ranks):
    ranks(2).run(attending_in_layers)


def test_a_mask_that_hides_the_future_is_noticed(ranks):
    ranks(2).run(attending)


def reusing():
    model, x = nn.Linear(3000, 3000), torch.randn(2, 3000)
    sp.parallelize(model, x, machine=sp.Machine(memory="8GiB"))
    faults = []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        model(x).sum().backward()
        model.zero_grad()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert min(faults) < model.weight.nbytes // 4096 // 100


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_reuses_the_pages_of_the_last(new_ranks):
    new_ranks(1).run(reusing)
