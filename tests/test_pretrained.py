"""`weights=` gives the model that `from_pretrained` gives, and `save_pretrained` gives its files back."""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import models
from support.compare import SLOW_CORES, assert_near, assert_same_step, peak_bytes, rank, warns_on_the_first_rank
from torch import nn

import shardplan as sp
from shardplan import S
from shardplan.checkpoint import tensor_file
from shardplan.checkpoint.whole import export

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from tiny_models import tiny_model

SETTINGS = {"machine": SLOW_CORES, "strategy": "zero", "device": "cpu"}


def on_meta(kind, folder, **changes):
    config = kind.config_class.from_pretrained(folder, **changes)
    with torch.device("meta"):
        return kind(config)


def saved(make, folder):
    torch.manual_seed(0)
    model, batch = make()
    model.save_pretrained(folder)
    return type(model), batch


def edit(folder, changes):
    """None deletes a tensor."""
    state = load_file(folder / "model.safetensors") | changes
    save_file({key: x for key, x in state.items() if x is not None}, folder / "model.safetensors", {"format": "pt"})


def stored_in(folder):
    return {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_same_model(model, plain):
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    assert_equal(sp.full_state_dict(model), plain.state_dict())
    assert_equal(dict(model.named_buffers()), dict(plain.named_buffers()))


def there_and_back(kind, folder, batch, forward=None, pins=None):
    model = on_meta(kind, folder)
    if forward:
        model.forward = forward
    sp.parallelize(model, batch, weights=folder, pins=pins, **SETTINGS)
    assert_same_model(model, kind.from_pretrained(folder))
    model.save_pretrained(folder / "again")
    assert_equal(stored_in(folder / "again"), stored_in(folder))


@pytest.mark.parametrize(
    "model_type",
    [
        *("gpt_neox", "vit", "llava", "granitemoe"),  # Renamed.
        *("mixtral", "qwen2_moe"),  # Stacked and concatenated.
        *("nomic_bert", "hrm_text"),  # Cut.
        "ernie4_5_vl_moe",  # Transposed, and many to many.
        *("kimi_k25", "inkling_mm_model"),  # Permuted.
        "wav2vec2",  # Parametrized.
        "deformable_detr",  # Partly built on the CPU.
    ],
)
def test_each_kind_of_conversion(ranks, tmp_path, model_type):
    kind, batch = saved(lambda: (tiny_model(model_type), torch.ones(2)), tmp_path)
    ranks(2).run(there_and_back, kind, tmp_path, batch, forward=torch.neg)


def test_converted_tensors_load_into_blockwise_layouts(ranks, tmp_path):
    kind, batch = saved(models.mixtral, tmp_path)
    pins = {"*.0.mlp.experts.gate_up_proj": S(1, outer=2), "*.1.mlp.experts.gate_up_proj": S(1), "*.down_proj": S(2)}
    ranks(3).run(there_and_back, kind, tmp_path, batch, pins=pins)


def through_export(kind, folder, batch):
    plain = kind.from_pretrained(folder)
    sp.save(folder / "run", model=sp.parallelize(copy.deepcopy(plain), batch, **SETTINGS))
    export(folder / "run", out := folder / f"out-{rank()}")
    assert_same_model(sp.parallelize(on_meta(kind, folder), batch, weights=out, **SETTINGS), plain)
    plain.config.save_pretrained(out)
    assert_same_model(kind.from_pretrained(out), plain)


def test_an_exported_checkpoint_loads(ranks, tmp_path):
    kind, batch = saved(models.mixtral, tmp_path)
    ranks(2).run(through_export, kind, tmp_path, batch)


def stay_within_bounds(kind, folder, batch):
    model = on_meta(kind, folder)
    sizes = [p.nbytes for p in model.parameters()]
    plan = sp.plan(model, batch, mesh=sp.Mesh(2), machine=SLOW_CORES, strategy="zero")
    assert peak_bytes(lambda: sp.parallelize(model, batch, weights=folder, plan=plan, device="cpu")) < 0.55 * sum(sizes)
    assert peak_bytes(lambda: model.save_pretrained(folder / "again")) < 2.1 * max(sizes) < 0.4 * sum(sizes)


def test_no_rank_holds_the_model_or_a_whole_stack_of_experts(new_ranks, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=4, vocab_size=models.VOCABULARY, **sizes)
    kind, batch = saved(lambda: (transformers.MixtralForCausalLM(config), models.text()), tmp_path)
    new_ranks(2).run(stay_within_bounds, kind, tmp_path, batch)


def with_a_head_of_its_own(kind, folder, batch):
    plain, model = kind.from_pretrained(folder).train(), on_meta(kind, folder)
    with pytest.raises(sp.ShardplanError, match="rejects the example"):
        sp.parallelize(model, {}, weights=folder, **SETTINGS)
    assert model.lm_head.weight is model.shared.weight and "lm_head.weight" in model.all_tied_weights_keys

    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    plan = sp.plan(model, batch, mesh=sp.Mesh(2), machine=SLOW_CORES, strategy="zero")
    sp.parallelize(model, batch, weights=folder, plan=plan, device="cpu")
    assert_same_model(model, plain)
    assert_same_step(model, plain, batch)
    for optimizer in optimizers:
        optimizer.step()
    model.save_pretrained(folder / "again")
    assert_near(kind.from_pretrained(folder / "again").lm_head.weight, plain.lm_head.weight)


def test_a_head_that_is_tied_in_the_config_and_apart_in_the_file(ranks, tmp_path):
    kind, batch = saved(lambda: models.t5(layers=1), tmp_path)
    edit(tmp_path, {"lm_head.weight": torch.randn(models.VOCABULARY, 24)})
    ranks(2).run(with_a_head_of_its_own, kind, tmp_path, batch)


def stay_tied(kind, folder, batch):
    model = sp.parallelize(kind.from_pretrained(folder).to("meta"), batch, weights=folder / "once", **SETTINGS)
    assert_same_model(model, kind.from_pretrained(folder))
    model = sp.parallelize(on_meta(kind, folder), batch, weights=folder, **SETTINGS)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_tie_holds_if_the_file_has_one_copy_or_two_equal_ones(ranks, tmp_path):
    kind, batch = saved(lambda: models.gpt2(layers=1), tmp_path)
    saved(lambda: models.gpt2(layers=1), tmp_path / "once")
    edit(tmp_path, {"lm_head.weight": stored_in(tmp_path)["transformer.wte.weight"]})
    ranks(2).run(stay_tied, kind, tmp_path, batch)


def refuse(model, batch, weights, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.parallelize(model, batch, weights=weights, **SETTINGS)
    assert all(p.is_meta for p in model.parameters())


QUERY = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "layers", "message"),
    [
        ({}, 1, "has model.layers.1.input_layernorm.weight, .* no place"),
        ({}, 3, "lacks model.layers.2"),
        ({f"{QUERY}.bias": torch.ones(24)}, 2, "q_proj.bias, for which the model has no place"),
        ({"model.layers.0.self_attn.q_norm.weight": torch.ones(4)}, 2, "q_norm.weight, for which"),
        ({"lm_head.bias": torch.ones(101)}, 2, "lm_head.bias, for which"),
        ({"model.norm.weight": None}, 2, "lacks model.norm.weight"),
        (
            {f"{QUERY}.weight": torch.full((24, 24), 8.0).to(torch.float8_e4m3fn), "scales.0": torch.tensor(0.125)},
            2,
            "quantised weights: .*q_proj.weight is torch.float8_e4m3fn.* Dequantise",
        ),
    ],
    ids=["more layers", "fewer layers", "a bias", "a norm", "a head's bias", "no norm", "quantised"],
)
def test_the_weights_of_another_model_are_refused(ranks, tmp_path, changes, layers, message):
    kind, batch = saved(models.llama, tmp_path)
    edit(tmp_path, changes)
    ranks(2).run(lambda: refuse(on_meta(kind, tmp_path, num_hidden_layers=layers), batch, tmp_path, message))


