"""Global tensors on some of the job's ranks, and moves between meshes."""

import itertools

import pytest
import torch
from support.compare import assert_near, rank
from torch import nn

import shardplan as sp
from shardplan import B, Mesh, On, P, S

PLACES = [
    (Mesh(2, ranks=[0, 1]), S(0)),
    (Mesh(2, ranks=[3, 2]), P),
    (Mesh(3, ranks=[2, 0, 3]), S(1, outer=2)),
    (Mesh(1, ranks=[1]), B),
    (Mesh(2, ranks=[1, 3]), On(1)),
    (Mesh((2, 2), ranks=[3, 1, 0, 2]), (S(1), B)),
    (Mesh((2, 2)), (P, S(0))),
    (Mesh(4), B),
]


def move_everywhere():
    torch.manual_seed(0)
    whole, factors = torch.randn(2, 5, 6)
    for (source, old), (target, new) in itertools.product(PLACES, repeat=2):
        x = sp.distribute(whole, mesh=source, sbp=old).requires_grad_()
        y = x.to_global(new, mesh=target)
        assert y.mesh == target and y.sbp == (new if isinstance(new, tuple) else (new,))
        assert rank() in target.members or not y.to_local().numel()
        assert_near(y, whole)
        (y * factors).sum().backward()
        assert x.grad.mesh == source
        assert_near(x.grad, factors)
    x = sp.distribute(whole, mesh=Mesh(2, ranks=[3, 1]), sbp=S(0))
    assert x.to_local().equal({3: whole[:3], 1: whole[3:]}.get(rank(), whole[:0, :0]))


def test_a_tensor_moves_between_any_two_meshes(ranks):
    ranks(4).run(move_everywhere)


def compute(mesh, sbp):
    torch.manual_seed(0)
    whole, bias, found = torch.randn(5, 6), torch.randn(6), []
    for x in (sp.distribute(whole, mesh=mesh, sbp=sbp), whole.clone()):
        own, total = bias.clone().requires_grad_(), torch.zeros(())
        y = nn.functional.layer_norm(x.requires_grad_().T @ x + own, (6,)).softmax(1) * x[2, 1] + x.max()
        y[1:3].mul_(own)
        y[0] = own
        loss = (
            y.view(-1)[3:].sort()[0].cumsum(0).norm()
            + y[y > y.mean()].sum()
            + torch.linalg.qr(y + x[0].diag())[1][0, 0]
        )
        loss.backward()
        total += loss.detach()
        found.append(
            (y, x.grad, own.grad, total, torch.tensor(loss.item()), x.argmax(1), torch.ones_like(x).int() // 2)
        )
    for got, want in zip(*found, strict=True):
        assert_near(got, want)
    drawn = []
    for place in ({"mesh": mesh, "sbp": sbp}, {"mesh": Mesh(4), "sbp": B}):
        torch.manual_seed(1)
        drawn.append(sp.gather(sp.randn(5, 6, **place)))
    assert drawn[0].equal(drawn[1])
    assert sp.gather(nn.functional.dropout(sp.ones(50, 6, mesh=mesh, sbp=sbp))).unique().tolist() == [0, 2]


@pytest.mark.parametrize(("mesh", "sbp"), PLACES[:6], ids=str)
def test_ops_give_one_processs_results_on_all_ranks(ranks, mesh, sbp):
    ranks(4).run(compute, mesh, sbp)


def train_in_two_places(options):
    torch.manual_seed(0)
    x, *weights = torch.randn(3, 5, 5)
    first, second = Mesh(2, ranks=[0, 1]), Mesh(1, ranks=[2])
    placed = [sp.distribute(w, mesh=mesh, sbp=S(1)) for w, mesh in zip(weights, (first, second), strict=True)]
    both = [[w.clone().requires_grad_() for w in each] for each in (placed, weights)]
    for (a, b), hand_over in zip(both, (lambda h: h.to_global(B, mesh=second), lambda h: h), strict=True):
        optimizer = torch.optim.AdamW([a, b], 0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            (hand_over((x @ a).tanh()) @ b).square().mean().backward()
            nn.utils.clip_grad_norm_([a], 0.1, foreach=True)
            optimizer.step()
    for got, want in zip(*both, strict=True):
        assert_near(got, want)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_layers_on_different_ranks_train(ranks, options):
    ranks(3).run(train_in_two_places, options)


def join_parts(sizes):
    mesh, whole = Mesh(2, ranks=[2, 0]), torch.arange(8.0).view(4, 2)
    part = dict(zip(mesh.ranks, whole.split(sizes), strict=True)).get(rank(), torch.ones(1, 7)).clone().requires_grad_()
    x = sp.from_local(part, mesh=mesh, sbp=S(0))
    assert_near(x, whole)
    x.square().sum().backward()
    assert part.grad.equal(2 * part * (rank() in mesh.members))


@pytest.mark.parametrize("sizes", [[2, 2], [1, 3]])
def test_parts_are_joined_in_the_meshs_order(ranks, sizes):
    ranks(3).run(join_parts, sizes)


def refuse(path):
    mesh = Mesh(2, ranks=[2, 0])
    x, whole = sp.ones(4, mesh=mesh, sbp=S(0)), sp.ones(4, mesh=Mesh(3), sbp=B)
    sp.save(path, x=whole)
    for call, message in [
        (lambda: x + whole, r"to_global\(sbp, mesh="),
        (lambda: sp.ones(4, mesh=Mesh(2, ranks=[0, 3]), sbp=B), "ranks 0 to 2"),
        (lambda: sp.parallelize(nn.Linear(2, 2), torch.ones(3, 2), mesh=mesh), "runs on all ranks"),
        (lambda: sp.to_dtensor(x), "all ranks"),
        (lambda: sp.save(path, x=x), "all ranks"),
        (lambda: sp.load(path, x=x), "all ranks"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            call()
    assert x.sum().item() == 4


def test_what_needs_all_ranks_says_so(ranks, tmp_path):
    ranks(3).run(refuse, tmp_path / "run")


@pytest.mark.parametrize(
    "given", [[0], [0, 0], [0, 1, 2], [0, -1], "01", 2, [0, [1]], itertools.count()], ids=lambda x: type(x).__name__
)
def test_bad_ranks_are_refused(given):
    with pytest.raises(sp.ShardplanError, match="2 different ranks"):
        Mesh(2, ranks=given)
