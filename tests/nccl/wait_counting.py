"""A module and a callback for counting the host's waits on the simulated device."""

import json
from pathlib import Path

import torch
from collective_cases import Plain
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, TensorDataset


class Logs(Plain):
    def __init__(self, logs):
        super().__init__()
        self.options = {} if logs == "plain" else {logs: True}

    def training_step(self, batch):
        self.log("train/loss", loss := self.loss(batch), **self.options)
        self.log("train/mean", batch[1].mean(), on_step=False, on_epoch=True)
        return loss

    def train_dataloader(self):
        rows = torch.randn(4 * 70 * self.trainer.world_size, 8, generator=torch.Generator())
        return DataLoader(TensorDataset(rows, rows.sum(1)), 4, shuffle=True)


class Count(Callback):
    """Over 50 steps of the second epoch, between two of the looks at steps 1, 2, 4 and so on."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        from simulated_gpus import WAITS

        if trainer.global_step == 75:
            WAITS.clear()
        if trainer.global_step == 125 and trainer.is_global_zero:
            Path(trainer.default_root_dir, "waits.json").write_text(json.dumps(WAITS))
