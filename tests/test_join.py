"""`join` gives the ranks' batches concatenated, so any loss on it has the gradient of one process."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import models
from support.compare import SLOW_CORES, assert_near, assert_same_gradients, each_strategy, pair, rank
from torch import nn

import shardplan as sp


def mine(x, counts):
    return x[sum(counts[: rank()]) :][: counts[rank()]]


def assert_joined(got, want):
    assert got.sbp == (sp.S(0),)
    assert got.dtype == want.dtype
    assert torch.equal(sp.gather(got), want)


class Pair(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    y: object


def join_containers(counts):
    x, y = torch.randn(sum(counts), 3), torch.arange(sum(counts))
    own = {"x": mine(x, counts), "y": mine(y, counts)}
    assert_joined(sp.join(own["x"]), x)
    for kind in (tuple, list, Pair._make):
        joined = sp.join(batch := kind(own.values()))
        assert type(joined) is type(batch)
        assert_joined(joined[0], x)
        assert_joined(joined[1], y)
    for kind in (dict, transformers.BatchEncoding, transformers.BatchFeature):
        joined = sp.join(batch := kind(dict(reversed(own.items())) if rank() else own))
        assert type(joined) is kind
        assert_joined(joined["x"], x)
        assert_joined(joined["y"], y)
        assert batch["x"] is own["x"]
    joined = sp.join({"record": Record(own["x"], (own["y"], None)), "task": "sort", "rate": torch.tensor(0.5)})
    assert_joined(joined["record"].y[0], y)
    assert (joined["record"].y[1], joined["task"], joined["rate"]) == (None, "sort", 0.5)
    assert sp.join(joined)["record"].x is joined["record"].x
    assert_joined(sp.join(own["y"][:, None] if counts[rank()] else torch.tensor([])), y[:, None])


@pytest.mark.parametrize("counts", [(2, 2, 2), (0, 4, 1), (1, 0, 0)], ids=str)
def test_any_container_comes_back_with_the_global_batch(ranks, counts):
    ranks(3).run(join_containers, counts)


def join_balanced_parts():
    own = torch.randn((3, 2, 2)[rank()], 4)
    assert sp.join(own).to_local().data_ptr() == own.data_ptr()
    assert sp.join(torch.ones((7, 0, 0)[rank()], 4)).to_local().shape == own.shape
    assert sp.join(torch.ones(0, 4)).shape == (0, 4)


def test_balanced_parts_stay_where_they_are(ranks):
    ranks(3).run(join_balanced_parts)


def join_ragged(counts):
    rows = sum(counts)
    patches, names = torch.randn(9, 4), [f"image {index}" for index in range(rows)]
    labels = [{"boxes": torch.randn(1 + index, 4), "id": torch.tensor(index)} for index in range(rows)]
    masks = [torch.randn(3 + index, 2) for index in range(rows)]
    lists = {"names": names, "files": tuple(names), "labels": labels, "masks": masks, "array": np.arange(rows)}
    lists["targets"] = tuple(labels)
    joined = sp.join({"patches": mine(patches, (1, 8)), **{key: mine(each, counts) for key, each in lists.items()}})
    assert_joined(joined["patches"], patches)
    assert (joined["names"], joined["files"], joined["array"].tolist()) == (names, tuple(names), list(range(rows)))
    torch.testing.assert_close(
        [joined[key] for key in ("labels", "targets", "masks")], [labels, labels, masks], rtol=0, atol=0
    )
    joined = sp.join([mine(masks, counts), mine(labels, counts)])
    torch.testing.assert_close(joined, [masks, labels], rtol=0, atol=0)


@pytest.mark.parametrize("counts", [(2, 2), (0, 3)], ids=str)
def test_tensors_are_joined_by_their_own_length_and_lists_of_samples_concatenated(ranks, counts):
    ranks(2).run(join_ragged, counts)


def pad():
    ids = torch.full((1, 2 + rank()), (1 << 60) + 1)
    with pytest.raises(sp.ShardplanError, match=r"batch\['labels'\] has the shapes.*padding={'labels': -100}"):
        sp.join({"labels": ids})
    want = torch.full((2, 3), (1 << 60) + 1)
    want[0, 2] = -100
    assert_joined(sp.join({"labels": ids}, padding={"labels": -100})["labels"], want)
    assert_joined(sp.join(ids, padding={0: -100}), want)

    x = torch.ones(1 + 3 * rank(), 2 + rank(), requires_grad=rank() == 0)
    (sp.join(x, padding={0: 0.0}) * torch.arange(15.0).view(5, 3)).sum().backward()
    assert x.grad is None if rank() else x.grad.tolist() == [[0, 1]]


def test_other_dims_are_padded_or_refused(ranks):
    ranks(2).run(pad)


def refuse():
    x = torch.ones(2, 2)
    for batch, message in [
        ({"x": x, f"y{rank()}": x}, "Ranks disagree on batch: a container with the keys"),
        ({"x": x, "step": rank()}, r"batch\['step'\]: 0 on rank 0; 1 on rank 1"),
        (x.double() if rank() else x, "torch.float32.*rank 0.*torch.float64.*rank 1"),
        (None if rank() else x, "a tensor on rank 0; None on rank 1"),
        (x.to_sparse() if rank() else x, "On rank 1: batch has the layout"),
        ({"x": x, "views": [x, x]}, "can't tell which are the samples"),
        ([{"x": x.clone().requires_grad_(rank() == 1)}], "needs a gradient"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.join(batch)
    with pytest.raises(sp.ShardplanError, match="padding must map"):
        sp.join(x, padding=0)


def test_batches_that_do_not_fit_together_are_an_error_on_every_rank(ranks):
    ranks(2).run(refuse)


LOSSES = [
    lambda y, labels: F.cross_entropy(y, labels, reduction="sum") * (1 / len(labels)),
    lambda y, labels: (F.cross_entropy(y, labels, reduction="none") * (labels > 0)).sum() / (labels > 0).sum(),
    lambda y, labels: F.cross_entropy(y @ y.T, torch.arange(len(y))),
    lambda y, labels: (labels[:, None].float().mul_(y.detach()[:, :1]) * (y - y.mean(0))).square().mean(),
]


def train(all_counts, settings):
    example = sp.join(torch.ones(2, 6))
    parallel, plain = pair(nn.Sequential(nn.Linear(6, 4), nn.Tanh()), example, **settings)
    head, plain_head = nn.Linear(4, 4), nn.Linear(4, 4)
    plain_head.load_state_dict(head.state_dict())
    for counts in all_counts:
        x, labels = torch.randn(sum(counts), 6), torch.arange(1, 1 + sum(counts)) % 4
        for loss in LOSSES:
            own, whole = mine(x, counts).clone().requires_grad_(), x.clone().requires_grad_()
            rows, targets = sp.join((own, mine(labels, counts)))
            got, want = loss(head(parallel(rows)), targets), loss(plain_head(plain(whole)), labels)
            assert_near(got, want)
            got.backward()
            want.backward()
            assert_same_gradients(parallel, plain)
            assert_same_gradients(head, plain_head)
            assert_near(own.grad, mine(whole.grad, counts))


@each_strategy
def test_any_loss_has_the_gradient_of_one_process(ranks, strategy):
    ranks(3).run(train, [(2, 2, 2), (0, 4, 1)], {"strategy": strategy})


@pytest.mark.parametrize("strategy", ["data", "tensor"])
def test_a_joined_batch_meets_a_model_on_two_axes(ranks, strategy):
    # Six rows are cut 2, 2, 1, 1 on one axis, but 2, 1, 2, 1 on two.
    ranks(4).run(train, [(2, 2, 2, 2), (3, 0, 1, 2)], {"strategy": strategy, "mesh": sp.Mesh((2, 2))})


def mix_meshes():
    a, b = torch.arange(24.0).view(6, 4), torch.arange(24.0).view(6, 4).flip(0)
    for one in (sp.S(0), sp.S(1), sp.B, sp.P):
        for two in ((sp.S(0), sp.S(0)), (sp.B, sp.S(1)), (sp.P, sp.S(0))):
            x = sp.distribute(a, mesh=sp.Mesh(4), sbp=one).requires_grad_()
            y = sp.distribute(b, mesh=sp.Mesh((2, 2)), sbp=two).requires_grad_()
            (x * y).sum().backward()
            assert (x.grad.mesh, y.grad.mesh) == (x.mesh, y.mesh)
            assert torch.equal(sp.gather(x.grad), b) and torch.equal(sp.gather(y.grad), a)
            with torch.no_grad():
                torch._foreach_add_([x], [y])
                assert torch.equal(sp.gather(x.add_(y)), a + 2 * b)
                assert torch.equal(sp.gather(y.copy_(x)), a + 2 * b)


def test_a_tensor_on_one_axis_meets_one_on_two(ranks):
    ranks(4).run(mix_meshes)


def join_bags():
    ids, lengths = torch.tensor([1, 2, 3, 4, 5, 6]), torch.tensor([2, 1, 3])
    offsets = lengths.cumsum(0) - lengths
    parallel, plain = pair(nn.EmbeddingBag(9, 4), (ids, offsets), strategy="data")
    own_ids, own_lengths = mine(ids, (3, 3)), mine(lengths, (2, 1))
    for local in (own_lengths.cumsum(0) - own_lengths, torch.tensor([0])):
        with pytest.raises(sp.ShardplanError, match="Join the bags' lengths"):
            parallel(*sp.join((own_ids, local)))
    all_ids, all_lengths = sp.join((own_ids, own_lengths))
    parallel(all_ids, all_lengths.cumsum(0) - all_lengths).square().sum().backward()
    plain(ids, offsets).square().sum().backward()
    assert_same_gradients(parallel, plain)


def test_offsets_of_bags_come_from_joined_lengths(ranks):
    ranks(2).run(join_bags)


def train_and_generate():
    model, batch = models.gpt2(layers=1, initializer_range=1.0)
    joined = sp.join({name: mine(x, (0, 3)) for name, x in batch.items()})
    sp.verify(model, joined, machine=SLOW_CORES, strategy="data")
    parallel, plain = pair(model, joined, strategy="tensor")
    parallel(**joined).loss.backward()
    plain(**batch).loss.backward()
    assert_same_gradients(parallel, plain)
    got = parallel.eval().generate(joined["input_ids"], attention_mask=joined["attention_mask"], max_new_tokens=4)
    want = plain.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=4)
    assert torch.equal(sp.gather(got), want)


def test_a_transformer_trains_and_generates_on_a_joined_batch(ranks):
    ranks(2).run(train_and_generate)
