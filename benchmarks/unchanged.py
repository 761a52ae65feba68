"""Plain Lightning code that knows nothing of this project.

As a script it takes `NETWORK DATA_ROOT ACCELERATOR DEVICES`, and has no logger, bar or checkpoint.
"""

import sys
from typing import Any

import torch
from baselines import classic
from lightning.pytorch import LightningModule, Trainer
from networks import WORK
from stopwatch import Gate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets


class Model(LightningModule):
    def __init__(self, network: str, root: str) -> None:
        super().__init__()
        self.net, self.rows, self.root = WORK[network].network(), WORK[network].rows, root

    def prepare_data(self) -> None:
        datasets.MNIST(self.root, download=True)

    def train_dataloader(self) -> DataLoader[Any]:
        digits = datasets.MNIST(self.root)
        images = (digits.data[: self.rows, None] / 255 - 0.1307) / 0.3081
        rows = TensorDataset(images, digits.targets[: self.rows])
        return DataLoader(rows, classic.BATCH, shuffle=True)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    network, root, accelerator, devices = sys.argv[1:5]
    trainer = Trainer(
        **WORK[network].trainer(accelerator, int(devices)),
        callbacks=[Gate()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(network, root))
