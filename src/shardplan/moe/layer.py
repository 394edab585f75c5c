"""The layer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.checks import check_count, check_names
from shardplan.errors import ShardplanError
from shardplan.kernels.number_count.op import number_count
from shardplan.moe.experts import experts
from shardplan.moe.gates import ACTIVATIONS
from shardplan.moe.routing import prune_gate_by_capacity, random_routing

_ROUTES_OF = {"topk": None, "switch": 1, "gshard": 2}
_RESOLUTION = 1 << 24


class Experts(nn.Module):
    """Feed-forward nets without biases, stacked. If they are gated, the first half of `up_proj` is the gate."""

    def __init__(self, d_model: int, d_hidden: int, count: int, activation: str, gated: bool, **where: Any) -> None:
        super().__init__()
        self.activation = activation
        self.up_proj = nn.Parameter(torch.empty(count, (1 + gated) * d_hidden, d_model, **where))
        self.down_proj = nn.Parameter(torch.empty(count, d_model, d_hidden, **where))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` does."""
        for weight in (self.up_proj, self.down_proj):
            nn.init.uniform_(weight, -(bound := weight.shape[2] ** -0.5), bound)

    def forward(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return experts(tokens, ids, weights, self.up_proj, self.down_proj, self.activation)


class MoE(nn.Module):
    """A router and `num_experts` feed-forward nets, SwiGLU by default. `parallelize` decides how they are split.

    The gate "topk" sends each token to its `top_k` likeliest experts, weighted by their probabilities, which are scaled
    to sum to 1 if there are several. "switch" is top-1. "gshard" is top-2, and in training keeps the second route with
    a probability of twice its weight.

    With a `capacity_factor`, an expert takes its first ceil(factor × k × tokens / experts) routes, in the order of the
    global batch, and the rest add nothing. Without one, no route is dropped.
    """

    balance_loss: Tensor | None
    """Of the last call: experts × Σ (share of the routes × mean probability), which is 1 for an even load."""
    tokens_routed: Tensor | None
    """Of the last call: for each expert, how many tokens chose it."""
    tokens_dropped: Tensor | None
    """How many of those it did not get."""

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        top_k: int = 2,
        gate: str = "topk",
        capacity_factor: float | None = None,
        activation: str = "silu",
        gated: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_names([str(gate)], _ROUTES_OF, "gate")
        check_names([str(activation)], ACTIVATIONS, "activation")
        sizes = {"d_model": d_model, "d_hidden": d_hidden, "num_experts": num_experts, "top_k": top_k}
        for name, size in sizes.items():
            check_count(name, size, 1)
        if (fixed := _ROUTES_OF[gate]) and top_k not in (2, fixed):
            raise ShardplanError(
                f'gate={gate!r} is top-{fixed}, not top_k={top_k}. Leave top_k out, or use gate="topk".'
            )
        if (top_k := fixed or top_k) > num_experts:
            raise ShardplanError(f"A token can't choose {top_k} of {num_experts} expert(s). Lower top_k.")
        if capacity_factor is not None and not (
            isinstance(capacity_factor, int | float) and 0 < capacity_factor < math.inf
        ):
            raise ShardplanError(f"capacity_factor must be a positive number or None, not {capacity_factor!r}.")
        self.d_model, self.num_experts, self.top_k = d_model, num_experts, top_k
        self.gate, self.capacity_factor = gate, capacity_factor
        self.router = nn.Linear(d_model, num_experts, bias=False, device=device, dtype=dtype)
        self.experts = Experts(d_model, d_hidden, num_experts, activation, bool(gated), device=device, dtype=dtype)
        self.balance_loss = self.tokens_routed = self.tokens_dropped = None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is [..., d_model]. Where `mask` [...] is 0 there is padding, which gives 0 and counts nowhere."""
        if not x.ndim or x.shape[-1] != self.d_model:
            raise ShardplanError(f"x must have d_model={self.d_model} in its last dim, not the shape {tuple(x.shape)}.")
        if mask is not None and mask.shape != x.shape[:-1]:
            raise ShardplanError(
                f"mask must have an entry for each token, {tuple(x.shape[:-1])}, not {tuple(mask.shape)}."
            )
        tokens, padding = x.reshape(-1, self.d_model), None if mask is None else mask.reshape(-1, 1) == 0
        if padding is not None:
            tokens = tokens.masked_fill(padding, 0)
        logits = self.router(tokens)
        chances = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        weights, ids = chances.topk(self.top_k)
        if self.top_k > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        if padding is not None:
            ids, chances = ids.masked_fill(padding, -1), chances.masked_fill(padding, 0)

        routed = number_count(ids, self.num_experts)
        routes = routed.sum().clamp(min=1)
        self.balance_loss = (routed * chances.sum(0) / routes / routes).sum() * (self.num_experts * self.top_k)
        kept = ids
        if self.gate == "gshard" and self.training:
            # A plan never splits randint, so the numbers don't depend on the ranks.
            drawn = torch.randint(_RESOLUTION, ids.shape[:1], device=x.device)
            kept = random_routing(kept, weights.detach(), drawn / _RESOLUTION)
        if self.capacity_factor is not None:
            capacity = ((routes // self.top_k).double() * (self.capacity_factor * self.top_k) / self.num_experts).ceil()
            kept = prune_gate_by_capacity(kept, capacity.minimum(routes).long().expand(self.num_experts))
        self.tokens_routed = routed
        self.tokens_dropped = torch.zeros_like(routed) if kept is ids else routed - number_count(kept, self.num_experts)
        return self.experts(tokens, kept, weights).view(x.shape)

    def extra_repr(self) -> str:
        return f"gate={self.gate!r}, top_k={self.top_k}, capacity_factor={self.capacity_factor}"

    def __getstate__(self) -> dict[str, Any]:
        """A loss that is part of a graph can't be copied."""
        return {**super().__getstate__(), **dict.fromkeys(["balance_loss", "tokens_routed", "tokens_dropped"])}
