"""Lightning's Trainer and Fabric, on ranks with split weights, against their own strategy in one process."""

import contextlib
import csv
import os
import subprocess
import sys

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from support import trainers
from support.trainers import as_launched, assert_same_results, files_in, weights_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardplan as sp

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def loaders():
    """The last batches have one row, and three."""
    generator = torch.Generator().manual_seed(0)
    data = [
        (torch.randn(rows, 6, generator=generator), torch.randint(3, (rows,), generator=generator)) for rows in (13, 7)
    ]
    return [DataLoader(TensorDataset(*each), 4) for each in data]


class Classifier(lightning.LightningModule):
    """It has no forward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.LayerNorm(10)), nn.Linear(10, 3)
        self.accuracy, self.rows = torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.head(self.body(batch[0])), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        logits = self.predict_step(batch)
        self.accuracy(logits, batch[1])
        self.rows.update(torch.ones_like(logits[:, 0]))
        self.log_dict({"held out": F.cross_entropy(logits, batch[1]), "accuracy": self.accuracy, "rows": self.rows})

    def predict_step(self, batch):
        return self.head(self.body(batch[0]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class ByHand(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.optimizers().zero_grad()


def chosen(strategy):
    return sp.LightningStrategy(**trainers.settings(strategy)) if strategy else "auto"


def fit(folder, strategy=None, resume=None, cls=Classifier, on_meta=False, **changes):
    with torch.device("meta" if on_meta else "cpu"):
        model = cls()
    model.accuracy, model.rows = Classifier().accuracy, Classifier().rows
    automatic = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5} if model.automatic_optimization else {}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", "held out", save_top_k=2)
    logger = lightning.pytorch.loggers.CSVLogger(folder, version=0)
    trainer = lightning.Trainer(
        strategy=chosen(strategy),
        accelerator="cpu",
        max_epochs=2,
        log_every_n_steps=1,
        logger=logger,
        callbacks=[saving],
        **QUIET | automatic | changes,
    )
    trainer.fit(model, *loaders(), ckpt_path=resume)
    with sp.profile(model) if strategy else contextlib.nullcontext() as profile:
        predictions = torch.cat(trainer.predict(model, loaders()[1]))
    assert type(predictions) is torch.Tensor and (not strategy or profile.wholly_planned)
    trainer.strategy.barrier()
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logs = [{name: float(x) for name, x in row.items() if x} for row in csv.DictReader(file)]
    return weights_of(model) | {"predictions": predictions.float()}, logs


def test_a_trainer_saves_and_resumes_on_any_ranks(ranks, tmp_path):
    alone = fit(tmp_path / "alone")
    assert_same_results(ranks(2).run(as_launched, fit, tmp_path / "out", "tensor", devices=2), alone)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "alone")
    resumed = fit(tmp_path / "again", resume=(saved := tmp_path / "out/epoch=0.ckpt"))
    assert_same_results([(resumed[0], alone[1])], alone)
    assert_same_results(ranks(3).run(as_launched, fit, tmp_path / "out3", "zero", saved, on_meta=True), resumed)
    assert_same_results(ranks(2).run(as_launched, fit, tmp_path / "out2", "auto", saved), resumed)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"cls": ByHand}, 1e-4),
        ({"precision": "bf16-mixed", "num_sanity_val_steps": 0}, 2 * torch.finfo(torch.bfloat16).eps),
    ],
    ids=["by hand", "mixed precision"],
)
def test_a_trainer_gives_one_processs_results(ranks, tmp_path, changes, tolerance):
    on_ranks = ranks(2).run(as_launched, fit, tmp_path / "out", "zero", **changes)
    assert_same_results(on_ranks, fit(tmp_path / "alone", **changes), tolerance)


def with_fabric(folder, strategy=None, resume=None):
    fabric = lightning.Fabric(strategy=chosen(strategy), accelerator="cpu")
    fabric.launch()
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 3))
    model, optimizer = fabric.setup(plain, torch.optim.AdamW(plain.parameters(), 1e-2, eps=1e-2))
    state, logs, total = {"model": model, "optimizer": optimizer, "epoch": 0}, [], torchmetrics.SumMetric()
    if resume:
        fabric.load(resume, state)
    while state["epoch"] < 2:
        for step, (x, y) in enumerate(fabric.setup_dataloaders(loaders()[0])):
            with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                fabric.backward(loss := F.cross_entropy(model(x), y))
            total.update(loss.detach())
            if step % 2:
                logs.append({"norm": fabric.clip_gradients(model, optimizer, max_norm=0.5).item()})
                optimizer.step()
                optimizer.zero_grad()
        state["epoch"] += 1
        fabric.save(folder / f"{state['epoch']}.ckpt", state)
    return weights_of(plain), [
        *logs,
        {"total": total.compute().item(), "mean": fabric.all_reduce(loss.detach()).item()},
    ]


def test_fabric(ranks, tmp_path):
    alone = with_fabric(tmp_path / "alone")
    assert_same_results(ranks(2).run(as_launched, with_fabric, tmp_path / "out", "tensor"), alone)
    resumed = with_fabric(tmp_path / "again", resume=tmp_path / "out/1.ckpt")
    assert_same_results([(resumed[0], alone[1])], alone)
    assert_same_results(
        ranks(3).run(as_launched, with_fabric, tmp_path / "out3", "zero", tmp_path / "out/1.ckpt"), resumed
    )


def fit_with_a_stock_strategy():
    model = Classifier()
    sp.parallelize(model.body, torch.randn(4, 6), **trainers.settings("zero"))
    with pytest.raises(sp.ShardplanError, match=r"shardplan\.LightningStrategy\(\)"):
        lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **QUIET).fit(model, loaders()[0])


def test_a_stock_strategy_is_refused(ranks):
    ranks(2).run(fit_with_a_stock_strategy)


SCRIPT = """
import lightning, shardplan, test_lightning as test
model = test.Classifier()
trainer = lightning.Trainer(strategy=test.chosen("zero"), accelerator="cpu", devices=2, max_steps=1, **test.QUIET)
trainer.fit(model, test.loaders()[0])
print(f"{trainer.global_rank} of {shardplan.plan_of(model).mesh.size}")  # One write, as the ranks share a pipe.
"""


def test_lightning_starts_the_ranks_itself(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and "0 of 2" in done.stdout and "1 of 2" in done.stdout, done.stderr
