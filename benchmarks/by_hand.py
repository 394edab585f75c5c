"""Megatron's tensor parallelism, written by hand with DTensor, as a peer."""

import fnmatch
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

NAME = "tensor parallel by hand"


def megatron(
    model: nn.Module, columns: Sequence[str], rows: Sequence[str], vocabulary: bool = False
) -> tuple[nn.Module, bool]:
    """With `vocabulary`, the embedding and the head are split too. The loss must then run under `loss_parallel`."""
    names, mesh = [name for name, _ in model.named_modules()], dist.init_device_mesh("cpu", (dist.get_world_size(),))
    styles = [(columns, ColwiseParallel), (rows, RowwiseParallel)]
    plan = {
        name: style() for patterns, style in styles for pattern in patterns for name in fnmatch.filter(names, pattern)
    }
    assert all(fnmatch.filter(plan, pattern) for pattern in (*columns, *rows))
    parallelize_module(model, mesh, plan)
    if vocabulary:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = head is not None and head.weight is embedding.weight
        parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()))
        # The result is a collective still under way. If a compiled block is given that, DTensor's backward raises.
        embedding.register_forward_hook(lambda _, __, output: output.clone())
        if head is not None:
            parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
        if tied:
            head.weight = embedding.weight
    return model, False


def megatron_gpt2(model: nn.Module) -> tuple[nn.Module, bool]:
    """DTensor's styles take only `nn.Linear`, and a fused QKV weight must be reordered by rank."""
    ranks = dist.get_world_size()
    for block in model.transformer.h:
        for owner, name in ((block.attn, "c_attn"), (block.attn, "c_proj"), (block.mlp, "c_fc"), (block.mlp, "c_proj")):
            old = getattr(owner, name)
            order = torch.arange(old.nf).view(3 if name == "c_attn" else 1, ranks, -1).transpose(0, 1).flatten()
            setattr(owner, name, new := nn.Linear(old.nx, old.nf))
            new.weight.data, new.bias.data = old.weight.data.T[order].contiguous(), old.bias.data[order]
        block.attn.split_size //= ranks
    return megatron(model, ["*.c_attn", "*.c_fc"], ["*.c_proj"], vocabulary=True)
