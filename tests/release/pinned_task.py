"""The task that made the runs in format1/. It uses the first release's public names alone.

Don't edit it: it stands for a user's code, which does not change when we do.
"""

import os
import signal
import time

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

from groundrod.runtime import Refusal, loader


class Model(LightningModule):
    def __init__(self, lr: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2))
        self.mean = MeanMetric()
        self.example_input_array = torch.zeros(1, 2)

    def forward(self, points):
        return self.net(points)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch):
        if os.environ.get("STOP_AT") == str(self.global_step):
            os.kill(int(os.environ["SUPERVISOR"]), signal.SIGTERM)
            time.sleep(1)
        if os.environ.get("REFUSE_AT") == str(self.global_step):
            raise Refusal("the task gave up.", "another task")
        loss = self.loss(batch)
        self.mean.update(loss)
        self.log("train/loss", loss, on_epoch=True, sync_dist=True)
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Data(LightningDataModule):
    in_memory = True
    class_names = ("below", "above")
    input_suffixes = (".txt",)

    def describe_data(self):
        return {"points": 192}

    def read_input(self, path):
        return torch.tensor([float(word) for word in path.read_text().split()])

    def train_dataloader(self):
        return loader(points(192), 4, shuffle=True)

    def val_dataloader(self):
        return loader(points(16), 4)

    def test_dataloader(self):
        return loader(points(24), 4)


def points(count):
    places = torch.randn(count, 2, generator=torch.Generator().manual_seed(count))
    return TensorDataset(places, (places.sum(1) > 0).long())
