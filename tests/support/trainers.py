"""Small models, data and checks for the tests of trainers. Each script runs once in one process, and once on ranks."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

import shardplan as sp
from support.compare import SLOW_CORES, assert_near

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(59))]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def config():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaConfig(
        vocab_size=len(WORDS), tie_word_embeddings=True, initializer_range=0.3, **sizes, **ids
    )


def decoder():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config())


def rows(count, seed=0):
    """Token ids, in rows of 4 to 9."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 10, (count,), generator=generator).tolist()
    return [torch.randint(2, len(WORDS), (length,), generator=generator).tolist() for length in lengths]


def texts(count, seed=0):
    return [" ".join(WORDS[each] for each in row) for row in rows(count, seed)]


def settings(strategy):
    return {"strategy": strategy, "machine": SLOW_CORES}


def as_launched(script, *args, **kwargs):
    """With torchrun's variables, by which the libraries learn of the ranks."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables), only_rank_0_writes():
        return script(*args, **kwargs)


@contextlib.contextmanager
def only_rank_0_writes():
    """A rank gets an error for any file that it opens to write in a folder named `out`."""

    def checked(function):
        def call(path, mode="r", *args, **kwargs):
            assert not (set(mode) & set("wax") and "/out" in str(path)), f"rank {dist.get_rank()} writes {path}"
            return function(path, mode, *args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        if dist.get_rank():
            for name in ("builtins.open", "io.open"):
                stack.enter_context(mock.patch(name, checked(open)))
            stack.enter_context(mock.patch("torch.save", side_effect=AssertionError("a further rank saves")))
        yield


def weights_of(model):
    """On ranks, some must be split."""
    if dist.is_initialized():
        assert any(isinstance(sbp, sp.S) for p in model.parameters() for sbp in p.sbp)
    return sp.full_state_dict(model)


def assert_same_results(on_ranks, alone, tolerance=1e-4):
    """Each is a dict of tensors, and a list of dicts of numbers."""
    for weights, logs in on_ranks:
        assert weights.keys() == alone[0].keys()
        for name, want in alone[0].items():
            assert_near(weights[name], want, name, tolerance=tolerance)
        assert logs
        for got, want in zip(logs, alone[1], strict=True):
            assert got == pytest.approx(want, rel=tolerance, abs=tolerance), (got, want)


def files_in(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("*"))
