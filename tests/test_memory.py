"""Plans under a memory limit: they fit, give the same results, and predict what is really allocated."""

import dataclasses
import re
from unittest import mock

import psutil
import pytest
import torch
import transformers
from support import models
from support.compare import SLOW_CORES, assert_near, assert_same_step, call, loss_of, pair, peak_bytes
from torch import nn

import shardplan as sp
from shardplan import B, Mesh
from shardplan.kernels.matmul import op as products
from shardplan.ops.registry import kernel_overrides
from shardplan.units import parse_size

MACHINE = sp.Machine()


def long_text(**options):
    return models.gpt2(layers=2, **options)[0], models.text(6, 32)


def deep_mlp():
    return nn.Sequential(*[each for _ in range(8) for each in (nn.Linear(32, 32), nn.GELU())]), torch.randn(512, 32)


def wide_mlp():
    return nn.Sequential(*[each for _ in range(6) for each in (nn.Linear(768, 768), nn.GELU())]), torch.randn(512, 768)


def smallest_limit(workload, **settings):
    with pytest.raises(sp.NoPlanFits) as caught:
        sp.plan(*workload, mesh=Mesh(2), memory_limit=1, **{"machine": MACHINE, **settings})
    return re.search(r'memory_limit="(.*?)"', str(caught.value))[1], str(caught.value)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GB", 24 * 10**9),
        ("24 GiB", 24 * 2**30),
        (" 1.5gib ", 3 * 2**29),
        ("512M", 512 * 10**6),
        ("1e9", 10**9),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert sp.Config(memory_limit=text).memory_limit == size


