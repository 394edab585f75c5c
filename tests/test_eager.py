"""Ops on global tensors give the value and the gradient of one process."""

import copy
import io
import random

import pytest
import torch
import torch.nn.functional as F
from support.compare import rank, whole_mesh
from support.shards import scatter

import shardplan as sp
from shardplan import B, Mesh, P, S


def split(values):
    return sp.distribute(torch.tensor(values), mesh=whole_mesh(), sbp=S(0))


def known_faults():
    assert split([1.0, 2.0, 9.0]).mean().item() == 4
    assert split([5.0]).mean().item() == 5
    total = split([3, 4]).sum()
    assert total.sbp == (P,)
    assert (split([1.0, 0.0, 0.0]).sum() * torch.tensor(torch.inf)).item() == torch.inf
    assert (total + 1).item() == 8
    assert (total.item(), total.tolist(), int(total), float(total), f"{total:02d}", total.numpy()) == (7,) * 4 + (
        "07",
        7,
    )
    assert repr(total) == "GlobalTensor(7, mesh=Mesh(2), sbp=P)"
    assert not bool(split([3, -3]).sum())
    assert split([0, 7, 1, 7, 2]).argmax().item() == 1
    assert split([0.5, 0.5]).sum().long().item() == 1
    assert [each.item() for each in split([3, 4, 5])] == [3, 4, 5]


def test_known_faults_of_global_tensors(ranks):
    ranks(2).run(known_faults)


def write_through_a_row(x, y):
    x[1].mul_(2)
    x[:, 2] = y[:, 0]
    return x


def views_see_later_writes(x, y):
    views = x[3], x.view(-1), x.t()[1:], x.diagonal(), x.detach()
    x += y
    return views


def views_see_each_other(x, y):
    row, column, flat = x[2], x[:, 1], x.view(-1)
    row += 1
    column *= y[:, 3]
    flat[7:16].neg_()
    return x, row, column, flat


def assign_at_indices(x, y):
    x[y > 4] = -1
    x[[0, 3], [1, 2]] += y[0, :2]
    x[torch.tensor([4, 1])] = y[:2]
    return x


def write_to_out(x, y):
    x, y = x.detach(), y.detach()
    grown, values, indices = x.new_empty(0), x.new_empty(5), x.new_empty(5, dtype=torch.int64)
    torch.mm(x, y.t(), out=grown)
    torch.max(x, 1, out=(values, indices))
    torch.add(x[0], y[1], out=x[2])
    return x, grown, values, indices, torch.sum(y, 0, out=torch.empty(4, dtype=x.dtype))


def write_to_a_plain_tensor(x, y):
    plain = torch.ones(5, 4, dtype=x.dtype)
    plain += x
    plain[1] = y[2]
    return plain.mul_(y)


def change_the_shape_in_place(x, y):
    x.t_().unsqueeze_(0)
    return x.squeeze_() @ y


def reshape_copies_as_in_one_process(x, y):
    view, other = x.reshape(2, 10), x.t().reshape(-1)
    view += 1
    other += 100
    return x, other


def update_batch_statistics(x, y):
    mean, variance = torch.zeros(4, dtype=x.dtype), torch.ones(4, dtype=x.dtype)
    return F.batch_norm(x, mean, variance, y[0], y[1], training=True), mean, variance


def complex_views(x, y):
    z = torch.complex(x, y)
    conjugate = z.conj()
    z.imag.mul_(2)
    return conjugate.imag * 1, (conjugate * z).real


def twice_differentiated(x, y):
    (slope,) = torch.autograd.grad((x.sin() @ y.t()).square().sum(), x, create_graph=True)
    return slope


PROGRAMS = [
    *(write_through_a_row, views_see_later_writes, views_see_each_other, assign_at_indices, write_to_out),
    *(write_to_a_plain_tensor, change_the_shape_in_place, reshape_copies_as_in_one_process, update_batch_statistics),
    *(complex_views, twice_differentiated),
    lambda x, y: (x.add_(1), y.mul_(x), x.clone().fill_(3), x.clone().zero_(), x.clone().copy_(y[0])),
    lambda x, y: (x[1:4, ::2], x[..., None, -1], x[y > 4], x[y[:, 0].long() % 5], x[:, [3, 3, 0]]),
    lambda x, y: F.cross_entropy(x * y, torch.tensor([1, -100, -100, 3, 0]), label_smoothing=0.1),
    lambda x, y: (torch.linalg.inv(x.t() @ x + 99 * torch.eye(4)), x.sort(0).values, x.flatten().cumsum(0)),
    lambda x, y: (torch.einsum("ij,kj->ik", x, y), torch.cat([x, y]), x.var(0), x.norm(), x.max(), x * y / 0),
]


