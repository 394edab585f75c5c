"""What we rely on in transformers and peft. A release that moves any of it fails here, and not unseen."""

import copy
import gc
import inspect
import json
import subprocess
import sys
import weakref

import peft
import pytest
import torch
import transformers
from support import models
from support.compare import SLOW_CORES, assert_same_step, pair
from transformers.activations import ACT2FN
from transformers.initialization import zeros_
from transformers.integrations import moe

import shardplan as sp
from shardplan._torch.shallow import children_of, with_children
from shardplan.adapters import config_limits, conversion, experts, hub, initialisation, loading, peft_models
from shardplan.adapters.libraries import HOOK_PACKAGES, is_transformers_model
from shardplan.checkpoint.weights import INDEX, ONE_FILE, files_at, tensors_in
from shardplan.cli.models import build


def test_a_plain_model_needs_neither_library():
    script = """
import sys
sys.modules.update(transformers=None, peft=None, huggingface_hub=None)
import safetensors.torch, shardplan, tempfile, torch
with tempfile.TemporaryDirectory() as folder:
    safetensors.torch.save_file({"weight": torch.ones(2, 3)}, folder + "/model.safetensors")
    model = torch.nn.Linear(3, 2, device="meta", bias=False)
    shardplan.parallelize(model, x := torch.ones(3), weights=folder, machine=shardplan.Machine(), device="cpu")
print(model(x).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[3.0, 3.0]\n", done.stderr


def test_models_of_transformers_are_recognised():
    model = models.llama()[0]
    assert [name for name, module in model.named_modules() if is_transformers_model(module)] == ["", "model"]


def test_the_hooks_that_collect_outputs_come_from_a_known_package():
    model, batch = models.llama()
    model(**batch, output_hidden_states=True)
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    assert hooks and all(hook.__module__.partition(".")[0] in HOOK_PACKAGES for hook in hooks)


def routed(module):
    return torch.randn(5, module.hidden_dim), torch.rand(5, module.num_experts).topk(2).indices, torch.rand(5, 2)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    {
        "silu": "silu",
        "swish": "silu",
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "relu": "relu",
        "relu2": None,
    }.items(),
)
def test_experts_are_found_and_compute_what_theirs_do(theirs, ours):
    first, _ = experts.expert_modules(models.mixtral()[0])
    first.act_fn = ACT2FN[theirs]
    assert experts._activation(first) == ours
    arguments = routed(first)
    torch.testing.assert_close(experts.experts_forward(first, *arguments), first(*arguments), rtol=1e-5, atol=1e-8)


def test_experts_with_biases_and_a_clamped_gate_are_ours_and_other_gates_keep_their_own_forward():
    config = transformers.GptOssConfig(hidden_size=8, intermediate_size=8, num_local_experts=4)
    (module,) = experts.expert_modules(transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config))
    assert experts._activation(module) == f"clamped {module.alpha} {module.limit}"
    module._apply_gate = lambda x: type(module)._apply_gate(module, x).clamp(max=50)
    assert experts._activation(module) is None


def test_we_know_every_option_of_the_common_experts():
    known = {"experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm"}
    assert set(moe.use_experts_implementation.__kwdefaults__) == known


def beside_a_parallel_model():
    model, batch = models.mixtral()
    other = type(model)(model.config)
    config, before = copy.deepcopy(vars(model.config)), other(**batch).logits
    sp.plan(other, batch, mesh=sp.Mesh(2), machine=SLOW_CORES)
    model, plain = pair(model, batch)
    assert_same_step(copy.deepcopy(model), plain, batch)

    assert vars(other.config) == config and torch.equal(other(**batch).logits, before)
    assert not any({"forward", "save_pretrained"} & vars(module).keys() for module in other.modules())
    assert vars(moe.ALL_EXPERTS_FUNCTIONS) == vars(moe.ExpertsInterface())
    assert all(each.__module__.startswith("transformers.") for each in moe.ALL_EXPERTS_FUNCTIONS.values())

    gc.disable()
    weights = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    del model
    is_freed = weights() is None
    gc.enable()
    assert is_freed


def test_a_model_that_we_were_not_given_is_left_alone(ranks):
    ranks(2).run(beside_a_parallel_model)


def test_every_transform_is_of_a_kind_that_we_apply():
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    transforms = [each for mapping in _build_checkpoint_conversion_mapping().values() for each in mapping]
    sorted_out = conversion._Transforms(transforms)
    assert len(sorted_out.renamings) + len(sorted_out.converters) == len(transforms) > 100


def test_from_pretrained_leaves_what_we_leave(tmp_path):
    models.mixtral()[0].save_pretrained(tmp_path)
    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path)
    theirs, found = repr(model._weight_conversions), conversion.from_stored(model, tensors_in(files_at(tmp_path)))
    conversion.remember(model, found.transforms)
    assert repr(model._weight_conversions) == theirs != "[]"
    initialisation.mark_as_loaded(x := torch.ones(2))
    assert zeros_(x).all()


def test_a_model_tells_what_its_files_may_lack_or_have():
    model = models.gpt2()[0]
    assert loading.declared_ties(model) == {"lm_head.weight": "transformer.wte.weight"}
    assert loading.extra_files(model) == ()
    model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_save = {"^a"}, {"b"}
    assert loading.not_expected(model, "abc", ["h.0.attn.bias", "d"]) == ({"c"}, {"d"})
    found = initialisation.initialisers(torch.nn.ModuleDict({"ours": torch.nn.ReLU(), "theirs": model}))
    assert "ours" not in found and found["theirs.lm_head"] == model._init_weights
    assert found["theirs.transformer.h.0"] == model.transformer._init_weights


def test_we_know_every_option_of_save_pretrained():
    ours = {"save_directory", "is_main_process", "state_dict", "max_shard_size", "variant", "save_original_format"}
    theirs = {"self", "push_to_hub", "token", "save_peft_format", "distributed_checkpoint", "kwargs"}
    assert inspect.signature(transformers.PreTrainedModel.save_pretrained).parameters.keys() == ours | theirs


def test_the_files_have_the_names_that_we_look_for():
    theirs = transformers.utils
    assert (theirs.SAFE_WEIGHTS_NAME, theirs.SAFE_WEIGHTS_INDEX_NAME) == (ONE_FILE, INDEX)
    assert (theirs.CONFIG_NAME, theirs.GENERATION_CONFIG_NAME) == (hub.CONFIG, hub.GENERATION_CONFIG)
    assert (peft.utils.CONFIG_NAME, peft.utils.SAFETENSORS_WEIGHTS_NAME) == (hub.ADAPTER_CONFIG, hub.ADAPTER_FILE)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], use_dora=True),
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "tokens", "prompt"],
)
def test_the_base_model_is_found_under_its_adapters(config):
    base = models.llama(layers=1)[0]
    before = dict(base.named_parameters())
    model = peft.get_peft_model(base, config)
    after = peft_models.without_adapters(model)
    assert type(after) is type(base) and dict(after.named_parameters()).keys() == before.keys()
    assert all(p is before[name] for name, p in after.named_parameters())
    trained = {name for name, p in model.named_parameters() if p.requires_grad and "prompt_encoder" not in name}
    assert trained <= peft_models.added_tensors(model)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB"),
    ],
    ids=["tokens", "prompt"],
)
def test_adapters_that_start_from_embeddings_are_noticed(config):
    with pytest.raises(sp.ShardplanError, match="can't be done again"):
        peft_models.check_adapters_can_start(peft.get_peft_model(models.llama(layers=1)[0], config))


def test_a_module_with_other_children_shares_its_parameters():
    module = torch.nn.MultiheadAttention(4, 2)
    twin = with_children(module, {"out_proj": torch.nn.ReLU()})
    twin.in_proj_bias = new = torch.nn.Parameter(torch.ones(12))
    assert module.in_proj_bias is new and isinstance(module.out_proj, torch.nn.Linear)
    assert children_of(torch.nn.Sequential(twin, twin)) == {"0": twin, "1": twin}
    assert isinstance(twin.out_proj, torch.nn.ReLU)


def built(folder, fields, rows=None, length=None, ranks=2):
    (folder / "config.json").write_text(json.dumps(fields))
    return build(str(folder), rows, length, "float32", ranks)


LLAMA = {"model_type": "llama", "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("fields", "sizes", "message"),
    [
        (LLAMA, {"length": 10**9}, "2, 1000000000. is over the limit"),
        (LLAMA, {"ranks": 10**6}, "1000000, 512. is over the limit"),
        ({"model_type": "t5", "num_decoder_layers": 10**6}, {}, "num_decoder_layers is 1000000, and the limit"),
        ({"model_type": "bart", "encoder_layers": 10**6}, {}, "encoder_layers is 1000000, and the limit"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, {}, "text_config.num_hidden_layers"),
        ({"model_type": "swin", "depths": [2, 10**9]}, {}, "depths is 1000000000"),
        ({"model_type": "bert", "num_labels": 10**9}, {}, "num_labels is 1000000000, and the limit"),
        ({"model_type": "gpt2", "n_layer": -1}, {}, "n_layer is -1, but it is a count"),
        ({"model_type": "switch_transformers", "num_experts": 10**9}, {}, "more than 200 modules"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_oversized_config_or_example_is_refused(tmp_path, monkeypatch, fields, sizes, message):
    monkeypatch.setattr(config_limits, "_MOST_MODULES", 200)
    with pytest.raises(sp.ShardplanError, match=message):
        built(tmp_path, fields, **sizes)
    assert len(torch.nn.Sequential(*[torch.nn.ReLU()] * 300)) == 300


def test_the_example_of_a_config_takes_no_memory(tmp_path):
    model, example = built(tmp_path, LLAMA, rows=512, length=8192)
    assert all(x.is_meta and x.shape == (512, 8192) for x in example.values())
    assert sp.plan(model, example, mesh=sp.Mesh(2), machine=sp.Machine(), strategy="data").obstacle is None


def test_a_config_that_transformers_wrote_is_read_back(tmp_path):
    transformers.Mamba2Config(num_hidden_layers=1).save_pretrained(tmp_path)
    assert build(str(tmp_path), None, None, "float32", 2)[0].config.time_step_limit[1] == float("inf")