@pytest.mark.parametrize("microbatches", [1, None])
def test_a_lower_limit_gives_a_smaller_and_slower_plan(microbatches):
    workload, settings = deep_mlp(), {"machine": MACHINE, "microbatches": microbatches}
    plans = [sp.plan(*workload, mesh=Mesh(2), **settings)]
    least = parse_size(smallest_limit(workload, **settings)[0], "")
    for limit in (plans[0].peak_memory, (plans[0].peak_memory + least) // 2, least):
        plans.append(sp.plan(*workload, mesh=Mesh(2), memory_limit=limit, **settings))
        assert plans[-1].peak_memory == sum(plans[-1].peak_parts.values()) <= limit
    assert plans[0].step_time == plans[1].step_time < plans[2].step_time < plans[3].step_time
    assert plans[3].recomputed if microbatches else plans[3].microbatches > 1


def test_the_default_limit_is_the_machines_memory():
    model, x = wide_mlp()
    slow_link = dataclasses.replace(MACHINE, local_bandwidth=1e6)
    free = sp.plan(model, x[:4], mesh=Mesh(2), machine=slow_link, wait_time=1.0)
    small = dataclasses.replace(slow_link, memory=free.peak_memory * 3 // 4)
    limited = sp.plan(model, x[:4], mesh=Mesh(2), machine=small, wait_time=1.0)
    assert set(free.layouts.values()) == {(B,)}
    assert limited.peak_parts["optimizer state"] < 0.75 * free.peak_parts["optimizer state"]


def test_when_nothing_fits_the_error_says_what_would():
    model, x = wide_mlp()
    _, message = smallest_limit((model, x[:4]), pins={"*": B})
    assert re.search(
        r"at the optimizer's step:\n +optimizer state 27.0 MiB, parameters 13.5 MiB, gradients 13.5 MiB", message
    )
    assert re.search(r"remove the pins \(\*\) \(it then needs 3\d.\d MiB\)", message)


class ByHand(nn.Linear):
    def forward(self, x):
        return super().forward(x).to_local()


def test_the_smallest_limit_does_not_depend_on_the_link():
    def workload():
        config = transformers.LlamaConfig(vocab_size=1000, hidden_size=256, intermediate_size=704, num_hidden_layers=1)
        return transformers.LlamaForCausalLM(config), models.text(2, 16)

    links = [sp.Machine(local_latency=latency, local_bandwidth=3e9) for latency in (1e-4, 1e-2)]
    quick, slow = (parse_size(smallest_limit(workload(), machine=each)[0], "the limit") for each in links)
    assert slow == pytest.approx(quick, rel=0.05)


def test_a_limit_is_refused_for_a_model_without_a_graph():
    with pytest.raises(sp.ShardplanError, match=r"memory_limit can't be kept.*own shard"):
        sp.plan(ByHand(2, 2), torch.ones(2), mesh=Mesh(2), memory_limit="1GiB")


def train_in_the_least_memory(make, strategy, limit):
    model, batch = make()
    parallel, plain = pair(model, batch, strategy=strategy, memory_limit=limit, microbatches=1)
    assert sp.plan_of(parallel).recomputed or sp.plan_of(parallel).recomputed_ops
    for _ in range(2):
        assert_same_step(parallel, plain, batch)
    if make is long_text:
        parallel.zero_grad()
        with pytest.raises(sp.NoPlanFits, match=r"This call needs .* however it is sliced"):
            parallel(**batch).logits.square().mean().backward()
        assert_same_step(parallel, plain, models.text(2, 32), lambda output: output.logits.square().mean())


def tall_resnet():
    return models.resnet()[0], models.images(16, 48)


@pytest.mark.parametrize(
    ("make", "strategy"), [(long_text, "auto"), (long_text, "zero"), (deep_mlp, "tensor"), (tall_resnet, "data")]
)
def test_recomputation_changes_no_result(ranks, make, strategy):
    limit, _ = smallest_limit(make(), strategy=strategy, machine=SLOW_CORES, microbatches=1)
    ranks(2).run(train_in_the_least_memory, make, strategy, limit)


def recompute_dropout(limit):
    gradients = []
    for settings in ({}, {"memory_limit": limit, "microbatches": 1}):
        torch.manual_seed(0)
        model, batch = long_text(dropout=0.3)
        sp.parallelize(model, batch, strategy="data", machine=SLOW_CORES, **settings)
        model(**batch).loss.backward()
        gradients.append(sp.gather(model.transformer.wpe.weight.grad))
    assert sp.plan_of(model).recomputed
    assert_near(*gradients)


def test_recomputation_draws_the_same_masks(ranks):
    ranks(2).run(
        recompute_dropout,
        smallest_limit(long_text(dropout=0.3), strategy="data", machine=SLOW_CORES, microbatches=1)[0],
    )


def allocate(make, settings):
    """The plan, and the most bytes that torch's allocator has handed out in the second step."""
    model, batch = make()
    parallel, plain = pair(model, batch, **settings)
    assert_same_step(parallel, plain, batch)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)  # The form that needs the temporaries.
    optimizer.step()
    optimizer.zero_grad()

    def step():
        output = call(model, batch)
        loss_of(output).backward() if isinstance(batch, dict) else output.sum().backward()
        optimizer.step()

    grown = peak_bytes(step)
    return sp.plan_of(model), grown + 3 * sum(p.to_local().nbytes for p in model.parameters())


@pytest.mark.parametrize(
    ("make", "strategy", "tight"),
    [(wide_mlp, "data", False), (wide_mlp, "zero", True), (wide_mlp, "tensor", False), (long_text, "auto", True)],
)
def test_the_predicted_peak_is_what_gets_allocated(new_ranks, make, strategy, tight):
    settings = {"strategy": strategy, "machine": SLOW_CORES}
    if tight:
        settings["memory_limit"] = smallest_limit(make(), **settings)[0]
    plan, allocated = new_ranks(2).run(allocate, make, settings)[0]
    assert 0.9 * plan.peak_memory <= allocated <= plan.peak_memory
    assert bool(plan.regathered) >= (strategy == "zero")


def step_with_own_products():
    """How many products the kernel ran, and the bytes of LLVM that are resident after them."""
    model, batch = wide_mlp()
    with (
        mock.patch.dict(kernel_overrides, products.FORMS),
        mock.patch.object(products, "replaces_products", lambda: True),
        mock.patch.object(products, "product", wraps=products.product) as product,
    ):
        assert_same_step(*pair(model, batch, machine=SLOW_CORES, memory_limit="1GiB"), batch)
    resident = sum(each.rss for each in psutil.Process().memory_maps() if "libllvmlite" in each.path)
    assert sp.argmax(batch, 0).equal(batch.argmax(0))  # LLVM still works.
    return product.call_count, resident


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's memory maps")
def test_a_step_under_a_limit_does_not_hold_llvm(new_ranks):
    for calls, resident in new_ranks(2).run(step_with_own_products):
        assert calls >= 12
        assert 0 < resident < 10 * 2**20


def test_memory_is_set_aside_for_a_kernel_that_a_step_compiles():
    class Peaks(nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)).sum(), y.argmax(1)

    def set_aside(kind):
        with torch.device("meta"):
            model, batch = kind(8192, 8192), torch.empty(4, 8192)
        plan = sp.plan(model, batch, mesh=Mesh(2), machine=sp.Machine(reserved_memory=2**20))
        return plan.peak_parts["the process itself"]

    assert set_aside(nn.Linear) < 2 * 2**20 < 80 * 2**20 < set_aside(Peaks)
