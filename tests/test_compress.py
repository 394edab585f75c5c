"""The compress kernel gives the bits of the formulas, and an exact top-k."""

import itertools

import pytest
import torch
from support.kernels import each_backend

from shardplan.kernels.compress import op
from shardplan.kernels.compress.reference import Operands, Update


def by_the_formulas(g, w, u, v, update, k):
    g = g * update.scale + update.decay * (w.sign() if update.l1 else w)
    if u is None:
        v = v + g
    elif update.nesterov:
        u = update.momentum * (u + g)
        v = v + (u + g)
    else:
        u = update.momentum * u + g
        v = v + u
    sent = v.abs().sort(descending=True, stable=True).indices[:k]
    return sent.sort().values, v, u if u is None else u.index_fill(0, sent, 0)


def check(device, g, w, u, v, update, k):
    sent, accumulated, masked = by_the_formulas(g, w, u, v, update, k)
    operands = Operands(*(x if x is None else x.to(device, copy=True) for x in (g, w, u, v)))
    positions, values = (x.cpu() for x in op.compress(operands, update, k))
    assert torch.equal(positions.sort().values, sent) and torch.equal(values, accumulated[positions])
    assert torch.equal(operands.residual.cpu(), accumulated.index_fill(0, sent, 0))
    assert u is None or torch.equal(operands.velocity.cpu(), masked)
    assert torch.equal(operands.grad.cpu(), g)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_form_of_the_update(backend, dtype):
    torch.manual_seed(0)
    for momentum, (decay, l1) in itertools.product(["none", "plain", "nesterov"], [(0, 0), (0.3, 0), (0.3, 1)]):
        g, w, u, v = torch.randn(4, 3001, dtype=dtype)
        update = Update(0.9, momentum == "nesterov", 0.7, decay, bool(l1))
        check(backend.device, g, w * (w.abs() > 0.5), None if momentum == "none" else u, v, update, 30)
    assert len({each.constants if backend.name == "cpu" else each[-3:] for each in backend.launches}) == 9


@each_backend
def test_ties_zeros_and_odd_sizes(backend):
    torch.manual_seed(0)
    for n in (1, 33, 4099) if backend.name == "interpreter" else (1, 31, 33, 4099, 100_003):
        for g in (torch.randn(n), torch.randint(-2, 3, (n,)).float(), torch.randn(n) * (torch.rand(n) < 0.002)):
            for k in {1, max(1, n // 100), max(1, n // 4), n}:
                check(backend.device, g, *torch.zeros(3, n), Update(0.9), k)


@each_backend
def test_a_sample_that_misleads_costs_only_time(backend, monkeypatch):
    sample = op._sample
    monkeypatch.setattr(op, "_sample", lambda *args: sample(*args) + (1 << 23))  # Each twice its size.
    check(backend.device, *torch.randn(4, 5000), Update(0.9), 50)
    assert len(backend.launches) > 1