def test_a_base_models_file_with_more_layers_and_one_without_an_expert_are_refused(ranks, tmp_path):
    model, batch = models.mixtral()
    kind = type(model)
    model.model.save_pretrained(tmp_path)
    ranks(2).run(
        lambda: refuse(
            on_meta(kind, tmp_path, num_hidden_layers=1, tie_word_embeddings=True), batch, tmp_path, "no place"
        )
    )
    edit(tmp_path, {"layers.1.block_sparse_moe.experts.2.w3.weight": None})
    ranks(2).run(lambda: refuse(on_meta(kind, tmp_path), batch, tmp_path, "can't make .*1.mlp.experts.gate_up_proj"))


def without_the_head(folder, batch):
    del batch["labels"]
    model = on_meta(transformers.BertModel, folder)
    with warns_on_the_first_rank("lacks pooler.dense.weight, pooler.dense.bias, so"):
        sp.parallelize(model, batch, weights=folder, **SETTINGS)
    assert_equal(sp.full_state_dict(model.encoder), transformers.BertModel.from_pretrained(folder).encoder.state_dict())


def test_a_head_that_the_model_lacks_is_left_out(ranks, tmp_path):
    _, batch = saved(lambda: models.bert(layers=1), tmp_path)
    edit(tmp_path, {"bert.embeddings.position_ids": torch.arange(512)[None]})
    ranks(2).run(without_the_head, tmp_path, batch)


