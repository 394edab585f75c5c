"""The main job on CUDA. Each test uses every GPU at hand, on NCCL, and is skipped without one."""

import copy

import pytest
import torch
from support import models
from support.compare import assert_same_state, assert_same_step, each_strategy, pair, rank, whole_mesh
from support.kernels import needs_gpu
from support.shards import own_part

import shardplan as sp

pytestmark = needs_gpu


@pytest.fixture
def gpus(ranks):
    return ranks(min(torch.cuda.device_count(), 4))


def own_gpu():
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", rank())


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


def attend_in_half_precision():
    model, batch = models.gpt2(n_embd=192)
    batch = {name: batch[name].to(own_gpu()) for name in ("input_ids", "labels")}
    sp.verify(copy.deepcopy(model).to(own_gpu(), torch.bfloat16), batch, strategy="tensor")


def test_fused_attention_in_half_precision(gpus):
    gpus.run(attend_in_half_precision)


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
