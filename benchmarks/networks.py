"""The networks of unchanged.py. Each takes MNIST's images, and gives ten scores for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from baselines import classic
from torch import Tensor, nn
from torchvision.models import resnet18


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def _resnet() -> nn.Module:
    network: nn.Module = resnet18(num_classes=10)
    network.conv1 = nn.Conv2d(1, 64, 3, padding=1, bias=False)
    return network


class Transformer(nn.Module):
    """It reads an image's 28 rows as tokens."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(28, width), nn.Linear(width, 10)
        self.places = nn.Parameter(torch.randn(28, width) / 50)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.head(self.encoder(self.embed(images[:, 0]) + self.places).mean(1))
        return scores


def _block(inputs: int, outputs: int) -> nn.Module:
    halves = (
        (nn.Conv2d(it, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for it in (inputs, outputs)
    )
    return nn.Sequential(*(layer for half in halves for layer in half))


class UNet(nn.Module):
    """It scores each pixel, and takes the mean."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(1, 16), _block(16, 32)])
        self.bottom, self.head = _block(32, 64), nn.Conv2d(16, 10, 1)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(it, it // 2, 2, 2) for it in (64, 32))
        self.up = nn.ModuleList([_block(64, 32), _block(32, 16)])

    def forward(self, images: Tensor) -> Tensor:
        skipped = []
        for block in self.down:
            skipped.append(block(images))
            images = nn.functional.max_pool2d(skipped[-1], 2)
        images = self.bottom(images)
        for widen, block in zip(self.widen, self.up, strict=True):
            images = block(torch.cat([widen(images), skipped.pop()], 1))
        scores: Tensor = self.head(images).mean((2, 3))
        return scores


class Work(NamedTuple):
    network: Callable[[], nn.Module]
    rows: int  # of MNIST, in an epoch
    epochs: int
    batches: int = 0  # in a step, unless it is one for each rank

    def trainer(self, accelerator: str, devices: int) -> dict[str, Any]:
        return {
            "accelerator": accelerator,
            "devices": devices,
            "strategy": "ddp" if devices > 1 else "auto",
            "max_epochs": self.epochs,
            "accumulate_grad_batches": max(1, self.batches // devices),
        }


WORK = {
    "cnn": Work(classic.network, 60_000, 2),
    "mlp": Work(_perceptron, 60_000, 6),
    "transformer": Work(Transformer, 25_600, 1, 4),
    "unet": Work(UNet, 7680, 1),
    "resnet": Work(_resnet, 2560, 1),
}
SCRIPTS = ("cnn", "mlp", "transformer")  # which also run as a user's own script
