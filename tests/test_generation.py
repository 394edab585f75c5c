"""`generate()` runs planned, on weights that are moved once."""

from unittest import mock

import pytest
import torch
from support import models
from support.compare import assert_near, pair

import shardplan as sp
from shardplan.engine import generation

FAST_LINKS = sp.Machine(local_latency=1e-9, transfer_cost=1e-9, local_bandwidth=1e13, op_overhead=1e-12, memory="8GiB")


def generated(model, ids, **more):
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings, **more)


def assert_same_generation(model, plain, ids, **more):
    got, want = (generated(each, ids, **more) for each in (model, plain))
    assert got.sequences.tolist() == want.sequences.tolist()
    for ours, theirs in zip(got.logits, want.logits, strict=True):
        assert_near(ours, theirs)
    return got


def counting_copies():
    return mock.patch.object(generation, "_Copy", wraps=generation._Copy)


def between_training_steps(strategy):
    model, batch = models.llama()
    model, plain = pair(model, batch, strategy=strategy, machine=FAST_LINKS)
    layouts, ids = [p.sbp for p in model.parameters()], batch["input_ids"][:1]
    assert_same_generation(model.eval(), plain.eval(), ids)
    for length in (3, 5):
        for each in (model, plain):
            each(**batch).loss.backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
        with sp.profile(model) as profile, counting_copies() as copies:
            got = assert_same_generation(model, plain, ids[:, :length])
        assert not profile.op_by_op
        weights = [id(call.args[0]) for call in copies.call_args_list]
        assert 0 < len(weights) == len(set(weights))
    assert got.past_key_values.layers[0].keys.sbp == (sp.S(1),)
    assert [p.sbp for p in model.parameters()] == layouts
    assert not model._parallel.generation._copies
    assert_same_generation(model, plain, batch["input_ids"], num_beams=2)


@pytest.mark.parametrize("strategy", ["data", "zero", "pipeline"])
def test_it_is_planned_with_the_cache_split_by_heads(ranks, strategy):
    ranks(2).run(between_training_steps, strategy)


def without_room():
    model, batch = models.llama()
    model, plain = pair(model, batch, strategy="zero", machine=FAST_LINKS)
    model._parallel.generation._room = 0
    with counting_copies() as copies:
        for _ in range(2):
            assert_same_generation(model.eval(), plain.eval(), batch["input_ids"])
    assert not copies.called


def test_without_room_weights_are_used_as_they_lie(ranks):
    ranks(2).run(without_room)


def changing_weights():
    model, batch = models.llama()
    model, plain = pair(model, batch, strategy="data", machine=FAST_LINKS)

    def change(module, *_):
        module.model.layers[0].mlp.up_proj.weight.data.mul_(1.5)
        module.model.layers[0].mlp.down_proj.weight.mul_(-1)

    for each in (model, plain):
        each.eval().register_forward_pre_hook(change)
    assert_same_generation(model, plain, batch["input_ids"][:1])


def test_a_weight_that_changes_in_a_generation_is_moved_again(ranks):
    ranks(2).run(changing_weights)
