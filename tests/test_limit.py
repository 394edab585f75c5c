"""`memory_limit` holds for what scripts really do, by what torch's allocator hands out."""

import dataclasses
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import models
from support.compare import (
    SLOW_CORES,
    assert_near,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    pair,
    peak_bytes,
    whole_mesh,
)
from torch import nn

import shardplan as sp
from shardplan import S
from shardplan.comm import transfers
from shardplan.moe import MoE

LIMIT = 24 << 20


def decoder(**more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.MistralForCausalLM(
        transformers.MistralConfig(
            **{"vocab_size": 4000, "num_key_value_heads": 2, "use_cache": False, **sizes, **more}
        )
    )


def held(model, run):
    """With the parameters, which were allocated before."""
    return peak_bytes(run) + sum(p.to_local().nbytes for p in model.parameters())


def larger_batch():
    parallel, plain = pair(decoder(), models.text(2, 16), memory_limit=LIMIT, optimizer="sgd")
    assert not sp.plan_of(parallel).is_sliced
    batch = models.text(48, 96)
    assert held(parallel, lambda: parallel(**batch).loss.backward()) <= LIMIT
    plain(**batch).loss.backward()
    assert_same_gradients(parallel, plain)
    with pytest.raises(sp.ShardplanError, match="left out to keep memory_limit"):
        parallel(**batch).logits.sum()
    with pytest.raises(sp.NoPlanFits, match=r"This call needs .* however it is sliced"):
        parallel(batch["input_ids"])
    assert_same_step(parallel, plain, models.text(2, 16))


def test_a_larger_batch_is_sliced_further_or_refused(new_ranks):
    new_ranks(2).run(larger_batch)


def read_logits():
    batch = models.text(24, 64)
    parallel, plain = pair(decoder(), batch, memory_limit=LIMIT, optimizer="sgd", strategy="data", machine=sp.Machine())
    assert sp.plan_of(parallel).is_sliced
    want = plain(**batch)
    want.loss.backward()

    def step():
        output = parallel(**batch)
        is_deferred = "_local" not in vars(output.logits)
        assert output.logits.argmax(-1).eq(want.logits.argmax(-1)).all()
        output.loss.backward()
        deferred.append(is_deferred)

    deferred = []
    for _ in range(2):
        parallel.zero_grad()
        assert held(parallel, step) <= LIMIT
        assert_same_gradients(parallel, plain)
    return deferred


def test_logits_that_a_script_reads_are_counted_from_then_on(new_ranks):
    assert new_ranks(2).run(read_logits)[0] == [True, False]


def loss_outside():
    ids = torch.randint(4000, (4, 64))
    with pytest.raises(sp.NoPlanFits) as caught:
        sp.plan(decoder(), ids, mesh=whole_mesh(), memory_limit=1, optimizer="sgd", machine=SLOW_CORES)
    limit = sum(caught.value.parts.values())
    model = sp.parallelize(decoder(), ids, memory_limit=limit, optimizer="sgd", machine=SLOW_CORES)
    size = held(model, lambda: F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten()).backward())
    assert 0.6 * limit < size <= limit


def test_a_loss_outside_the_model_is_counted(new_ranks):
    new_ranks(2).run(loss_outside)


def long_row(kind):
    length, model = 3072, decoder(vocab_size=101, sliding_window=500 if kind == "window" else None)
    batch = {name: models.text(2, length)[name][1:] for name in ("input_ids", "attention_mask", "labels")}
    if kind != "padded":
        del batch["attention_mask"]
    if kind == "packed":
        batch["position_ids"] = torch.arange(length)[None] % 700
    parallel, plain = pair(model, batch, memory_limit=LIMIT, optimizer="sgd", machine=sp.Machine())
    assert held(parallel, lambda: parallel(**batch).loss.backward()) <= LIMIT < 4 * length**2
    plain(**batch).loss.backward()
    assert_same_gradients(parallel, plain)


def test_a_long_row_needs_no_whole_mask(new_ranks):
    pool = new_ranks(2)
    for kind in ("window", "padded", "packed"):
        pool.run(long_row, kind)


def accumulate():
    model, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), torch.randn(2, 512)
    sp.parallelize(model, x, strategy="tensor", machine=SLOW_CORES)
    model(x).sum().backward()
    assert peak_bytes(lambda: model(x).sum().backward()) < 0.3 * sum(p.to_local().nbytes for p in model.parameters())


def test_accumulation_holds_no_second_copy_of_the_gradients(new_ranks):
    new_ranks(2).run(accumulate)


