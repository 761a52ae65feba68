"""The model whose settings benchmarks/searching.py looks for."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn


class Perceptron(LightningModule):
    def __init__(
        self, lr: float, momentum: float, weight_decay: float, dropout: float, hidden: int
    ) -> None:
        super().__init__()
        self.sgd = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        layers = nn.Linear(784, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, 10)
        self.net = nn.Sequential(nn.Flatten(), *layers)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val/loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), **self.sgd)