def without_a_mask_token(kind, folder, batch):
    model = on_meta(kind, folder, mask_time_prob=0.1).eval()
    token = model.wav2vec2.masked_spec_embed
    token.data.fill_(-1)
    with warns_on_the_first_rank("lacks wav2vec2.masked_spec_embed, so"):
        sp.parallelize(model, batch, weights=folder, **SETTINGS)
    assert 0 < sp.gather(token).min() < sp.gather(token).max() < 1
    assert_near(model(batch).logits, kind.from_pretrained(folder)(batch).logits)


def test_a_missing_parameter_that_was_built_on_the_cpu_is_initialised(ranks, tmp_path):
    kind, batch = saved(lambda: (tiny_model("wav2vec2"), torch.randn(2, 800)), tmp_path)
    ranks(2).run(without_a_mask_token, kind, tmp_path, batch)


def in_half_precision(kind, folder, batch):
    plain = kind.from_pretrained(folder, dtype=torch.float16)
    model = sp.parallelize(on_meta(kind, folder).half(), batch, weights=folder, **SETTINGS)
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}
    assert_same_model(model, plain)
    assert model.generation_config.num_beams == plain.generation_config.num_beams == 3

    model = on_meta(kind, folder)
    model.generation_config.num_beams = 2
    assert sp.parallelize(model, batch, weights=folder, **SETTINGS).generation_config.num_beams == 2


def test_what_stays_in_float32_and_the_settings_for_generate(ranks, tmp_path):
    kind, batch = saved(lambda: models.t5(layers=1), tmp_path)
    transformers.GenerationConfig(num_beams=3, decoder_start_token_id=0).save_pretrained(tmp_path)
    ranks(2).run(in_half_precision, kind, tmp_path, batch)