def sends_in_each_step(settings):
    model, sent, start = decoder(vocab_size=101), [], transfers.start
    slow_link = sp.Machine(local_bandwidth=1e6)
    parallel, plain = pair(model, models.text(4), strategy="data", machine=slow_link, **settings)

    def counting(job_mesh, batch, shards, donate=False):
        sent[-1] += sum(shard.numel() for shard in shards)
        return start(job_mesh, batch, shards, donate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "start", counting)
        for _ in range(3):
            batches = [models.text(4, length) for length in (7, 9, 7, 6)]
            sent.append(0)
            for each in (parallel, plain):
                for batch in batches:
                    (each(**batch).loss / 4).backward()
                nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                torch.optim.SGD(each.parameters(), 0.1).step()
                each.zero_grad()
    assert_same_state(parallel, plain)
    return sent[-1] / sum(p.numel() for p in plain.parameters())


@pytest.mark.parametrize("settings", [{}, {"microbatches": 2}])
def test_accumulated_gradients_are_sent_once_a_step(ranks, settings):
    assert ranks(2).run(sends_in_each_step, settings)[0] == pytest.approx(1, abs=0.1)


def crowded_experts(strategy):
    torch.manual_seed(0)
    layer, x = MoE(64, 256, num_experts=8, top_k=2), torch.randn(4096, 64).abs()
    with torch.no_grad():
        layer.router.weight[:2] += 1
    settings = {"pins": {"experts": S(0)}, "strategy": strategy, "optimizer": "sgd", "microbatches": 1}
    parallel, plain = pair(layer, x, memory_limit="1GiB", **settings)
    assert held(parallel, lambda: parallel(x).sum().backward()) <= sp.plan_of(parallel).peak_memory
    assert_same_step(parallel, plain, x)


@pytest.mark.parametrize("strategy", ["data", "tensor"])
def test_experts_that_get_all_tokens_keep_to_the_forecast(new_ranks, strategy):
    new_ranks(2).run(crowded_experts, strategy)


def new_lengths():
    batch, records = models.text(8, 16), []
    plan = sp.plan(model := decoder(vocab_size=101), batch, mesh=whole_mesh(), machine=SLOW_CORES, strategy="zero")
    parallel, plain = pair(model, batch, plan=dataclasses.replace(plan, microbatches=2, slice_bytes=1 << 12))
    assert_same_step(parallel, plain, models.text(8, 19))
    log = logging.getLogger("shardplan.engine.steps")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "info", lambda text, *_: records.append(text.split()[0]))
        for length in (13, 21, 11):
            assert_same_step(parallel, plain, models.text(8, length))
    return records


def test_a_sliced_step_serves_other_lengths(ranks):
    assert ranks(2).run(new_lengths)[0] == ["resized"] * 3


def from_host_memory():
    """On CPU it is the same memory, by the same steps."""
    batch = models.text(4)
    plan = sp.plan(model := decoder(vocab_size=101), batch, mesh=whole_mesh(), machine=SLOW_CORES, strategy="zero")
    changes = {"offloaded": ("optimizer state", "parameters"), "microbatches": 2, "regathered": ("lm_head.weight",)}
    both = pair(model, batch, plan=dataclasses.replace(plan, **changes))
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in both]
    for length in (7, 9):
        assert_same_step(*both, models.text(4, length))
        for optimizer in optimizers:
            optimizer.step()
    assert_same_state(*both)
    got, want = (
        optimizer.state[each.lm_head.weight]["exp_avg"] for optimizer, each in zip(optimizers, both, strict=True)
    )
    assert_near(got, want)
    assert not any(x.to_local().untyped_storage().resizable() for x in (got, both[0].lm_head.weight))


def test_weights_and_state_in_the_hosts_memory(ranks):
    ranks(2).run(from_host_memory)


def test_the_hosts_memory_is_the_last_resort():
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(16))), torch.empty(8, 8192)
    h100 = sp.Machine.preset("h100")
    plans = [sp.plan(model, x, mesh=sp.Mesh(1), machine=h100, memory_limit=f"{n}GiB") for n in (30, 14, 8)]
    assert [len(plan.offloaded) for plan in plans] == [0, 1, 2]
    assert plans[0].step_time < plans[1].step_time < plans[2].step_time
    with pytest.raises(sp.NoPlanFits):
        sp.plan(model, x, mesh=sp.Mesh(1), machine=dataclasses.replace(h100, host_memory=1 << 30), memory_limit="14GiB")


def test_the_share_of_the_peak_counts_half_of_causal_attention():
    class Attends(nn.Linear):
        def forward(self, x):
            return F.scaled_dot_product_attention(y := super().forward(x), y, y, is_causal=self.is_causal).sum()

    def time_at_peak(is_causal):
        with torch.device("meta"):
            model, x = Attends(8, 8), torch.empty(1, 1, 1 << 16, 8)
        model.is_causal = is_causal
        return sp.plan(model, x, mesh=sp.Mesh(1), machine=sp.Machine()).forecast.time_at_peak

    assert time_at_peak(True) == pytest.approx(time_at_peak(False) / 2, rel=0.01)