def run_program(index, mesh):
    chance = random.Random(index)
    layouts = [tuple(chance.choice([S(0), S(1), B, P]) for _ in mesh.shape) for _ in range(12)]
    for first, second in zip([(each,) * mesh.ndim for each in (S(0), S(1), B, P)] * 3, layouts, strict=True):
        wholes = [torch.randperm(20).view(5, 4).double() + 1 for _ in range(2)]
        placed = [scatter(wholes[0], first, mesh), scatter(wholes[1], second, mesh) if chance.random() < 0.8 else None]
        results = []
        for leaves in (wholes, [whole.clone() if x is None else x for x, whole in zip(placed, wholes, strict=True)]):
            outputs = PROGRAMS[index](*(leaf.requires_grad_().clone() for leaf in leaves))
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            if losses := [x.nan_to_num(0, 0, 0).sin().sum() for x in outputs if x.requires_grad]:
                sum(losses).backward()
            results.append([None if x is None else sp.gather(x) for x in (*outputs, *(leaf.grad for leaf in leaves))])
        torch.testing.assert_close(results[1], results[0], equal_nan=True, msg=lambda text: f"{first} {second} {text}")  # noqa: B023


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("index", range(len(PROGRAMS)), ids=[each.__name__ for each in PROGRAMS])
def test_program_matches_one_process(ranks, index, shape):
    ranks(Mesh(shape).size).run(run_program, index, Mesh(shape))


def stay_split():
    mesh = whole_mesh()
    x, weight = sp.randn((6, 8), mesh=mesh, sbp=S(0)), sp.randn((8, 4), mesh=mesh, sbp=S(1))
    assert (x + 1).relu().sbp == F.layer_norm(x, [8]).sbp == x.view(6, 2, 4).sbp == (S(0),)
    assert x.t().sbp == (torch.ones(3, 8) @ weight).sbp == (S(1),)
    assert (weight @ weight.t()).sbp == (P,)


def test_ops_take_the_signature_that_needs_no_communication(ranks):
    ranks(2).run(stay_split)


def draw_eagerly():
    torch.manual_seed(rank())
    rows = F.dropout(sp.ones((2, 256), mesh=whole_mesh(), sbp=S(0)))
    assert rows.sbp == (S(0),)
    assert not torch.equal(rows[0], rows[1])
    whole = sp.ones((2, 256), mesh=whole_mesh(), sbp=B)
    drawn = [F.dropout(whole), torch.rand_like(whole), whole.clone().exponential_(), torch.multinomial(whole, 9)]
    return [x.to_local() for x in drawn]


def test_random_ops_differ_between_shards_and_agree_between_replicas(ranks):
    torch.testing.assert_close(*ranks(2).run(draw_eagerly), rtol=0, atol=0)


def refuse():
    x = split([1.0, 2.0, 3.0])
    for attempt, message in [
        (lambda: torch.save(x, io.BytesIO()), "gather it first"),
        (lambda: x.set_(torch.ones(3)), "raw memory"),
        (lambda: x[1:].as_strided((3,), (1,), 0), "reaches memory outside"),
        (lambda: sp.GlobalTensor([1.0]), "distribute"),
        (lambda: setattr(torch.zeros(3), "data", x), "copy_"),
        (lambda: x[1].to_local().zero_(), "can only be read"),
        (lambda: x[1].to_local().detach().view(-1).__setitem__(0, 7.0), "can only be read"),
        (lambda: torch.neg(torch.ones(()), out=x[1].to_local()), "can only be read"),
        (lambda: x + torch.ones(4), "must match the size"),
        (lambda: x.view(2, 2), "invalid for input of size 3"),
        (lambda: x.long().add_(0.5), "can't be cast"),
        (lambda: x.expand(2, 3).add_(1), "single memory location"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attempt()
    with pytest.raises(IndexError):
        x[3]
    assert x.tolist() == [1, 2, 3]
    assert type(doubled := x[1].to_local() * 2) is torch.Tensor and doubled == 4


def test_what_cannot_be_done_right_raises(ranks):
    ranks(2).run(refuse)


def copy_and_print():
    x = torch.nn.Parameter(split([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]))
    twin = copy.deepcopy(x)
    x.data.zero_()
    assert isinstance(twin, torch.nn.Parameter)
    with torch.inference_mode():
        assert (twin.t() @ twin)[0].tolist() == [35, 44]
    return str(twin)


def test_copying_and_printing(ranks):
    text = """\
GlobalTensor([[1., 2.],
              [3., 4.],
              [5., 6.]], mesh=Mesh(2), sbp=S(0), requires_grad=True)"""
    assert ranks(2).run(copy_and_print) == [text] * 2


def write_through_the_shard():
    x = sp.zeros((4, 3), mesh=sp.Mesh(2), sbp=sp.S(0))
    row = x[3]
    for step in (1, 2):
        x.to_local().add_(1)
        assert row.tolist() == [step] * 3
    x.detach().to_local()[1].mul_(5)
    assert row.tolist() == [10] * 3


def test_a_view_in_another_layout_sees_writes_through_to_local(ranks):
    ranks(2).run(write_through_the_shard)
