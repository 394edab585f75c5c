"""Models that are built on the meta device get their values shard by shard."""

import copy
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import models
from support.compare import SLOW_CORES, assert_same_state, assert_same_step, warns_on_the_first_rank
from torch import nn

import shardplan as sp
from shardplan import S
from shardplan.checkpoint import pieces

SETTINGS = {"machine": SLOW_CORES, "strategy": "tensor", "device": "cpu"}


def on_meta(plain, kind=None):
    with torch.device("meta"):
        return (kind or type(plain))(copy.deepcopy(plain.config))


def load(name, folder, **settings):
    plain, batch = models.MODELS[name]()
    pieces._BYTES_AT_ONCE, usual = 256, pieces._BYTES_AT_ONCE
    model = sp.parallelize(on_meta(plain), batch, weights=folder, **SETTINGS, **settings)
    pieces._BYTES_AT_ONCE = usual
    assert_same_state(model, plain, tolerance=0)
    assert_same_step(model, plain, batch)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "resnet"])
def test_a_hugging_face_folder_loads(ranks, tmp_path, name):
    torch.manual_seed(0)
    models.MODELS[name]()[0].save_pretrained(tmp_path, max_shard_size="20kB")
    ranks(3).run(load, name, tmp_path)


def test_a_base_models_file_loads_into_blockwise_layouts(ranks, tmp_path):
    torch.manual_seed(0)
    save_file(models.gpt2()[0].transformer.state_dict(), path := tmp_path / "base.safetensors")
    pins = {"*.c_attn.weight": (S(1, outer=3, inner=8), S(0)), "*.c_fc.weight": (S(1, outer=2), S(1, inner=48))}
    ranks(4).run(load, "gpt2", str(path), pins=pins)


def add_a_head(folder):
    plain, batch = models.bert()
    model = on_meta(plain, transformers.BertForTokenClassification)
    with warns_on_the_first_rank("lacks classifier.weight, classifier.bias, so the model initialises them"):
        sp.parallelize(model, {"input_ids": batch["input_ids"]}, weights=folder, **SETTINGS)
    assert_same_state(model.bert, plain.bert, tolerance=0)
    assert 0.01 < model.classifier.weight.std() < 0.03


def test_a_new_head_is_initialised_with_a_warning(ranks, tmp_path):
    torch.manual_seed(0)
    models.bert()[0].save_pretrained(tmp_path)
    ranks(2).run(add_a_head, tmp_path)


def initialise(strategy):
    plain, batch = models.llama(layers=1)
    plain.config.tie_word_embeddings = True
    model = on_meta(plain)
    torch.manual_seed(1)
    state = torch.get_rng_state()
    sp.parallelize(model, batch, **{**SETTINGS, "strategy": strategy})
    assert torch.equal(torch.get_rng_state(), state)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert model(**batch).loss.item() == pytest.approx(math.log(101), abs=0.1)
    return {name: sp.gather(p.detach()) for name, p in model.named_parameters()}


def test_a_models_own_initialisation_does_not_depend_on_the_plan(ranks):
    first, other = ranks(2).run(initialise, "tensor")[1], ranks(3).run(initialise, "data")[2]
    torch.testing.assert_close(first, other, rtol=0, atol=0)
    assert first["model.norm.weight"].eq(1).all()
    assert first["model.embed_tokens.weight"].std() == pytest.approx(0.02, rel=0.05)


