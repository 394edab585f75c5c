"""Stock optimizers, clipping and loss scaling work on global parameters unchanged."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from support import models
from support.compare import (
    SLOW_CORES,
    assert_near,
    assert_same_state,
    call,
    each_strategy,
    loss_of,
    pair,
    rank,
    whole_mesh,
)
from torch import nn, optim

import shardplan as sp
from shardplan.comm.gloo import GlooGroup


def by_name(model):
    named = list(model.named_parameters())
    groups = [[p for name, p in named if name.startswith("transformer.h.0.") == first] for first in (True, False)]
    assert all(groups)
    return optim.AdamW([{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1], "lr": 0.1}], eps=1e-3)


def plain(kind, **options):
    return lambda model: kind(model.parameters(), lr=0.01, **options)


# A large eps keeps Adam from blowing up the rounding noise in gradients that should be zero.
OPTIMIZERS = {
    **{
        f"{kind.__name__} {form}": plain(kind, **{form: form != "differentiable"}, **options)
        for kind, options in [(optim.SGD, {"momentum": 0.9, "nesterov": True}), (optim.AdamW, {"eps": 1e-3})]
        for form in ("differentiable", "foreach", "fused")
    },
    "Adam amsgrad": plain(optim.Adam, amsgrad=True, foreach=False, eps=1e-3),
    "RMSprop": plain(optim.RMSprop, centered=True, eps=1e-3),
    "Adafactor": plain(optim.Adafactor, foreach=False),
    "Adafactor foreach": plain(optim.Adafactor, foreach=True),
    "groups": by_name,
}


def train_with_each_optimizer(strategy):
    model, batch = models.gpt2(layers=1)
    both = pair(model.double(), batch, strategy=strategy)
    for make in OPTIMIZERS.values():
        for each in both:
            optimizer = make(each)
            scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
            for step in range(3):
                optimizer.zero_grad(set_to_none=step != 2)
                loss_of(call(each, batch)).backward()
                optimizer.step()
                scheduler.step()
        assert_same_state(*both)
        both[0].load_state_dict(both[1].state_dict())
    assert {name: p.sbp for name, p in both[0].named_parameters()} == sp.plan_of(both[0]).layouts


@each_strategy
def test_optimizers_take_the_steps_of_one_process(ranks, strategy):
    ranks(2).run(train_with_each_optimizer, strategy)


def step_with_muon(strategy):
    model, x = nn.Sequential(nn.Linear(7, 13, False), nn.Tanh(), nn.Linear(13, 9, False)), torch.randn(32, 7)
    before = copy.deepcopy(model.state_dict())
    both = pair(model, x, strategy=strategy)
    for each in both:
        loss_of(each(x)).backward()
        optim.Muon(each.parameters(), lr=1.0, weight_decay=0).step()
    for name, want in both[1].state_dict().items():
        assert_near(both[0].state_dict()[name] - before[name], want - before[name], name)


@each_strategy
def test_muon_orthogonalises_the_whole_matrix(ranks, strategy):
    ranks(2).run(step_with_muon, strategy)


def clip_known_gradients(foreach):
    parameters = []
    for values, sbp in (([3.0, 4.0], sp.S(0)), ([12.0], sp.B), ([0.0], sp.S(0))):
        parameters.append(nn.Parameter(sp.zeros(len(values), mesh=whole_mesh(), sbp=sbp)))
        parameters[-1].grad = sp.distribute(torch.tensor(values), mesh=whole_mesh(), sbp=sbp)
    clip = partial(nn.utils.clip_grad_norm_, parameters, foreach=foreach)
    assert [clip(99, order).item() for order in (2, 1, torch.inf)] == [13, 19, 12]
    clip(6.5, error_if_nonfinite=True)
    assert parameters[0].grad.tolist() == pytest.approx([1.5, 2])
    nn.utils.clip_grad_value_(parameters, 1.75, foreach=foreach)
    assert [each for p in parameters for each in p.grad.tolist()] == pytest.approx([1.5, 1.75, 1.75, 0])


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_uses_the_global_norm(ranks, foreach):
    ranks(2).run(clip_known_gradients, foreach)


def build_the_optimizer_first():
    model, x = models.mlp()
    plain = copy.deepcopy(model)
    optimizers = [optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, plain)]
    for step in range(3):
        if step == 1:  # The optimizer already has plain state, and the parameters have plain gradients.
            sp.parallelize(model, x, strategy="tensor", machine=SLOW_CORES)
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            loss_of(each(x)).backward()
            optimizer.step()
    assert_same_state(model, plain)


def test_an_optimizer_built_before_the_call_goes_on_working(ranks):
    ranks(2).run(build_the_optimizer_first)


def scale_the_loss(strategy, fused):
    model, x = models.mlp()
    both, scales = pair(model, x, strategy=strategy), []
    for each in both:
        optimizer, scaler = optim.AdamW(each.parameters(), fused=fused), torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(each(x))).backward()
            if step == 1:  # Under a split, one rank alone holds this entry.
                each[0].weight.grad[-1, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert scales == [2**16, 2**15, 2**15, 2**16] * 2
    assert_same_state(*both)


@pytest.mark.parametrize("fused", [False, True])
@each_strategy
def test_grad_scaler_skips_a_step_on_all_ranks(ranks, strategy, fused):
    ranks(2).run(scale_the_loss, strategy, fused)


def step_silently(options):
    model, x = models.mlp()
    torch.manual_seed(rank())
    sp.parallelize(model, x, strategy="tensor", machine=SLOW_CORES)
    loss_of(model(x)).backward()
    with torch.profiler.profile() as profile, mock.patch.object(GlooGroup, "exchange", side_effect=AssertionError):
        optim.AdamW(model.parameters(), **options).step()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_step_needs_no_communication(ranks, options):
    names = ranks(2).run(step_silently, options)[0]
    assert ("aten::_fused_adamw_" in names) == ("fused" in options)


def step_before_the_backward(strategy):
    model, x = models.mlp()
    sp.parallelize(model, x, strategy=strategy, machine=SLOW_CORES)
    makers = [
        optim.Adam,
        partial(optim.AdamW, fused=True),
        partial(optim.AdamW, foreach=True),
        partial(optim.SGD, foreach=True),
        partial(optim.SGD, fused=True),
        partial(sp.dgc.DGCMomentum, lr=0.1),
        lambda parameters: sp.dgc.ErrorFeedback(optim.Adam(parameters)),
    ]
    for make in makers:
        for forward in (model, partial(type(model).forward, model)):
            loss_of(forward(x)).backward()
            loss = loss_of(forward(x))
            make(model.parameters()).step()
            with pytest.raises((RuntimeError, sp.ShardplanError), match="modified by an inplace operation"):
                loss.backward()


@each_strategy
def test_a_step_between_forward_and_backward_raises(ranks, strategy):
    ranks(2).run(step_before_the_backward, strategy)
