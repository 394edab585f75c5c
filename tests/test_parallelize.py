"""What `parallelize` keeps, what it refuses, and `verify`."""

import copy
import inspect
import io
import random
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch
from support import models
from support.compare import SLOW_CORES, assert_same_state, assert_same_step, each_strategy, pair, rank, whole_mesh
from torch import nn

import shardplan as sp
from shardplan import Mesh
from shardplan.api import planning
from shardplan.ops import registry


def keep_the_model():
    model, batch = models.gpt2()
    model.transformer.wpe.requires_grad_(False)
    model.lm_head.weight.note = "kept"
    before, signature = dict(model.named_parameters()), inspect.signature(model.forward)
    state = torch.get_rng_state(), random.getstate(), list(model.state_dict())
    parallel, plain = pair(model, batch, strategy="tensor")
    assert parallel is model
    assert type(model) is type(plain)
    assert inspect.signature(model.forward) == signature
    assert torch.equal(torch.get_rng_state(), state[0])
    assert (random.getstate(), list(model.state_dict())) == state[1:]
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.note == "kept"
    for name, p in model.named_parameters():
        assert p is before[name]
        assert isinstance(p, nn.Parameter)
        assert (type(p), p.requires_grad) == (sp.GlobalTensor, "wpe" not in name)
    assert_same_step(model, plain, batch)
    output = model(**batch)
    assert (type(output.loss), type(output.logits)) == (torch.Tensor, sp.GlobalTensor)
    assert_same_step(copy.deepcopy(model), plain, batch)


def test_the_model_keeps_its_class_names_ties_and_flags(ranks):
    ranks(2).run(keep_the_model)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.b.weight = self.a.weight
        nn.init.constant_(self.a.weight, 2)

    def forward(self, x):
        return (self.a(x) * self.b(x)).sum()


def tie(strategy):
    model = sp.parallelize(Tied(), torch.ones(1, 1), strategy=strategy, machine=SLOW_CORES)
    model(torch.ones(1, 1)).backward()
    return [p.grad.item() for p in model.parameters()]


@each_strategy
def test_a_tied_weight_gets_both_gradients(ranks, strategy):
    assert ranks(2).run(tie, strategy) == [[4], [4]]


def start_from_other_weights():
    first, batch = models.unet()
    torch.manual_seed(rank())
    model = models.unet()[0]
    model.top[1].running_mean += rank()
    assert_same_state(sp.parallelize(model, batch, machine=SLOW_CORES), first, tolerance=0)


def test_every_rank_takes_the_first_ranks_weights_and_buffers(ranks):
    ranks(3).run(start_from_other_weights)


def test_under_plain_python_it_is_one_rank():
    model, batch = models.gpt2()
    parallel, plain = pair(model, batch, machine=None)
    assert_same_step(parallel, plain, batch)
    assert sp.plan_of(parallel).mesh == Mesh(1)
    assert not torch.distributed.is_initialized()


def measure_twice():
    first = sp.Machine.measure(refresh=True)
    with mock.patch("shardplan.calibrate.measuring.device_rates", side_effect=AssertionError("measured again")):
        model, x = models.mlp()
        assert sp.plan_of(sp.parallelize(model, x)).machine == first != sp.Machine()
    return first


def test_the_machine_is_measured_once_and_alike_on_all_ranks(ranks):
    first, second = ranks(2).run(measure_twice)
    assert first == second


def use_a_plan(plan):
    model, batch = models.gpt2()
    with mock.patch.object(planning, "search", side_effect=AssertionError("searched again")):
        parallel, plain = pair(model, batch, plan=plan)
    assert sp.plan_of(parallel) == plan
    assert_same_step(parallel, plain, batch)


def test_a_plan_made_elsewhere_skips_the_search(ranks):
    model, _ = models.gpt2()
    ranks(2).run(use_a_plan, sp.plan(model, models.text(8, 16), mesh=Mesh(2), machine=SLOW_CORES))


def choose_a_mesh(machine):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(1024, 64)
    parallel, plain = pair(model, x, machine=machine)
    assert_same_step(parallel, plain, x)
    return sp.plan_of(parallel).mesh


def test_the_mesh_follows_the_machines(ranks):
    rates = {"matmul_rate": 1e6, "local_bandwidth": 1e9, "remote_bandwidth": 1e4}
    assert set(ranks(4).run(choose_a_mesh, sp.Machine(**rates))) == {Mesh(4)}
    assert set(ranks(4).run(choose_a_mesh, sp.Machine(**rates, ranks_per_machine=2))) == {Mesh((2, 2))}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_shows_only_on_a_terminal(stream):
    with redirect_stderr(stream()) as shown:
        pair(*models.mlp())
    assert ("searching for a plan" in shown.getvalue()) == bool(shown.getvalue()) == (stream is Terminal)