def by_name(kind, folder, batch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(name, file):
        if name != "someone/llama" or not (folder / file).exists():
            raise LocalEntryNotFoundError(f"{name} has no {file}")
        (folder / f"cache-{rank()}").mkdir(exist_ok=True)
        (copied := folder / f"cache-{rank()}" / file).write_bytes((folder / file).read_bytes())
        return str(copied)

    with mock.patch("huggingface_hub.hf_hub_download", download):
        refuse(on_meta(kind, folder), batch, "someone/else", "does not exist here, and the hub .*someone/else has no")
        model = sp.parallelize(on_meta(kind, folder), batch, weights="someone/llama", **SETTINGS)
    assert_same_model(model, kind.from_pretrained(folder))


def test_a_name_on_the_hub(ranks, tmp_path):
    model, batch = models.llama(layers=1)
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    ranks(2).run(by_name, type(model), tmp_path, batch)


def save_over_and_over(folder):
    plain, batch = models.gpt2(layers=1)
    model = sp.parallelize(copy.deepcopy(plain), batch, **SETTINGS)
    for options in ({}, {"max_shard_size": "10kB"}, {"max_shard_size": "20kB"}, {"variant": "ema"}, {}):
        with torch.no_grad():
            for each in (model, plain):
                each.lm_head.weight.mul_(2)
        model.save_pretrained(folder / "ours", **options)
        assert_equal(
            type(plain).from_pretrained(folder / "ours", variant=options.get("variant")).state_dict(),
            plain.state_dict(),
        )
        torch.distributed.barrier()
    files = {"config.json", "generation_config.json", "model.ema.safetensors", "model.safetensors", "notes.txt"}
    assert {path.name for path in (folder / "ours").iterdir()} == files

    def fill_the_disk(path, specs, tensor):
        tensor(next(iter(specs)))
        raise OSError("No space left on device")

    with mock.patch.object(tensor_file, "write", fill_the_disk), pytest.raises(sp.ShardplanError, match="No space"):
        model.save_pretrained(folder / "ours")
    assert {path.name for path in (folder / "ours").iterdir()} == files
    assert_equal(type(plain).from_pretrained(folder / "ours").state_dict(), plain.state_dict())

    model.save_pretrained(folder / "sharded", max_shard_size="10kB")
    if rank() == 0:
        plain.save_pretrained(folder / "theirs", max_shard_size="10kB")
        assert described(folder / "sharded") == described(folder / "theirs")


def described(folder):
    fields = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    index = fields["model.safetensors.index.json"]
    index["weight_map"] = sorted(index["weight_map"])
    return fields


def test_a_save_replaces_the_last_one_unless_it_fails(ranks, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/notes.txt").write_text("the user's")
    ranks(2).run(save_over_and_over, tmp_path)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch)

    def save_pretrained(self, folder, state_dict):
        self.inner.save_pretrained(folder, state_dict={k.removeprefix("inner."): x for k, x in state_dict.items()})


def save_through_a_wrapper(folder):
    plain, batch = models.llama(layers=1)
    model = sp.parallelize(Wrapper(copy.deepcopy(plain)), batch, **SETTINGS)
    model.save_pretrained(folder)
    assert_equal(stored_in(folder), dict(plain.state_dict()))
    with pytest.raises(sp.ShardplanError, match="Ranks disagree on the call"):
        model.save_pretrained(folder) if rank() else model(**batch)


def test_a_wrapper_saves_its_own_way_if_every_rank_calls_it(ranks, tmp_path):
    ranks(2).run(save_through_a_wrapper, tmp_path)


TARGETS = ["q_proj", "down_proj"]
ADAPTERS = {
    "lora": peft.LoraConfig(r=4, target_modules=[*TARGETS, "embed_tokens"], modules_to_save=["lm_head"]),
    "dora": peft.LoraConfig(r=4, target_modules=TARGETS, use_dora=True, init_lora_weights="gaussian"),
    "ia3": peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
}


def under_adapters(kind, folder, batch, config):
    model = peft.get_peft_model(on_meta(kind, folder), copy.deepcopy(config))
    sp.parallelize(model, batch, **SETTINGS)
    with torch.no_grad():
        logits = sp.gather(model(**batch).logits)
        with model.disable_adapter():
            assert_near(model(**batch).logits, logits)

    model = peft.get_peft_model(on_meta(kind, folder, name_or_path=str(folder)), copy.deepcopy(config))
    sp.parallelize(model, batch, weights=folder, **SETTINGS)
    assert_near((output := model(**batch)).logits, kind.from_pretrained(folder)(**batch).logits)
    output.loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()
    trained = sp.gather(model(**batch).logits.detach())
    assert (trained - sp.gather(output.logits.detach())).abs().max() > 1e-3

    model.save_pretrained(folder / "adapter")
    assert_near(
        peft.PeftModel.from_pretrained(kind.from_pretrained(folder), folder / "adapter")(**batch).logits, trained
    )
    refuse(on_meta(kind, folder), batch, folder / "adapter", "holds an adapter, and the model has none")
    save_file(state := sp.full_state_dict(model), whole := folder / f"all-{rank()}")
    for weights in (folder / "adapter", whole):
        resumed = peft.get_peft_model(on_meta(kind, folder), copy.deepcopy(config))
        sp.parallelize(resumed, batch, weights=weights, **SETTINGS)
        assert_equal(sp.full_state_dict(resumed), state)

    model.merge_and_unload().save_pretrained(folder / "merged")
    assert_near(kind.from_pretrained(folder / "merged")(**batch).logits, trained)


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_peft_model_starts_from_its_base_and_resumes_from_its_adapter(ranks, tmp_path, name):
    kind, batch = saved(lambda: models.llama(layers=1), tmp_path)
    ranks(2).run(under_adapters, kind, tmp_path, batch, ADAPTERS[name])


def with_a_new_head(folder, batch):
    base = on_meta(transformers.LlamaForSequenceClassification, folder, pad_token_id=0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=TARGETS))
    with warns_on_the_first_rank("lacks score.weight"):
        sp.parallelize(model, {"input_ids": batch["input_ids"]}, weights=folder, **SETTINGS)
    original, trained = sp.full_state_dict(nn.ModuleList([base.score])).values()
    assert torch.equal(original, trained) and 0.01 < trained.std() < 0.03


