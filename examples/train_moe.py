"""Train a small mixture-of-experts language model on Python's language reference, and show each expert's load.

Run it with torchrun, srun or mpirun, or with python for one rank.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import shardplan
from shardplan.moe import MoE

LAUNCH = shardplan.launch_info()
FIRST_RANK = LAUNCH.rank == 0
WIDTH, HEADS, LENGTH = 128, 4, 64
BALANCE_WEIGHT = 0.02


class Block(nn.Module):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = MoE(WIDTH, 2 * WIDTH, experts, capacity_factor=1.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.moe(self.norms[1](x))


class LanguageModel(nn.Module):
    """It predicts the next byte."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(experts), Block(experts))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.bytes(rows[:, :-1]) + self.places))
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def load_chart(name: str, layer: MoE) -> str:
    routed, dropped = layer.tokens_routed.tolist(), layer.tokens_dropped.tolist()
    lines = (
        f"  expert {expert:2} {'█' * round(30 * count / max(routed)):30} {count:4} tokens, {lost} dropped"
        for expert, (count, lost) in enumerate(zip(routed, dropped, strict=True))
    )
    return "\n".join([f"{name}, balance loss {layer.balance_loss.item():.2f} (1 is even)", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8, help="rows in the global batch")
    options = parser.parse_args()
    say = print if FIRST_RANK else lambda *_: None
    device = f"cuda:{LAUNCH.local_rank}" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)  # Every rank draws the same batches.
    text = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode()), device=device)
    rows = text.unfold(0, LENGTH + 1, LENGTH)
    model = shardplan.parallelize(LanguageModel(options.experts).to(device), rows[: options.batch_size].clone())
    layers = {name: each for name, each in model.named_modules() if isinstance(each, MoE)}
    say(f"{shardplan.plan_of(model)}\n")

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, options.steps + 1):
        loss = model(rows[torch.randint(len(rows), (options.batch_size,))])
        (loss + BALANCE_WEIGHT * sum(layer.balance_loss for layer in layers.values())).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, options.steps) or step % 50 == 0:
            say(f"step {step:4}: loss {loss.item():.3f}")
    for name, layer in layers.items():
        say(f"\n{load_chart(name, layer)}")


if __name__ == "__main__":
    main()
