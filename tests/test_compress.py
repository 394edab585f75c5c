"""The compress kernel gives the bits of the formulas, and an exact top-k."""

import itertools
from unittest import mock

import pytest
import torch
from support.kernels import needs_gpu, threads

from shardplan.kernels import jit
from shardplan.kernels.compress import op
from shardplan.kernels.compress.reference import Operands, Update
from shardplan.kernels.compress.rows import compress_rows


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


def compress_on(device, operands, update, k):
    """The form for a GPU also runs on the CPU, as the device "rows"."""
    if device == "cpu":
        return op.compress(operands, update, k)
    return compress_rows(Operands(*(x if x is None else x[None] for x in operands)), update, k)


each_form = pytest.mark.parametrize("device", ["cpu", "rows", pytest.param("cuda", marks=needs_gpu)])


def check(device, g, w, u, v, update, k):
    sent, accumulated, masked = by_the_formulas(g, w, u, v, update, k)
    operands = Operands(*(x if x is None else x.to(device.replace("rows", "cpu"), copy=True) for x in (g, w, u, v)))
    with threads(3), mock.patch.object(jit, "TASK_BYTES", 16):
        positions, values = (x.cpu() for x in compress_on(device, operands, update, k))
    assert torch.equal(positions.sort().values, sent) and torch.equal(values, accumulated[positions])
    assert torch.equal(operands.residual.cpu(), accumulated.index_fill(0, sent, 0))
    assert u is None or torch.equal(operands.velocity.cpu(), masked)
    assert torch.equal(operands.grad.cpu(), g)


@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_form_of_the_update(device, dtype):
    torch.manual_seed(0)
    for momentum, (decay, l1) in itertools.product(["none", "plain", "nesterov"], [(0, 0), (0.3, 0), (0.3, 1)]):
        g, w, u, v = torch.randn(4, 3001, dtype=dtype)
        update = Update(0.9, momentum == "nesterov", 0.7, decay, bool(l1))
        check(device, g, w * (w.abs() > 0.5), None if momentum == "none" else u, v, update, 30)


@each_form
def test_ties_zeros_and_odd_sizes(device):
    torch.manual_seed(0)
    for n in (1, 31, 33, 4099, 100_003):
        for g in (torch.randn(n), torch.randint(-2, 3, (n,)).float(), torch.randn(n) * (torch.rand(n) < 0.002)):
            for k in {1, max(1, n // 100), max(1, n // 4), n}:
                check(device, g, *torch.zeros(3, n), Update(0.9), k)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_sample_that_misleads_costs_only_time(backend, monkeypatch):
    sample = op._sample
    monkeypatch.setattr(op, "_sample", lambda *args: sample(*args) + (1 << 23))  # Each twice its size.
    check(backend.device, *torch.randn(4, 5000), Update(0.9), 50)
    assert len(backend.launches) > 1
