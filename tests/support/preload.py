"""Imported once by the fork server, so that each rank starts with the slow imports done."""

import gc

import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import BertModel, GPT2Model, LlamaModel, MixtralModel, ResNetModel, T5Model, ViTModel  # noqa: F401

import shardplan.api.verify  # noqa: F401

gc.freeze()  # Or each full collection in each rank would walk all of that.