def test_a_new_head_under_peft_is_initialised_once(ranks, tmp_path):
    _, batch = saved(lambda: models.llama(layers=1), tmp_path)
    ranks(2).run(with_a_new_head, tmp_path, batch)


def under_other_adapters(kind, folder, batch):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    model = sp.parallelize(peft.get_peft_model(on_meta(kind, folder), config), batch, weights=folder, **SETTINGS)
    state = sp.full_state_dict(model)
    assert [bool(x.any()) for name, x in state.items() if "lora_B" in name] == [False] * 4
    assert state[f"base_model.model.{QUERY}.lora_A.default.weight"].max().item() == pytest.approx(24**-0.5, rel=0.1)
    assert_same_model(model.unload(), kind.from_pretrained(folder))

    for config, message in (
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="nora"), "init_lora_weights='nora'"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA adapters"),
    ):
        for weights in (folder, None):
            refuse(peft.get_peft_model(on_meta(kind, folder), config), batch, weights, f"{message} .*from_pretrained")


def test_lora_on_converted_weights_and_adapters_that_cannot_start_again(ranks, tmp_path):
    kind, batch = saved(models.mixtral, tmp_path)
    ranks(2).run(under_other_adapters, kind, tmp_path, batch)


def test_a_plain_models_file_may_have_another_head_but_nothing_else(ranks, tmp_path):
    def build():
        with torch.device("meta"):
            layers = {"fc1": nn.Linear(2, 2, bias=False), "fc2": nn.Linear(2, 2, bias=False)}
        model = nn.Sequential()
        for name, layer in layers.items():
            model.add_module(name, layer)
        return model

    def check():
        x = torch.ones(2, 2)
        for name, message in {"layer": "fc3.weight, for", "scale": "fc1.weight_scale, for", "float8": "quant"}.items():
            refuse(build(), x, tmp_path / name, message)
        tied = build()
        tied.fc2.weight = tied.fc1.weight
        refuse(tied, x, tmp_path / "head", "fc1.weight and fc2.weight are one tensor in the model, but differ")
        assert sp.parallelize(build(), x, weights=tmp_path / "head", **SETTINGS)(x).tolist() == [[8, 8], [8, 8]]

    state, scale = {"fc1.weight": torch.ones(2, 2), "fc2.weight": torch.full((2, 2), 2.0)}, torch.tensor(0.125)
    for name, more in {
        "head": {"head.weight": torch.ones(3, 2)},
        "layer": {"fc3.weight": torch.ones(2, 2)},
        "scale": {"fc1.weight_scale": scale},
        "float8": {"fc1.weight": torch.full((2, 2), 8.0).to(torch.float8_e4m3fn), "fc1.weight_scale": scale},
    }.items():
        save_file(state | more, tmp_path / name)
    ranks(2).run(check)