def with_ids(batch, name, value):
    return {**batch, name: torch.full_like(batch[name], value)}


BAD_INPUT = {
    "keyword": (lambda batch: {"example": {**batch, "inputs_embeds": torch.ones(3)}}, "rejects the example.*both"),
    "shape": (lambda batch: {"example": {**batch, "labels": batch["labels"][:2]}}, "rejects the example.*batch_size"),
    "token": (lambda batch: {"example": with_ids(batch, "input_ids", 101)}, "wte.*index 101, but takes 0 to 100"),
    "label": (lambda batch: {"example": with_ids(batch, "labels", 500)}, "the loss gets index 500"),
    "one rank's token": (lambda batch: {"example": with_ids(batch, "input_ids", 101 * rank())}, "rank 1"),
    "no example": (lambda batch: {"example": "text"}, "example must be a tensor, a tuple"),
    "examples differ": (lambda batch: {"example": models.text(length=5 + rank())}, r"\(3, 5\).* rank 0.*\(3, 6\)"),
    "mesh": (lambda batch: {"mesh": Mesh(4)}, r"has 4 rank\(s\), but this job has 2"),
    "setting": (lambda batch: {"stratgy": "data"}, "Unknown setting 'stratgy'. Did you mean 'strategy'?"),
    "one rank's setting": (lambda batch: {"oops": 1} if rank() else {}, "On rank 1: Unknown setting"),
    "strategy": (lambda batch: {"strategy": "ddp"}, "strategy='ddp' is unknown. Choose from 'auto'"),
    "settings differ": (lambda batch: {"strategy": ["data", "zero"][rank()]}, "data on rank 0; zero on rank 1"),
    "ratio": (lambda batch: {"computation_cost_ratio": -1}, "0 or more"),
    "pin": (lambda batch: {"pins": {"nothing": sp.B}}, "^The pin 'nothing' matches no parameter"),
    "limit": (lambda batch: {"memory_limit": "1kB"}, "^No plan fits"),
    "device": (lambda batch: {"device": "abacus"}, "The device abacus can't be used"),
    "plan": (lambda batch: {"plan": sp.plan(*models.mlp(), mesh=Mesh(2))}, "plan is for another model"),
}


def refuse(case):
    model, batch = models.gpt2(layers=1)
    plain, (arguments, message) = copy.deepcopy(model), BAD_INPUT[case]
    with pytest.raises(sp.ShardplanError, match=message) as caught:
        sp.parallelize(model, **{"example": batch, **arguments(batch)})
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert vars(model).keys() == vars(plain).keys()
    assert_same_state(model, plain, tolerance=0)
    assert_same_step(model, plain, batch, tolerance=0)
    return str(caught.value)


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_error_on_every_rank_and_changes_nothing(ranks, case):
    first, second = ranks(2).run(refuse, case)
    assert first == second


def refuse_models():
    x = torch.ones(2, 3)
    for model, message in [
        (nn.Linear(3, 4 + rank()), r"the parameter weight: shape \(4, 3\).* on rank 0; shape \(5, 3\).* on rank 1"),
        (nn.LazyLinear(4), "Run the model once first"),
        (torch.relu, "model must be a torch.nn.Module"),
        (sp.parallelize(nn.Linear(3, 4), x), "Call parallelize once"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.parallelize(model, x)
    with pytest.raises(sp.ShardplanError, match="has no plan"):
        sp.plan_of(nn.Linear(3, 4))


def test_bad_models_are_refused(ranks):
    ranks(2).run(refuse_models)


def verify_models():
    for model, batch in (models.gpt2(dropout=0.1), models.unet()):
        plain = copy.deepcopy(model)
        assert sp.verify(model, batch, machine=SLOW_CORES).mesh == whole_mesh()
        assert_same_state(model, plain, tolerance=0)
        assert all(p.grad is None for p in model.parameters())


def test_verify_passes_and_leaves_the_model_alone(ranks):
    ranks(2).run(verify_models)


def verify_a_wrong_rule():
    op = torch.ops.aten.tanh_backward.default
    doubled = sp.Rule("n d, n d -> n d", split="n", local=lambda shard, grad, y: 2 * op(grad, y))
    with (
        mock.patch.dict(registry.entries),
        pytest.raises(sp.ShardplanError, match=r"the gradient of 0\.weight differs"),
    ):
        sp.rule(op)(lambda: doubled)
        sp.verify(*models.mlp(), strategy="data", machine=SLOW_CORES)
    registry.rules_changed()


def test_verify_names_the_first_tensor_that_differs(ranks):
    ranks(2).run(verify_a_wrong_rule)