class Stock(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.attention, self.norm, self.linear = nn.MultiheadAttention(64, 2), nn.BatchNorm1d(64), nn.Linear(64, 64)
        self.register_buffer("ramp", torch.arange(64.0, device=device), persistent=False)

    def forward(self, x):
        return self.linear(self.norm(self.attention(x, x, x)[0] + self.ramp))


def initialise_stock_modules():
    with torch.device("meta"):
        unknowable, model = Stock(), Stock("cpu")
    x = torch.randn(5, 64)
    with pytest.raises(sp.ShardplanError, match=r"nothing gives ramp values.*reset_parameters"):
        sp.parallelize(unknowable, x, **SETTINGS)
    assert all(
        type(x) in (nn.Parameter, torch.Tensor) and x.is_meta for x in unknowable.state_dict(keep_vars=True).values()
    )
    sp.verify(model, x, **SETTINGS)
    sp.parallelize(model, x, **SETTINGS)
    for (name, got), want in zip(model.state_dict().items(), Stock().state_dict().values(), strict=True):
        assert got.abs().max().item() == pytest.approx(want.abs().max().item(), rel=0.1), name


def test_stock_modules_initialise_themselves_and_a_gap_is_refused(ranks):
    ranks(2).run(initialise_stock_modules)


def refuse(path, message):
    with torch.device("meta"):
        model = nn.Linear(4, 3)
    with pytest.raises(sp.ShardplanError, match=message):
        sp.parallelize(model, torch.ones(2, 4), weights=path, **SETTINGS)
    assert model.weight.is_meta


def test_wrong_weights_are_explained(ranks, tmp_path):
    save_file({"weight": torch.ones(3, 5), "bias": torch.ones(3)}, tmp_path / "shape")
    save_file({"weight": torch.ones(3, 4), "offset": torch.ones(3)}, tmp_path / "name")
    (tmp_path / "cut").write_bytes((tmp_path / "name").read_bytes()[:-4])
    for name, message in {
        "shape": r"weight has the shape \(3, 5\) in .*shape, but the model's weight has \(3, 4\)",
        "name": "lacks bias. It has offset instead",
        "cut": "cut is not a whole safetensors file",
        "absent": "does not exist",
        "": "holds no safetensors file",
    }.items():
        ranks(2).run(refuse, tmp_path / name, message)


def zero(self):
    nn.init.zeros_(self.layer.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(x)


class ZeroedInInit(Block):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.layer.weight)


class ZeroedThroughData(Block):
    def __init__(self):
        super().__init__()
        self.layer.weight.data.zero_()


class Replaced(Block):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3, bias=False)
        self.layer.weight = nn.Parameter(torch.zeros(3, 4))


class ZeroedAfterApply(Block):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)
        zero(self)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight)


class ZeroedByApply(Block):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.weight)


class ZeroedByReset(Block):
    reset_parameters = zero

    def __init__(self):
        super().__init__()
        self.reset_parameters()


class ZeroedByInitWeights(Block):
    def __init__(self):
        super().__init__()
        self.init_weights()

    def init_weights(self):
        self.layer.weight.data.zero_()


class ResetTwice(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.weight)


def initialise_as_init_does():
    x = torch.ones(2, 4)
    for kind in (ZeroedInInit, ZeroedThroughData, ZeroedAfterApply):
        with torch.device("meta"):
            model = nn.Sequential(kind())
        for _ in range(2):
            with pytest.raises(sp.ShardplanError, match=r"wrote (to 0.layer.weight|with zero_) is lost.*reset_param"):
                sp.parallelize(model, x, **SETTINGS)
    with torch.device("meta"):
        by_script = Block()
        by_script.layer.weight = nn.Parameter(torch.zeros(3, 4))
        for model in (Replaced(), by_script):
            with pytest.raises(sp.ShardplanError, match=r"assigned to layer\.weight are lost"):
                sp.parallelize(model, torch.ones(2, 4, device="cpu"), **SETTINGS)
    for kind in (ZeroedByApply, ZeroedByReset, ZeroedByInitWeights, ResetTwice):
        with torch.device("meta"):
            model = nn.Sequential(kind())
        weight, bias = sp.full_state_dict(sp.parallelize(model, x, **SETTINGS)).values()
        assert not weight.any() and 0 < bias.abs().max() <= 0.5, kind


def test_what_init_writes_is_written_again_or_refused(ranks):
    ranks(2).run(initialise_as_init_does)


def initialise_torchs_layers():
    with torch.device("meta"):
        model = nn.ModuleList(
            [
                nn.Transformer(8, 2, 1, 1, 8, batch_first=True),
                nn.Embedding(5, 8, padding_idx=1),
                nn.LSTM(8, 8),
                nn.Conv2d(2, 2, 3),
                nn.GroupNorm(2, 8),
                nn.PReLU(),
            ]
        ).double()
    model.forward = lambda x: x * 2
    state = sp.full_state_dict(sp.parallelize(model, torch.ones(2), **SETTINGS))
    assert state["1.weight"].any(dim=1).tolist() == [True, False, True, True, True] and state["5.weight"] == 0.25


def test_torchs_layers_are_not_taken_for_ones_that_init_wrote_to(ranks):
    ranks(2).run(initialise_torchs_layers)
