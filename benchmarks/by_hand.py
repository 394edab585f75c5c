"""Megatron's tensor parallelism, written by hand with DTensor, and torch's pipelining, as peers."""

import fnmatch
from collections.abc import Sequence
from types import SimpleNamespace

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


class _Stages(nn.Module):
    """Its forward runs the backward too, as a schedule does."""

    def __init__(self, own: nn.Module, microbatches: int) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            shifted = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
            return nn.functional.cross_entropy(logits.flatten(0, 1), shifted.flatten())

        super().__init__()
        self.own = own
        self.schedule = Schedule1F1B(PipelineStage(own, dist.get_rank(), 2, torch.device("cpu")), microbatches, loss)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> SimpleNamespace:
        self.schedule.step(*[input_ids] * (not dist.get_rank()), target=labels, return_outputs=False)
        return SimpleNamespace(loss=torch.zeros((), requires_grad=True))


class _Backbone(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.backbone(ids).last_hidden_state


def pipeline_gpt2(model: nn.Module, microbatches: int) -> tuple[nn.Module, bool]:
    """On 2 ranks. With 6 layers, the head has nearly half of the arithmetic, so it is a stage by itself."""
    return _Stages(model.lm_head if dist.get_rank() else _Backbone(model.transformer), microbatches), False
