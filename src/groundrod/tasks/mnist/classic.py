"""The network of most MNIST tutorials, with 21,840 parameters, trained by plain SGD."""

import torch
from pydantic import NonNegativeFloat
from torch import nn

from .model import Classifier


class Classic(Classifier):
    def __init__(self, lr: NonNegativeFloat = 0.01, momentum: NonNegativeFloat = 0.5) -> None:
        super().__init__(lr, label_smoothing=0)
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.Dropout2d(), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10)),
        )
        self.to(memory_format=torch.channels_last)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams["lr"], self.hparams["momentum"])
