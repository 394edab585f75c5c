"""What a forward returns or keeps is a real point of autograd's graph, and any backward gives one process's result."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import models
from support.compare import assert_near, assert_same_gradients, each_strategy, pair
from torch import nn

import shardplan as sp
from shardplan.engine import steps


class Keeps(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second, self.last, self.side = (nn.Linear(6, 6) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        self.hidden = self.first(x).tanh()
        self.flat = self.hidden.view(-1)
        middle = self.dropout(self.second(self.hidden)).sigmoid()
        self.penalty = middle.square().mean()
        return self.last(middle).sum() + self.flat.sin().sum() + self.penalty, middle, self.side(x)


def hook(model, out):
    model.hidden.register_hook(lambda grad: -grad)
    out[1].register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    out[0].backward()


def hook_a_view_and_a_scalar(model, out):
    model.flat.register_hook(lambda grad: 3 * grad)
    model.penalty.register_hook(torch.zeros_like)
    (out[0] + out[1].sum()).backward()


def retain(model, out):
    model.hidden.retain_grad(), out[1].retain_grad()
    (out[0] + model.hidden.sum()).backward()
    return model.hidden.grad, out[1].grad


def store(model, out):
    stored = []
    model.hidden.register_hook(stored.append)
    out[1].grad_fn.register_prehook(lambda grads: stored.append(grads[0]))
    out[0].backward()
    return stored


def ask(model, out):
    found = torch.autograd.grad(out[0], [model.hidden, model.first.weight, out[1]], retain_graph=True)
    found += torch.autograd.grad(out[0], out[1], retain_graph=True)
    out[0].backward(inputs=[model.first.bias])
    return found


def one_backward_each(model, out):
    out[2].register_hook(lambda grad: 2 * grad)
    out[0].backward()
    assert model.side.weight.grad is None
    out[2].square().sum().backward()


def twice(model, out):
    model.hidden.register_hook(lambda grad: grad / 2)
    (slope,) = torch.autograd.grad(out[0], model.first.weight, create_graph=True)
    (out[0] + slope.square().sum()).backward()
    return [slope]


def with_anomalies_detected(model, out):
    with torch.autograd.set_detect_anomaly(True):
        hook(model, out)


USES = [hook, hook_a_view_and_a_scalar, retain, store, ask, one_backward_each, twice, with_anomalies_detected]


def use_activations(strategy):
    both = pair(Keeps(), torch.randn(4, 6), strategy=strategy)
    for use in USES:
        for rows in (4, 7):
            x, found = torch.randn(rows, 6), []
            for model in both:
                model.zero_grad()
                found.append(use(model, model(x)) or ())
            for got, want in zip(*found, strict=True):
                assert_near(got.detach(), want.detach(), use.__name__)
            assert_same_gradients(*both)


@each_strategy
def test_later_layers_gradients_pass_through_a_kept_activation(ranks, strategy):
    ranks(2).run(use_activations, strategy)


def test_activations_that_nothing_looks_at_cost_no_backward_of_their_own(monkeypatch):
    model, batch = models.gpt2()
    parallel, _ = pair(model, batch)
    asked, backward = [], steps.Step.backward
    monkeypatch.setattr(steps.Step, "backward", lambda *args, **named: asked.append(args) or backward(*args, **named))
    out = parallel(**batch, output_hidden_states=True)
    (out.loss + out.logits.square().mean() + out.hidden_states[1].sum()).backward()
    assert len(asked) == 1


def differentiate_dropout_twice(strategy):
    """The gradient that can be differentiated must be that of the same masks."""
    x = torch.randn(8, 6)
    model, _ = pair(Keeps(dropout=0.5), x, strategy=strategy)
    loss, weight = model(x)[0], model.second.weight
    (planned,) = torch.autograd.grad(loss, weight, retain_graph=True)
    (again,) = torch.autograd.grad(loss, weight, create_graph=True)
    assert again.requires_grad
    assert_near(again.detach(), sp.gather(planned))


@each_strategy
def test_a_backward_with_create_graph_has_the_forwards_dropout(ranks, strategy):
    ranks(2).run(differentiate_dropout_twice, strategy)


def transform(strategy):
    model, x = models.mlp()
    both, tangent = pair(model, x, strategy=strategy), torch.randn(3, 7)

    def dual(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent

    def by_sample(model):
        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, row[None]).square().sum()

        parameters = {name: p.detach() for name, p in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)["0.weight"]

    for use in [
        lambda model: torch.func.jvp(model, (x,), (tangent,))[1],
        lambda model: torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
        lambda model: torch.func.jacrev(model)(x),
        dual,
        by_sample,
    ]:
        assert_near(*(use(each).detach() for each in both))


@each_strategy
def test_function_transforms_give_the_values(ranks, strategy):
    ranks(2).run(transform, strategy)


def hook_own_rows():
    x = torch.randn(2, 6)
    model, _ = pair(Keeps(), x, strategy="data", inputs="local")
    _, middle, side = model(x)
    side.register_hook(lambda grad: grad)
    for look in (middle.retain_grad, lambda: middle.register_hook(print)):
        with pytest.raises(sp.ShardplanError, match=r"Later layers use this one(?s:.*)shardplan.join"):
            look()


def test_own_rows_that_later_layers_use_cant_be_hooked(ranks):
    ranks(2).run(hook_own_rows)
