"""What a script may do to a model's parameters and other tensors, before parallelize and after."""

import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from support.compare import SLOW_CORES, assert_near, assert_same_gradients, assert_same_state, each_strategy, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardplan as sp
from shardplan import B, S
from shardplan.api.sharding import shard_model
from shardplan.comm.default_job import default_job

each_time = pytest.mark.parametrize("when", ["before", "after"])


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.b(self.a(x).tanh())


def batch():
    return torch.linspace(-1, 1, 48).reshape(8, 6).sin()


def parallelize(model, strategy="tensor", **settings):
    return sp.parallelize(model, batch(), strategy=strategy, machine=SLOW_CORES, **settings)


def twins(change, when="before", cls=Two, **settings):
    """A parallelized model and a plain one, with the same change made to each."""
    model = cls()
    plain = copy.deepcopy(model)
    change(plain)
    if when == "before":
        change(model)
    parallelize(model, **settings)
    if when == "after":
        model(batch()).sum().backward()
        model.zero_grad()
        change(model)
    return model, plain


def assert_trains_alike(model, plain, optimizer=torch.optim.SGD):
    optimizers = [optimizer(each.parameters(), lr=0.1) for each in (model, plain)]
    for _ in range(3):
        for each, its_optimizer in zip((model, plain), optimizers, strict=True):
            its_optimizer.zero_grad()
            each(batch()).square().mean().backward()
            its_optimizer.step()
        assert_same_gradients(model, plain)
        assert_same_state(model, plain)


def assert_plan_is_true(model):
    assert sp.plan_of(model).layouts == {name: getattr(p, "sbp", (B,)) for name, p in model.named_parameters()}


@each_time
@each_strategy
def test_hooks_run_once_on_the_whole_gradient_until_removed(ranks, strategy, when):
    def check():
        def add_hooks(model):
            seen = model.seen = []
            model.handles = [
                model.a.weight.register_hook(lambda g: seen.append(g.norm().item())),
                model.a.weight.register_hook(lambda g: g / g.norm()),
                model.a.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item())),
            ]

        model, plain = twins(add_hooks, when, strategy=strategy)
        assert_trains_alike(model, plain)
        assert len(model.seen) == 6
        assert model.seen == pytest.approx(plain.seen, rel=1e-4)

        for handle in model.handles + plain.handles:
            handle.remove()
        assert_trains_alike(model, plain)
        assert len(model.seen) == 6

    ranks(2).run(check)


@each_time
def test_a_gradient_lies_as_its_parameter_whatever_a_hook_returns(ranks, when):
    def check():
        model, plain = twins(lambda m: m.a.weight.register_hook(lambda g: torch.eye(6)), when, pins={"a": S(0)})
        assert_trains_alike(model, plain, torch.optim.Adam)
        assert model.a.weight.grad.sbp == (S(0),)

    ranks(2).run(check)


@each_time
def test_hooks_of_a_parameter_that_the_loss_does_not_reach_stay_silent(ranks, when):
    class Heads(Two):
        def forward(self, x):
            return self.a(x), self.b(x)

    def check():
        model, calls = Heads(), []
        if when == "after":
            parallelize(model)
        for name, p in model.named_parameters():
            p.register_hook(lambda g, name=name: calls.append(name))
            p.register_post_accumulate_grad_hook(lambda p, name=name: calls.append(name))
        if when == "before":
            parallelize(model)
        model(batch())[1].sum().backward()
        assert sorted(calls) == ["b.bias", "b.bias", "b.weight", "b.weight"]

    ranks(2).run(check)


