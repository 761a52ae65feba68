"""A plain convolutional task that writes down the settings under which it trains."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info


def config():
    Path("task.yaml").write_text(
        "model: {_target_: tunable.Model}\ntrainer: {accelerator: cpu, max_epochs: 2}\n"
    )
    return "task.yaml"


class Images(Dataset):
    def __init__(self, rows, wait, own_generator):
        self.images, self.wait = torch.randn(rows, 2, 6, 6), wait
        self.numbers = np.random.default_rng(0) if own_generator else None

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        time.sleep(self.wait)
        return self.images[index], get_worker_info() is not None


class Model(LightningModule):
    """With `fault`, it depends on the standard layout: for its result, or to run at all."""

    def __init__(self, rows=48, wait=0.0, workers=0, own_generator=False, fault=""):
        super().__init__()
        self.data, self.workers, self.fault = Images(rows, wait, own_generator), workers, fault
        self.conv, self.head = nn.Conv2d(2, 3, 3), nn.Linear(48, 1)
        self.seen = {}

    def train_dataloader(self):
        return DataLoader(self.data, 4, shuffle=True, num_workers=self.workers)

    def training_step(self, batch):
        features = self.conv(batch[0])
        self.seen |= {"channels_last": not features.is_contiguous(), "worker": bool(batch[1][0])}
        self.seen["matmul"] = torch.get_float32_matmul_precision()
        if self.fault == "result":
            features = features.as_strided((len(features), 48), (48, 1))
        assert self.fault != "crash" or features.is_contiguous(), "needs the standard layout"
        guess = self.head(features.view(-1, 48))[:, 0]
        return (guess - batch[0].mean((1, 2, 3))).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_start(self):
        def note(optimizer, *_):
            self.seen["fused"] = bool(optimizer.param_groups[0]["fused"])

        self.noting = note

    def on_train_batch_start(self, batch, batch_idx):
        if note := vars(self).pop("noting", None):  # after the run's own hooks
            self.trainer.optimizers[0].register_step_pre_hook(note)

    def on_train_end(self):
        if self.global_rank == 0:
            Path(self.trainer.default_root_dir, "seen.json").write_text(json.dumps(self.seen))
