"""Plain Lightning code that knows nothing of this project. As a script it is stock Lightning, with
no logger, bar or checkpoint: `NETWORK DATA_ROOT EPOCHS ACCELERATOR DEVICES`."""

import sys
from typing import Any

import torch
from baselines import classic
from lightning.pytorch import LightningModule, Trainer
from stopwatch import Gate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, models


def _resnet() -> nn.Module:
    network = models.resnet18(num_classes=10)
    network.conv1 = nn.Conv2d(1, 64, 3, padding=1, bias=False)
    return network


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


class Model(LightningModule):
    def __init__(self, network: str, root: str) -> None:
        super().__init__()
        self.net = {"cnn": classic.network, "mlp": _perceptron, "resnet": _resnet}[network]()
        self.root = root

    def prepare_data(self) -> None:
        datasets.MNIST(self.root, download=True)

    def train_dataloader(self) -> DataLoader[Any]:
        digits = datasets.MNIST(self.root)
        images = (digits.data[:, None] / 255 - 0.1307) / 0.3081
        return DataLoader(TensorDataset(images, digits.targets), classic.BATCH, shuffle=True)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    network, root, epochs, accelerator, devices = sys.argv[1:6]
    trainer = Trainer(
        accelerator=accelerator,
        strategy="ddp" if int(devices) > 1 else "auto",
        devices=int(devices),
        max_epochs=int(epochs),
        callbacks=[Gate()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(network, root))