def test_a_hook_outlives_freezing_and_a_failed_parallelize(ranks):
    def check():
        model, calls = Two().to("meta"), []
        model.b.weight.register_hook(calls.append)
        model.register_buffer("never_set", torch.empty(2, device="meta"))
        with pytest.raises(sp.ShardplanError, match="nothing gives never_set"):
            parallelize(model)
        model(batch().to("meta")).sum().backward()
        assert (type(model.b.weight.grad), len(calls)) == (torch.Tensor, 1)

        model, calls = Two(), []
        model.a.weight.register_hook(calls.append)
        model.a.weight.requires_grad_(False)
        parallelize(model).a.weight.requires_grad_(True)
        model(batch()).sum().backward()
        assert len(calls) == 1

    ranks(2).run(check)


def share(model):
    model.b.weight.data = model.a.weight.data


def share_transposed(model):
    model.b.weight.data = model.a.weight.data.t()


def share_a_row(model):
    model.b.bias.data = model.a.weight.data[4]


def share_a_column(model):
    model.b.bias.data = model.a.weight.data[:, 1]


def share_a_new_tensor(model):
    model.a.weight.data = model.b.weight.data = torch.eye(6) + 0.1


def share_with_a_buffer(model):
    model.register_buffer("copy", model.a.weight.data)


def share_with_an_array(model):
    model.copies = [model.a.weight.detach().numpy()]


def keep_a_trained_view(model):
    model.view = model.a.weight.t()


@each_time
@each_strategy
@pytest.mark.parametrize("change", [share, share_transposed, share_a_new_tensor])
def test_a_step_of_one_parameter_moves_another_on_its_memory(ranks, change, strategy, when):
    def check():
        model, plain = twins(change, when, strategy=strategy)
        assert_trains_alike(model, plain)
        assert_trains_alike(model, plain, torch.optim.AdamW)
        assert_plan_is_true(model)

    ranks(2).run(check)


@pytest.mark.parametrize("layout", [S(0), S(1), B], ids=str)
@pytest.mark.parametrize("change", [share_a_row, share_a_column])
def test_a_part_of_a_sharded_parameter_can_become_another(ranks, change, layout):
    def check():
        model, plain = twins(change, "after", pins={"a.weight": layout})
        assert_trains_alike(model, plain)
        assert_trains_alike(model, plain, torch.optim.AdamW)

    ranks(2).run(check)


@pytest.mark.parametrize(
    "change", [share_a_row, share_a_column, share_with_a_buffer, share_with_an_array, keep_a_trained_view]
)
def test_an_overlap_that_shards_would_break_is_refused(ranks, change):
    def check():
        model = Two()
        change(model)
        before = model(batch())
        with pytest.raises(sp.ShardplanError, match=r"lies on the memory of the parameter a\.weight"):
            parallelize(model)
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert torch.equal(model(batch()), before)

    ranks(2).run(check)


def test_plain_tensors_that_overlap_in_part_are_refused_after_parallelize(ranks):
    def check():
        model, plain = twins(lambda model: None)
        block = torch.ones(9, 6)
        with pytest.raises(sp.ShardplanError, match=r"b\.weight lies on the memory of the parameter a\.weight"):
            model.load_state_dict(new_state() | {"a.weight": block[:6], "b.weight": block[3:]}, assign=True)
        assert_same_state(model, plain)
        model.a.weight.data = block[:6]
        with pytest.raises(sp.ShardplanError, match="overlaps one that is the data of another"):
            model.b.weight.data = block[3:]

    ranks(2).run(check)


def test_a_flat_vector_can_be_assigned_again_and_again(ranks):
    def check():
        model, plain = twins(lambda model: None)
        vectors = torch.linspace(-1, 1, 84).repeat(2, 1).unbind()
        for _ in range(2):
            for each, vector in zip((model, plain), vectors, strict=True):
                nn.utils.vector_to_parameters(vector.copy_(torch.arange(84).sin()), each.parameters())
            assert_trains_alike(model, plain)

    ranks(2).run(check)


def test_parameters_may_interleave_in_one_block(ranks):
    def interleave(model):
        model.a.weight.data, model.b.weight.data = torch.linspace(-1, 1, 72).reshape(6, 12).chunk(2, dim=1)

    ranks(2).run(lambda: assert_trains_alike(*twins(interleave)))


