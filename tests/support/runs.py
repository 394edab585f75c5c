"""A small training run with experts, a tied weight and a buffer. tests/stored holds a checkpoint of it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardplan as sp
from shardplan import dgc
from support.compare import SLOW_CORES

_SCHEDULE = {"sparsity": [0.75, 0.9], "rampup_begin_step": 1, "rampup_step": 4, "min_numel": 40}
OPTIMIZERS = {
    "adamw": lambda params: torch.optim.AdamW(params, 0.01),
    "adafactor": lambda params: torch.optim.Adafactor(params, 0.01),
    "dgc": lambda params: dgc.DGCMomentum(params, 0.1, **_SCHEDULE),
    "feedback": lambda params: dgc.ErrorFeedback(torch.optim.Adam(params, 0.01), **_SCHEDULE),
}


class Run:
    def __init__(self, kind, dropout=0.0, parallel=True, **settings):
        layers = [nn.Embedding(11, 4), nn.Dropout(dropout), sp.moe.MoE(4, 3, 3), nn.Linear(4, 11)]
        self.model, self._parallel, self._compresses = (
            nn.Sequential(*layers).double(),
            parallel,
            kind in ("dgc", "feedback"),
        )
        self.model[3].weight = self.model[0].weight
        self.model.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        if parallel and "plan" not in settings:
            slow_link = sp.Machine(matmul_rate=1e6, op_overhead=1e-9, local_bandwidth=1e4)
            lossy = {"strategy": "data", "machine": slow_link, "compression": dgc.Compression(0.9, 40)}
            settings = {
                **(lossy if self._compresses else {"machine": SLOW_CORES, "pins": {"*.experts": sp.S(0)}}),
                **settings,
            }
        if parallel:
            sp.parallelize(self.model, torch.zeros(12, dtype=torch.int64), **settings)
        self.optimizer = OPTIMIZERS[kind](self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        for _ in range(steps):
            ids = torch.randint(11, (12,))
            if not self._parallel and dist.is_initialized():
                ids = ids.chunk(dist.get_world_size())[dist.get_rank()]
            F.cross_entropy(self.model(ids), ids.flip(0)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.model.calls += 1
        return self

    def tensors(self):
        """Whole copies of the model's and the optimizer's. Of state that each rank has for itself, the mean."""
        found = {name: sp.gather(x).clone() for name, x in self.model.state_dict().items()}
        for number, state in self.optimizer.state_dict()["state"].items():
            for key, x in state.items():
                found[f"{number} {key}"] = whole = sp.gather(x).clone().contiguous()
                if self._compresses and not self._parallel and dist.is_initialized():
                    dist.all_reduce(whole)
                    whole /= dist.get_world_size()
        return found
