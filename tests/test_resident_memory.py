"""`memory_limit` on CPU, by a rank's resident size."""

import contextlib
import mmap
import re
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import transformers
from support import models
from support.compare import SLOW_CORES, assert_same_step, pair
from support.ranks import Ranks
from torch import nn

import shardplan as sp
from shardplan.comm.outbox import Outbox, return_outbox_pages
from shardplan.engine import steps
from shardplan.host.memory import resident_bytes, return_freed_memory
from shardplan.host.processor import vector_lanes
from shardplan.kernels.library import cpu_kernels

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's memory maps")
MIB = 1 << 20


def decoder(vocabulary, width):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))


def first_run(limit):
    """The peak growth in the steps, and what LLVM and the outboxes hold after them."""
    ids, before = torch.randint(30000, (12, 256)), resident_bytes()
    batch = {"input_ids": ids, "labels": ids}
    model = sp.parallelize(decoder(30000, 128), batch, memory_limit=limit)
    assert sp.plan_of(model).is_sliced
    optimizer = torch.optim.AdamW(model.parameters())
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    maps = psutil.Process().memory_maps()
    return peak - before, sum(each.rss for each in maps if re.search("libllvmlite|memfd:shardplan", each.path))


def test_a_run_that_measures_the_machine_keeps_the_limit(tmp_path):
    with contextlib.closing(Ranks(2, variables={"SHARDPLAN_CACHE": str(tmp_path)})) as pool:
        for peak, left in pool.run(first_run, 360 * MIB):
            assert 180 * MIB < peak <= 360 * MIB
            assert left < 10 * MIB


def many_lengths():
    settings = {"memory_limit": "512MiB", "microbatches": 4, "strategy": "data", "machine": SLOW_CORES}
    parallel, plain = pair(decoder(models.VOCABULARY, 16), models.text(8, 37), **settings)
    sizes = []
    with mock.patch.object(steps, "Template", wraps=steps.Template) as lowerings:
        for length in [*range(37, 87), 37, 50]:
            assert_same_step(parallel, plain, models.text(8, length))
            return_freed_memory()
            sizes.append(resident_bytes())
    assert lowerings.call_count <= 2  # Forgetting causes none.
    assert max(sizes) - sizes[2] <= 24 * MIB

    with mock.patch.object(steps, "Step", wraps=steps.Step) as resizings:
        for length in (37, 50, 51) * 4:
            parallel(**models.text(8, length))
    assert resizings.call_count <= 3


def test_new_lengths_leave_little_behind(new_ranks):
    new_ranks(2).run(many_lengths)


class SkipsLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, 0.0) for _ in range(12))

    def forward(self, x, skipped):
        for number, layer in enumerate(self.layers):
            x = x if skipped >> number & 1 else layer(x)
        return x.sum()


def many_paths():
    x, sizes = torch.randn(5, 3, 8), []
    model = sp.parallelize(SkipsLayers(), (x, 0), memory_limit="512MiB", machine=SLOW_CORES)
    for skipped in range(30):
        model(x, skipped).backward()
        sizes.append(resident_bytes())
    return sizes[-1] - sizes[15]


def test_new_paths_through_a_model_leave_little_behind(new_ranks):
    assert new_ranks(1).run(many_paths)[0] < 12 * MIB


def split_loss():
    ids = torch.randint(8000, (4, 64))
    batch, pins = {"input_ids": ids, "labels": ids}, {"lm_head.weight": sp.S(0)}
    both = pair(decoder(8000, 16), batch, memory_limit="1GiB", strategy="tensor", pins=pins, machine=SLOW_CORES)
    kernel = cpu_kernels("rows").over_rows
    with (
        mock.patch.object(kernel, "write", side_effect=AssertionError("it compiles"), __name__="over_rows"),
        mock.patch.object(kernel, "prepare", wraps=kernel.prepare) as launches,
    ):
        assert_same_step(*both, batch)
    return launches.call_count


@pytest.mark.skipif(not vector_lanes(), reason="needs AVX2")
def test_the_kernels_of_a_loss_are_compiled_before_the_steps(new_ranks):
    assert new_ranks(2).run(split_loss) == [3, 3]


def test_an_unread_message_outlasts_the_return_of_pages():
    memory, sent = mmap.mmap(-1, MIB), [torch.randn(5000) for _ in range(3)]
    sender, reader = Outbox(memory, 0, MIB, is_sender=True), Outbox(memory, 0, MIB, is_sender=False)
    offsets = [sender.put(each) for each in sent]
    reader.clear(offsets[0])
    reader.clear(offsets[2])
    return_outbox_pages()
    assert reader.at(offsets[1], 5000, torch.float32).equal(sent[1])
    assert not reader.at(offsets[2], 5000, torch.float32)[-1000:].any()
