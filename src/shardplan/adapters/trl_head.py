"""TRL's output head, which is an `autograd.Function` that loops over tiles of the logits, as ops that can be planned.

The plan splits and slices them as it does any head with its loss.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTION = "trl.kernels.chunked_logprob.ChunkedLogProbFunction"
_OPTIONAL = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    tile: int,
    cap: float | None = None,
    scale: float = 1.0,
    wanted: Collection[str] = _OPTIONAL,
    support: Tensor | None = None,
    scored: Tensor | None = None,
    vocabulary: int | None = None,
) -> tuple[Tensor | None, ...]:
    """That of each row's target, then what `_OPTIONAL` names, then those of the ids in `scored`."""
    if vocabulary not in (None, len(weight)):
        weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)).float()
    logits = logits if scale == 1 else logits * scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    logits = logits if temperature == 1 else logits / temperature
    found = {"mean_logits": logits.detach().mean(1) if "mean_logits" in wanted else None}
    found["is_top1"] = logits.detach().argmax(1) == targets if "is_top1" in wanted else None
    allowed = logits if support is None else _within(logits, targets, support)
    own = -F.cross_entropy(allowed, targets, reduction="none")
    logs = logits.log_softmax(1)
    found["entropy"] = -(logs.exp() * logs).sum(1) if "entropy" in wanted else None
    found["log_sum_sq_probs"] = (2 * logs.detach()).logsumexp(1) if "log_sum_sq_probs" in wanted else None
    scores = (
        None if scored is None else allowed.log_softmax(1).gather(1, scored.clamp(min=0)).masked_fill(scored < 0, 0)
    )
    return own, *(found[name] for name in _OPTIONAL), scores


def _within(logits: Tensor, targets: Tensor, support: Tensor) -> Tensor:
    """Only the target, and the ids from which it was sampled, have a chance. Negative ids are padding."""
    ids = torch.cat([support.where(support >= 0, targets[:, None]), targets[:, None]], 1)
    return logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).scatter(1, ids, False), -torch.inf)
