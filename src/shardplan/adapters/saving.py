"""`save_pretrained` for a parallelized model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardplan.checkpoint.whole import gathered
from shardplan.comm.agreement import failing_together
from shardplan.comm.job import Job


def has_save_pretrained(model: nn.Module) -> bool:
    return hasattr(type(model), "save_pretrained")


def save_pretrained(
    job: Job, model: Any, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any
) -> None:
    """Every rank must call it; rank 0 writes."""
    whole = gathered(job, model.state_dict(keep_vars=True) if state_dict is None else state_dict, keep=job.rank == 0)
    with failing_together(job, "save_pretrained", alone=True):
        if job.rank == 0:
            type(model).save_pretrained(model, *args, state_dict=whole, **kwargs)
