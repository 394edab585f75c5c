"""A parallelized model under other libraries' ways to save, under `torch.compile`, and given to FSDP."""

from unittest import mock

import peft
import pytest
import torch
import transformers
from support import trainers
from support.compare import assert_near, assert_same_gradients, assert_same_state, assert_same_step, pair, rank
from torch import nn

import shardplan as sp
from shardplan.checkpoint import whole
from shardplan.engine.model import parallel_model_of


def merge_and_save(folder):
    ids, config = (
        torch.randint(2, 9, (2, 4)),
        peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False),
    )
    parallel, plain = pair(peft.get_peft_model(trainers.decoder(), config), {"input_ids": ids}, strategy="zero")
    parallel.merge_and_unload().save_pretrained(folder)
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(folder), plain.merge_and_unload())


def save_a_diffusion_model(folder):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = diffusers.UNet2DModel(4, layers_per_block=1, norm_num_groups=2, **blocks)
    parallel, plain = pair(model, (torch.randn(2, 3, 4, 4), torch.tensor([1, 2])), strategy="zero")
    with mock.patch.object(whole, "_MOST_HELD", 0):  # As if it did not fit rank 0's memory.
        parallel.save_pretrained(folder, variant="ema")
    assert_same_state(diffusers.UNet2DModel.from_pretrained(folder, variant="ema"), plain)
    assert len(list(folder.iterdir())) == 2


def save_a_sentence_model(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    if rank() == 0:
        trainers.tokenizer().save_pretrained(folder / "base")
        trainers.decoder().model.save_pretrained(folder / "base")
    torch.distributed.barrier()
    torch.manual_seed(0)
    model = SentenceTransformer(
        modules=[modules.Transformer(str(folder / "base")), modules.Pooling(16), modules.Dense(16, 6)], device="cpu"
    )
    want = model.encode(sentences := trainers.texts(3), convert_to_tensor=True)
    sp.parallelize(model, (dict(model.preprocess(sentences)),), **trainers.settings("zero"))
    model.save(str(folder / "out"))
    assert_near(SentenceTransformer(str(folder / "out"), device="cpu").encode(sentences, convert_to_tensor=True), want)


@pytest.mark.parametrize("save", [merge_and_save, save_a_diffusion_model, save_a_sentence_model])
def test_a_library_saves_whole_files(ranks, tmp_path, save):
    ranks(2).run(save, tmp_path)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(128, 32), nn.Linear(32, 8))


def train_compiled(how):
    model, plain, ids = small(), small(), torch.randint(128, (4, 6))
    if how == "in place":
        model.compile()
    model = torch.compile(model) if how == "before" else model
    model = sp.parallelize(model, ids, **trainers.settings("zero"))
    model = torch.compile(model) if how == "after" else model
    for _ in range(2):
        with sp.profile(model) as profile:
            assert_same_step(model, plain, ids)
    assert profile.wholly_planned and sp.plan_of(model).mesh.size == 2 and parallel_model_of(model).setup.compiled


@pytest.mark.parametrize("how", ["before", "in place", "after"])
def test_a_compiled_model_is_one_with_compile_set(ranks, how):
    ranks(2).run(train_compiled, how)


def orthogonalize(x):
    x = x / (x.norm() + 1e-7)
    for _ in range(2):
        x = 1.5 * x - 0.5 * (x @ x.mT) @ x
    return x


def use_compiled_functions():
    ids = torch.randint(128, (4, 6))
    parallel, plain = pair(small(), ids, strategy="zero")

    def step(model):
        model(ids).square().mean().backward()

    torch.compile(step)(parallel)
    step(plain)
    assert_same_gradients(parallel, plain)
    assert_near(torch.compile(orthogonalize)(parallel[1].weight.grad), orthogonalize(plain[1].weight.grad))
    torch.compile(torch.optim.Adam(parallel.parameters(), eps=1e-2).step)()
    torch.optim.Adam(plain.parameters(), eps=1e-2).step()
    assert_same_state(parallel, plain)


def test_compiled_functions_take_global_tensors(ranks):
    ranks(2).run(use_compiled_functions)


def give_to_fsdp():
    from torch.distributed import fsdp

    ids = torch.randint(128, (4, 6))
    parallel, plain = pair(small(), ids, strategy="zero")
    for wrap in (fsdp.fully_shard, lambda model: fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))):
        for module in (parallel, parallel[1], nn.Sequential(parallel)):
            with pytest.raises(sp.ShardplanError, match='strategy="zero"'):
                wrap(module)
    assert_same_step(parallel, plain, ids)


def test_fsdp_is_refused(ranks):
    ranks(2).run(give_to_fsdp)
