"""Plain Lightning code with shuffling, noise, dropout, Adam and a schedule, and odd row counts.

As a script it is stock Lightning: `CLASS DATA_ROOT FOLDER DEVICES ACCUMULATED`.
"""

import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets

STEPS = 1000
SAVED_AT = (10, 100, STEPS)


class Base(LightningModule):
    def __init__(self, root: str) -> None:
        super().__init__()
        self.root = root

    def on_train_batch_end(self, *_: Any) -> None:
        file = Path(self.trainer.default_root_dir, f"{self.global_step}.pt")
        if self.global_step in SAVED_AT and self.trainer.is_global_zero and not file.exists():
            torch.save(self.state_dict(), file)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class ShiftedDigits(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, root: str) -> None:
        digits = datasets.MNIST(root)
        self.images, self.labels = digits.data, digits.targets

    def __len__(self) -> int:
        return 20_011

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        shift = random.randint(-2, 2), np.random.randint(-2, 3)
        image = self.images[index].roll(shift, (0, 1))[None] / 255
        return image + 0.05 * torch.randn(1, 28, 28), self.labels[index]


class Mnist(Base):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        blocks = [
            layer
            for channels in ((1, 8), (8, 16))
            for layer in (
                nn.Conv2d(*channels, 3, 2, 1, bias=False),
                nn.BatchNorm2d(channels[1]),
                nn.ReLU(),
            )
        ]
        self.net = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.2), nn.Linear(784, 10))

    def prepare_data(self) -> None:
        datasets.MNIST(self.root, download=True)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(ShiftedDigits(self.root), 16, shuffle=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class Masked(Dataset[tuple[Tensor, Tensor]]):
    """Arithmetic sequences modulo 31, in which 31 stands for a hidden number."""

    def __len__(self) -> int:
        return 5_003

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        whole = (index + index // 31 * torch.arange(12)) % 31
        return whole.masked_fill(torch.rand(12) < 0.2, 31), whole


class Transformer(Base):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.tokens, self.places = nn.Embedding(32, 32), nn.Parameter(torch.randn(12, 32))
        layer = nn.TransformerEncoderLayer(32, 4, 64, 0.1, "gelu", batch_first=True)
        self.net = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(32, 31))

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(Masked(), 8, shuffle=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        scores = self.net(self.tokens(batch[0]) + self.places)
        return nn.functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten())


if __name__ == "__main__":
    name, root, folder, devices, accumulated = sys.argv[1:]
    torch.set_num_threads(1)
    seed_everything(0, workers=True)
    Trainer(
        accelerator="cpu",
        strategy="ddp_fork" if int(devices) > 1 else "auto",
        devices=int(devices),
        accumulate_grad_batches=int(accumulated),
        max_steps=STEPS,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(globals()[name](root))
