"""A task that uses every source of randomness and state, and fails on request.

FAULT is `ACTION PLACE RANK STEP`. PLACE is step, validation, prepare or loader.
"""

import csv
import errno
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanMetric

from groundrod.runtime import loader
from groundrod.runtime.adapter.safeguards import heartbeat


def config():
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
    )
    Path("fragile.yaml").write_text(
        "model: {_target_: fragile.Model}\n"
        "data: {_target_: fragile.Data}\n"
        "trainer: {accelerator: cpu, log_every_n_steps: 2}\n"
        "run: {monitor: val/loss}\n"
    )
    return "fragile.yaml"


def rows(folder):
    with Path(folder, "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    return [row | {"perf/samples_per_s": 0} for row in found]


def strike(place, rank, step):
    action, *where = os.environ.get("FAULT", "").split() or [None]
    if action == "lag" and where[::2] == [place, str(step)]:
        if where[1] != str(
            rank
        ):  # as under NCCL, it queues a collective and blocks in a later line
            torch.distributed.all_reduce(torch.ones(1), async_op=True)
        time.sleep(1000)
    if where != [place, str(rank), str(step)]:
        return 0
    if action == "stop":
        os.kill(int(os.environ["SUPERVISOR"]), signal.SIGTERM)
        while not heartbeat.current().stop_requested:
            time.sleep(0.01)
    elif action == "raise":
        raise KeyError("the real cause")
    elif action == "sleep":
        time.sleep(1000)
    elif action in ("spin", "work"):
        end = time.monotonic() + (1000 if action == "spin" else 8)
        while time.monotonic() < end:
            pass
    elif action == "download":
        for _ in range(40):
            Path("download").write_bytes(bytes(10_000))
            time.sleep(0.2)
    elif action != "nan":
        os.kill(os.getpid(), getattr(signal, action))
    return float("nan") if action == "nan" else 0


class Model(LightningModule):
    def __init__(self, lr=0.01, schedule="plateau", width=8, pause=0.0, manual=False):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = not manual
        layers = [nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1)]
        self.net = nn.Sequential(*layers)
        self.mean = MeanMetric()
        self.register_buffer("temperature", torch.tensor(1.0))

    def on_train_epoch_start(self):
        self.temperature *= 0.9
        self.noise = 0.01

    def loss(self, batch):
        return (self.net(batch)[:, 0] - batch.sum(1)).square().mean()

    def training_step(self, batch, batch_idx):
        time.sleep(self.hparams.pause)
        loss = self.loss(batch + self.noise * (random.random() + np.random.rand()))
        loss = loss * self.temperature + strike("step", self.global_rank, self.global_step)
        self.mean.update(loss.nan_to_num())
        self.log("train/loss", loss, on_epoch=True, sync_dist=True)
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def validation_step(self, batch):
        strike("validation", self.trainer.strategy.local_rank, self.global_step)
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def configure_optimizers(self):
        lr, schedules = self.hparams.lr, optim.lr_scheduler
        optimizer = optim.Adam(self.parameters(), lr)
        if self.hparams.schedule == "plateau":
            plateau = schedules.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "train/loss_epoch"}]
        if self.hparams.schedule == "cycle":
            cycle = schedules.OneCycleLR(optimizer, lr, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
        return optimizer


class Ballast(Callback):
    """Makes checkpoints large enough to be written in the background, to a disk of this kind."""

    def __init__(self, disk="quick", reads=False):
        self.disk, self.reads = disk, reads

    def state_dict(self):
        return {"weight": torch.zeros(2**21)}

    def on_train_start(self, trainer, module):
        stock = torch.save

        def save(*arguments, **options):
            if options:  # a tensor is being pickled for another rank
                return stock(*arguments, **options)
            if self.disk == "full":
                raise OSError(errno.ENOSPC, "No space left on device")
            time.sleep(0.3 * (self.disk == "slow"))
            return stock(*arguments)

        torch.save = save

    def on_train_epoch_start(self, trainer, module):
        if self.reads and trainer.current_epoch:
            step = torch.load(trainer.checkpoint_callback.best_model_path)["global_step"]
            print(f"best.ckpt has step {step}")


class Noisy(Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        strike("loader", 0, index)
        return self.points[index] + 0.1 * (torch.rand(3) + np.random.rand() + random.random())


class Data(LightningDataModule):
    def __init__(self, num_workers=0, plain=False):
        super().__init__()
        self.num_workers, self.plain = num_workers, plain

    def prepare_data(self):
        if self.trainer.training:
            strike("prepare", 0, 0)

    def train_dataloader(self):
        make = DataLoader if self.plain else loader
        return make(Noisy(96), 4, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self):
        return loader(Noisy(12), 4, num_workers=0)

    def test_dataloader(self):
        return loader(Noisy(12), 4, num_workers=0)
