"""Small models with awkward sizes (3 heads, a batch of 3, a vocabulary of 101), each with a batch."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY = 101


def text(rows=3, length=7):
    """A padded batch: the second row is short, and its padding has −100 labels."""
    ids = torch.randint(1, VOCABULARY, (rows, length))
    mask = torch.ones_like(ids)
    mask[1:2, (length + 1) // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(rows=3, size=16):
    return {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.randint(5, (rows,))}


def gpt2(dropout=0.0, layers=2, **more):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_embd": 24, "n_head": 3, "n_positions": 32, "vocab_size": VOCABULARY, **more}
    config = transformers.GPT2Config(n_layer=layers, bos_token_id=0, eos_token_id=0, **sizes, **rates)
    return transformers.GPT2LMHeadModel(config), text()


_SIZES = {"hidden_size": 24, "intermediate_size": 40, "vocab_size": VOCABULARY}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama(layers=2):
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=6, num_key_value_heads=3, **_SIZES)
    return transformers.LlamaForCausalLM(config), text()


_MOE = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3, "output_router_logits": True}


def mixtral():
    config = transformers.MixtralConfig(num_local_experts=4, router_aux_loss_coef=0.5, **_MOE, **_SIZES)
    return transformers.MixtralForCausalLM(config), text()


def qwen3_moe():
    config = transformers.Qwen3MoeConfig(
        num_experts=7, num_experts_per_tok=3, moe_intermediate_size=12, **_MOE, **_SIZES
    )
    return transformers.Qwen3MoeForCausalLM(config), text()


def bert(layers=2):
    return transformers.BertForMaskedLM(
        transformers.BertConfig(num_hidden_layers=layers, num_attention_heads=3, **_SIZES, **_NO_DROPOUT)
    ), text()


def t5(layers=2):
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=24,
        d_kv=8,
        d_ff=40,
        num_layers=layers,
        num_heads=3,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config), {**text(), "labels": text(length=5)["labels"]}


def vit():
    config = transformers.ViTConfig(
        num_attention_heads=3, image_size=16, patch_size=4, num_labels=5, num_hidden_layers=2, **_SIZES, **_NO_DROPOUT
    )
    return transformers.ViTForImageClassification(config), images()


def resnet():
    config = transformers.ResNetConfig(embedding_size=6, hidden_sizes=[12, 20], depths=[1, 2], num_labels=5)
    return transformers.ResNetForImageClassification(config), images(size=24)


def mlp():
    return nn.Sequential(nn.Linear(7, 13), nn.GELU(), nn.Linear(13, 9), nn.Tanh(), nn.Linear(9, 1)), torch.randn(3, 7)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(6, 9, 3, padding=1), nn.GroupNorm(3, 9), nn.SiLU())
        self.bottom = nn.Sequential(
            nn.AvgPool2d(2), nn.Conv2d(9, 9, 3, padding=1, groups=3), nn.Upsample(scale_factor=2, mode="bilinear")
        )
        self.up = nn.ConvTranspose2d(18, 6, 2, stride=2)
        self.head = nn.Conv2d(12, 5, 1)

    def forward(self, x, target):
        top = self.top(x)
        middle = self.middle(top)
        logits = self.head(torch.cat([top, self.up(torch.cat([middle, self.bottom(middle)], 1))], 1))
        return F.cross_entropy(logits, target), logits


def unet():
    return UNet(), (torch.randn(3, 3, 8, 8), torch.randint(5, (3, 8, 8)))


MODELS = {each.__name__: each for each in (gpt2, llama, bert, t5, vit, resnet, mlp, unet)}
