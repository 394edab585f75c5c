"""What we rely on in transformers and peft. A release that moves any of it fails here, and not unseen."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from support import models
from support.compare import SLOW_CORES, assert_same_step, pair
from transformers.activations import ACT2FN
from transformers.integrations import moe

import shardplan as sp
from shardplan.adapters import experts
from shardplan.adapters.libraries import HOOK_PACKAGES, is_transformers_model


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


def test_experts_of_another_form_keep_their_own_forward():
    config = transformers.GptOssConfig(hidden_size=8, intermediate_size=8, num_local_experts=4)
    (module,) = experts.expert_modules(transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config))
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
