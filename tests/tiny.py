"""A task that learns in a moment, and writes down what each rank saw."""

import json
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import Dataset, get_worker_info

from groundrod.runtime import loader

SIZES = {"train": 161, "val": 21, "test": 31}


class Line(LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr = lr
        self.layer = torch.nn.Linear(1, 1)
        self.seen = {"initial": self.layer.weight.item(), "samples": [], "in_worker": []}

    def loss(self, batch):
        return (self.layer(batch["x"]) - (3 * batch["x"] + 1)).square().mean()

    def training_step(self, batch):
        if self.current_epoch == 0:
            self.seen["samples"] += batch["index"].tolist()
            self.seen["in_worker"] += batch["in_worker"].tolist()
            self.seen.setdefault("random", torch.rand(1).item())
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), sync_dist=True, batch_size=len(batch["x"]))

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch), batch_size=len(batch["x"]))
        self.log("test/count", float(len(batch["x"])), reduce_fx="sum")

    def on_train_end(self):
        self.seen |= {"final": self.layer.weight.item(), "threads": torch.get_num_threads()}
        path = Path(self.trainer.default_root_dir, f"rank{self.global_rank}.json")
        path.write_text(json.dumps(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Numbers(Dataset):
    def __init__(self, size):
        self.x = torch.linspace(-2, 2, size).unsqueeze(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "index": index, "in_worker": get_worker_info() is not None}


class Points(LightningDataModule):
    def __init__(self, batch_size: int = 8, num_workers: int | str = 0):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(Numbers(SIZES["train"]), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return loader(Numbers(SIZES["val"]), self.batch_size, num_workers=0)

    def test_dataloader(self):
        return loader(Numbers(SIZES["test"]), self.batch_size, num_workers=0)