def test_a_detached_attribute_follows_its_parameter(ranks):
    class Target(Two):
        def forward(self, x):
            return super().forward(x) + x @ self.frozen

    ranks(2).run(
        lambda: assert_trains_alike(*twins(lambda m: setattr(m, "frozen", m.a.weight.detach().t()), cls=Target))
    )


def test_a_pin_on_either_parameter_lays_out_their_memory(ranks):
    def check():
        model, plain = twins(share_transposed, pins={"b.weight": S(0)}, strategy="data")
        assert (model.a.weight.sbp, model.b.weight.sbp) == ((S(1),), (S(0),))
        assert_trains_alike(model, plain)
        with pytest.raises(sp.ShardplanError, match="Pin only one of them"):
            twins(share, pins={"a.weight": S(0), "b.weight": S(1)})

    ranks(3).run(check)


@each_time
def test_shared_memory_goes_through_a_checkpoint(ranks, tmp_path, when):
    def check():
        model, plain = twins(share, when, pins={"a.weight": S(1)}, strategy="data")
        assert_trains_alike(model, plain)
        sp.save(tmp_path / "run", model=model)
        assert sp.Plan.load(tmp_path / "run").layouts["b.weight"] == (S(1),)
        resumed, _ = twins(share, strategy="zero")
        sp.load(tmp_path / "run", model=resumed)
        assert_trains_alike(resumed, plain)

    ranks(2).run(check)


@pytest.mark.parametrize("stored", [False, True], ids=["initialised", "read"])
def test_a_meta_model_keeps_its_shared_memory(ranks, tmp_path, stored):
    plain = Two()
    share_transposed(plain)
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({name: x.clone().contiguous() for name, x in plain.state_dict().items()}, path)

    def check():
        with torch.device("meta"):
            model = Two()
        share_transposed(model)
        parallelize(model, weights=path if stored else None)
        share_transposed(plain)
        if not stored:
            plain.load_state_dict(sp.full_state_dict(model))
        assert_trains_alike(model, plain)

    ranks(2).run(check)


def new_state():
    return {name: torch.linspace(-0.5, 0.7, x.numel()).reshape(x.shape) for name, x in Two().state_dict().items()}


@each_strategy
def test_assigned_weights_train_in_the_planned_layout(ranks, strategy):
    def check():
        planned = sp.plan_of(parallelize(Two(), strategy)).layouts
        model, plain = twins(lambda m: m.load_state_dict(new_state(), assign=True), "after", strategy=strategy)
        assert {name: p.sbp for name, p in model.named_parameters()} == planned
        assert_trains_alike(model, plain)

    ranks(2).run(check)


def assign_to_a_submodule(model):
    model.b.load_state_dict({"weight": torch.eye(6) + 0.1}, assign=True, strict=False)


def assign_one_tensor_twice(model):
    state = new_state()
    model.load_state_dict(state | {"b.weight": state["a.weight"].t()}, assign=True)


def assign_one_parameter_twice(model):
    model.load_state_dict(
        new_state() | dict.fromkeys(["a.weight", "b.weight"], nn.Parameter(torch.eye(6))), assign=True
    )


def assign_own_state(model):
    model.load_state_dict(model.state_dict(), assign=True)


def set_a_new_parameter(model):
    model.a.weight = nn.Parameter(torch.eye(6) + 0.1)


@pytest.mark.parametrize(
    "change",
    [assign_to_a_submodule, assign_one_tensor_twice, assign_one_parameter_twice, assign_own_state, set_a_new_parameter],
)
def test_replaced_parameters_train(ranks, change):
    def check():
        model, plain = twins(change, "after")
        assert_trains_alike(model, plain)
        assert_plan_is_true(model)

    ranks(2).run(check)


