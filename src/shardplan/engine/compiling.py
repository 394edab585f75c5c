"""Whether a model's steps are compiled."""

from __future__ import annotations

import warnings

import torch

from shardplan._torch.inductor import missing_compiler
from shardplan.comm.agreement import all_gather_object
from shardplan.comm.job import Job
from shardplan.errors import ShardplanWarning, ranks_text


def can_compile(job: Job, device: torch.device) -> bool:
    """On all ranks or on none, as replicas must get the same bits."""
    missing = all_gather_object(job, missing_compiler(device))
    if (lacking := [rank for rank, each in enumerate(missing) if each]) and job.rank == 0:
        text = f"compile=True needs {missing[lacking[0]]}, which {ranks_text(lacking)} can't find."
        warnings.warn(f"{text} The model runs uncompiled.", ShardplanWarning, stacklevel=3)
    return not lacking
