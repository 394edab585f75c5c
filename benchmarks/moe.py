"""The MoE layer in one process, forward and backward, against each of transformers' implementations of experts.

For whole models on several ranks, see `training.py mixtral skewed_mixtral`.
"""

import argparse
from functools import partial

import torch
import transformers
from harness import hardware, race
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from shardplan import moe, number_count

# Width, an expert's width, experts, routes a token, and tokens.
SHAPES = {"8 large experts": (1024, 3584, 8, 2, 1024), "64 small experts": (512, 128, 64, 8, 2048)}


def step(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    layer.zero_grad()
    return torch.autograd.grad(layer(x).square().mean(), [x, *layer.parameters()])[0]


def compare(name: str, device: str, seconds: float) -> None:
    width, inner, experts, k, tokens = SHAPES[name]
    ours = moe.MoE(width, inner, experts, top_k=k, device=device)
    x = torch.randn(1, tokens, width, device=device, requires_grad=True)
    runs = {"Shardplan": partial(step, ours, x)}
    # The third, batched_mm, copies an expert's weights for every route: 12 to 84 GiB here.
    for implementation in ("eager", "grouped_mm"):
        sizes = {
            "hidden_size": width,
            "intermediate_size": inner,
            "num_local_experts": experts,
            "num_experts_per_tok": k,
        }
        theirs = MixtralSparseMoeBlock(transformers.MixtralConfig(**sizes, experts_implementation=implementation))
        theirs.gate.weight, theirs.experts.gate_up_proj, theirs.experts.down_proj = ours.parameters()
        runs[implementation] = partial(step, theirs, x)
        torch.testing.assert_close(runs[implementation](), runs["Shardplan"]())
    ids, quota = torch.randint(experts, (tokens, k), device=device), torch.full((experts,), tokens // 9, device=device)
    runs["assign_pos"] = lambda: moe.assign_pos(ids, number_count(ids, experts).cumsum(0))
    runs["prune_gate_by_capacity"] = partial(moe.prune_gate_by_capacity, ids, quota)
    times = race(runs, seconds)
    print(f"\n{name}: width {width} × {inner}, top-{k}, {tokens} tokens")
    for each, taken in times.items():
        print(f"  {each:24}{taken * 1e3:9.2f} ms")
    print(f"  speed {min(times['eager'], times['grouped_mm']) / times['Shardplan']:.2f}× the fastest", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=6, help="for each contender")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} thread(s) on {hardware()}, {options.device}")
    for name in SHAPES:
        compare(name, options.device, options.seconds)


if __name__ == "__main__":
    main()
