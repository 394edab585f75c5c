"""Compression under DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shardplan.comm.agreement import failing_together
from shardplan.comm.default_job import default_job
from shardplan.dgc.optimizer import CompressingOptimizer
from shardplan.errors import ShardplanError


def attach(ddp: DistributedDataParallel, optimizer: CompressingOptimizer, *others: CompressingOptimizer) -> None:
    """Make `ddp` leave each rank its own gradients, for the optimizers to exchange. Every rank must call this."""
    job = default_job()
    with failing_together(job, "attach"):
        if not isinstance(ddp, DistributedDataParallel):
            raise ShardplanError(
                f"attach takes a DistributedDataParallel, not a {type(ddp).__name__}. Other models need no attach."
            )
        if not all(isinstance(each, CompressingOptimizer) for each in (optimizer, *others)):
            raise ShardplanError(
                "attach takes a DGCMomentum or an ErrorFeedback. Wrap another optimizer in ErrorFeedback."
            )
        if ddp.process_group.size() != job.size:
            raise ShardplanError("Gradients are exchanged among all ranks. Build DDP on the default process group.")
        known = {id(p) for each in (optimizer, *others) for group in each.param_groups for p in group["params"]}
        if missing := [name for name, p in ddp.module.named_parameters() if p.requires_grad and id(p) not in known]:
            raise ShardplanError(
                f"Nothing would exchange the gradient of {missing[0]}. Add it to the optimizer, or pass attach its "
                "own too."
            )
        ddp.register_comm_hook(None, _keep_local)


def _keep_local(state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    buffer = bucket.buffer()
    done: torch.futures.Future[Tensor] = torch.futures.Future(devices=[buffer.device] * buffer.is_cuda)
    done.set_result(buffer)
    return done