def test_assigning_leaves_the_state_dict_alone_and_reports_a_wrong_shape(ranks):
    def check():
        model, state = parallelize(Two()), new_state()
        model.load_state_dict(state, assign=True)
        assert {type(x) for x in state.values()} == {torch.Tensor}
        with pytest.raises(RuntimeError, match=r"size mismatch for a\.bias"):
            model.load_state_dict(state | {"a.bias": torch.ones(5)}, assign=True)

    ranks(2).run(check)


def test_sharding_makes_no_reference_cycle(ranks):
    def check():
        plan, model = sp.plan_of(twins(share)[0]), Two()
        share(model)
        model.a.weight.register_hook(lambda g: g)
        gc.disable()
        try:
            shard_model(model, plan, default_job().on(plan.mesh), torch.device("cpu"))
            model.b.load_state_dict({"bias": torch.ones(6)}, assign=True, strict=False)
            model(batch()).sum().backward()
            watched = [weakref.ref(x) for x in (*model.modules(), *model.parameters(), model.a.weight._local)]
            del model
            assert [each() for each in watched] == [None] * len(watched)
        finally:
            gc.enable()

    ranks(2).run(check)


@dataclasses.dataclass
class Record:
    shift: torch.Tensor


class Holder(Two):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        self.listed = [torch.randn(6), (torch.randn(6), {"deep": torch.randn(6)})]
        self.keyed = {key: torch.randn(6) for key in ("pq", "qp")[seed % 2]}
        self.strided = torch.randn(6, 2)[:, 0]
        self.expanded = torch.randn(1).expand(6)
        self.sparse = torch.randn(6).relu().to_sparse()
        self.record = Record(torch.randn(6))
        self.unregistered = [nn.Linear(6, 6).requires_grad_(False)]
        self.arrays = [torch.randn(6).numpy()]
        self.listed.append(self.listed)

    def held(self):
        nested = self.listed[0], self.listed[1][0], self.listed[1][1]["deep"], self.keyed["p"], 2 * self.keyed["q"]
        return [*nested, self.strided, self.expanded, self.record.shift, self.unregistered[0].bias]

    def forward(self, x):
        return super().forward(x + sum(self.held()))


def test_every_rank_holds_the_first_ranks_tensors_and_arrays(ranks):
    def check():
        model, first = parallelize(Holder(rank())), Holder(0)
        for got, want in zip(model.held(), first.held(), strict=True):
            assert torch.equal(got, want)
        assert_near(model.sparse, first.sparse, tolerance=0)
        assert np.array_equal(model.arrays[0], first.arrays[0])
        assert_trains_alike(model, first)

    ranks(2).run(check)


@pytest.mark.parametrize(
    "make",
    [lambda n: [torch.ones(2)] * n, lambda n: [torch.ones(n)], lambda n: [np.broadcast_to(n, 3)]],
    ids=["length", "shape", "read-only"],
)
def test_held_data_that_cannot_take_the_first_ranks_values_is_refused(ranks, make):
    def check():
        model = Two()
        model.extra = make(rank())
        with pytest.raises(sp.ShardplanError, match=r"Ranks disagree on the model's extra\[0\]"):
            parallelize(model)

    ranks(2).run(check)


@pytest.mark.parametrize("inputs", ["global", "local"])
def test_ddp_around_a_parallelized_model_is_refused(ranks, inputs):
    def check():
        refused = pytest.raises(sp.ShardplanError, match="inside DistributedDataParallel")
        model, plain = twins(lambda model: None, strategy="data", inputs=inputs)
        with refused:
            DistributedDataParallel(model)
        with refused:
            DistributedDataParallel(nn.Sequential(model))(batch())
        assert_same_state(model, plain)

        wrapped = DistributedDataParallel(Two())
        with refused:
            parallelize(wrapped, inputs=inputs)
        parallelize(wrapped.module, inputs=inputs)
        with refused:
            wrapped(batch())

    ranks(2).run(check)
