"""The main job on CUDA. Ranks use NCCL, and share a GPU if there are too few. Each test is skipped without one."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import transformers
from support import models
from support.compare import (
    STRATEGIES,
    assert_near,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    each_strategy,
    pair,
    rank,
    whole_mesh,
)
from support.kernels import needs_gpu
from support.shards import own_part

import shardplan as sp
from shardplan.executor import replay
from shardplan.moe import experts

pytestmark = needs_gpu


@pytest.fixture(params=[1, 2, 3], ids=lambda size: f"{size}_ranks")
def gpus(request, ranks):
    return ranks(request.param)


def own_gpu():
    return torch.device("cuda", rank() % torch.cuda.device_count())


def train(name, strategy):
    model, batch = models.MODELS[name]()
    model, batch = model.to(own_gpu()), torch.utils._pytree.tree_map(lambda x: x.to(own_gpu()), batch)
    both = pair(model, batch, strategy=strategy)
    for _ in range(2):
        assert_same_step(*both, batch)
        for each in both:
            torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            torch.optim.AdamW(each.parameters(), eps=1e-2, fused=True).step()
    assert_same_state(*both)


@each_strategy
@pytest.mark.parametrize("name", models.MODELS)
def test_training_matches_one_process(gpus, name, strategy):
    gpus.run(train, name, strategy)


def train_in_slices_from_host_memory():
    model, _ = models.llama()
    model, batch = model.to(own_gpu()), {name: x.to(own_gpu()) for name, x in models.text(8, 16).items()}
    plan = sp.plan(model, batch, mesh=whole_mesh(), machine=sp.Machine.preset("h100"), strategy="zero", microbatches=2)
    changes = {"slice_bytes": 1 << 10, "offloaded": ("optimizer state", "parameters")}
    both = pair(model, batch, plan=dataclasses.replace(plan, **changes))
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-2) for each in both]
    for _ in range(2):
        assert_same_step(*both, batch)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_state(*both)


def test_slices_and_offloading(gpus):
    gpus.run(train_in_slices_from_host_memory)


def attend_in_half_precision():
    model, batch = models.gpt2(n_embd=192)
    batch = {name: batch[name].to(own_gpu()) for name in ("input_ids", "labels")}
    sp.verify(copy.deepcopy(model).to(own_gpu(), torch.bfloat16), batch, strategy="tensor")


def test_fused_attention_in_half_precision(gpus):
    gpus.run(attend_in_half_precision)


def long_decoder(dropout=0.0):
    """Its rows are long enough for attention's backward to add with atomics, in an order that varies."""
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, attention_dropout=dropout, **sizes)
    ids = torch.randint(1000, (6, 1024)).to(own_gpu())
    return transformers.LlamaForCausalLM(config).to(own_gpu()), {"input_ids": ids, "labels": ids}


def train_under_autocast(strategy, padded):
    model, batch = long_decoder()
    if padded:
        batch["attention_mask"] = (torch.arange(1024) < torch.tensor([[1024], [700], [3]] * 2)).long().to(own_gpu())
    with torch.autocast("cuda", torch.bfloat16):
        parallel, plain = pair(model, batch, strategy=strategy)
    for _ in range(2):
        for each in (parallel, plain):
            each.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = each(**batch).loss
            loss.backward()
        assert_same_gradients(parallel, plain, tolerance=8 * torch.finfo(torch.bfloat16).eps)
    return {name: sp.gather(p.grad).cpu() for name, p in parallel.named_parameters()}


@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("strategy", [*STRATEGIES, "replicate"])
def test_under_autocast_all_ranks_have_the_same_bits(gpus, strategy, padded):
    first, *others = gpus.run(train_under_autocast, strategy, padded)
    for each in others:
        assert [name for name in first if not torch.equal(each[name], first[name])] == []


def replay_a_compiled_step(strategy):
    model, batch = models.llama()
    ids = batch["input_ids"].to(own_gpu())
    settings = {"strategy": strategy, "compile": True, "machine": sp.Machine.preset("h100")}
    both = pair(model.to(own_gpu()), {"input_ids": ids, "labels": ids}, **settings)
    with mock.patch.object(replay, "capture", wraps=replay.capture) as capture:
        for step in range(6):
            assert_same_step(*both, dict.fromkeys(["input_ids", "labels"], ids.roll(step, 1)))
            for each in both:
                torch.optim.SGD(each.parameters(), 0.1).step()
    assert capture.call_count == 2


@pytest.mark.parametrize("strategy", ["zero", "tensor"])
def test_cuda_graphs_match_one_process(gpus, strategy):
    gpus.run(replay_a_compiled_step, strategy)


def test_experts_in_bfloat16_match_the_cpu():
    torch.manual_seed(0)
    x, ids, weights = torch.randn(37, 64), torch.randint(7, (37, 2)), torch.rand(37, 2)  # The last expert is idle.
    operands, found = [x, weights, torch.randn(8, 96, 64) / 8, torch.randn(8, 64, 48) / 8], []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float32)):
        x, weights, *matrices = leaves = [each.to(device, dtype).requires_grad_() for each in operands]
        out = experts.experts(x, ids.to(device), weights, *matrices, "silu")
        found.append([each.float().cpu() for each in (out, *torch.autograd.grad(out.square().sum(), leaves))])
    for got, want in zip(*found, strict=True):
        assert_near(got, want, tolerance=5e-2)


def compress_gradients():
    states = []
    for device in ("cpu", own_gpu()):
        torch.manual_seed(0)
        parameters = [torch.nn.Parameter(x.to(device)) for x in torch.randn(3, 40, 50, dtype=torch.float64)]
        optimizer = sp.dgc.DGCMomentum(parameters, 0.1, sparsity=0.9, min_numel=0, clip_norm=1.0)
        torch.manual_seed(rank())
        for _ in range(3):
            for p in parameters:
                p.grad = torch.randn(p.shape, dtype=p.dtype).to(device)
            optimizer.step()
        states.append([p.detach().cpu() for p in parameters])
    torch.testing.assert_close(*states)


def test_compression_matches_the_cpu(gpus):
    gpus.run(compress_gradients)


def convert():
    whole = torch.arange(35.0).view(5, 7)
    for source in (sp.S(0), sp.S(1), sp.B, sp.P):
        assert sp.empty((5, 7), mesh=whole_mesh(), sbp=source, device=own_gpu()).to_local().device == own_gpu()
        x = sp.distribute(whole.to(own_gpu()), mesh=whole_mesh(), sbp=source)
        for target in (sp.S(0), sp.S(1), sp.B):
            assert torch.equal(x.to_global(target).to_local().cpu(), own_part(whole, (target,), x.mesh))
    drawn = []
    for device in ("cpu", own_gpu()):
        torch.manual_seed(0)
        drawn.append(sp.gather(sp.rand((5, 7), mesh=whole_mesh(), sbp=sp.S(1), device=device)).cpu())
    assert torch.equal(*drawn)


def test_global_tensors(gpus):
    gpus.run(convert)
