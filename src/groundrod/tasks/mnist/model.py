"""A small convolutional classifier."""

import math

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

Batch = tuple[Tensor, Tensor]
SHOWN_PREDICTIONS = 16


class Classifier(LightningModule):
    def __init__(
        self,
        lr: NonNegativeFloat = 0.01,
        weight_decay: NonNegativeFloat = 0.05,
        width: PositiveInt = 16,
        label_smoothing: NonNegativeFloat = 0.05,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.loss = nn.CrossEntropyLoss(label_smoothing=label_smoothing)
        self.net = nn.Sequential(
            *_block(1, width, kernel=5, stride=2),
            *_block(width, 2 * width, kernel=3, stride=2),
            *_block(2 * width, 3 * width, kernel=3, stride=1),
            *_block(3 * width, 4 * width, kernel=3, stride=1),
            nn.Dropout2d(0.1),  # whole channels, because random numbers are slow on a CPU
            nn.Flatten(),
            nn.Linear(4 * width * 3 * 3, 10),
        )
        self.to(memory_format=torch.channels_last)  # faster convolutions, on the CPU too
        self.example_input_array = torch.zeros(2, 1, 28, 28)
        self.val_acc = MulticlassAccuracy(10, average="micro")
        self.test_acc = MulticlassAccuracy(10, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits

    def training_step(self, batch: Batch) -> Tensor:
        images, labels = batch
        loss: Tensor = self.loss(self(images), labels)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        images, labels = batch
        logits = self(images)
        self.val_acc.update(logits, labels)
        self.log("val/acc", self.val_acc, prog_bar=True)
        self.log("val/loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        images, labels = batch
        predicted = self(images).argmax(1)
        self.test_acc.update(predicted, labels)
        self.log("test/acc", self.test_acc)
        self.log("test/count", float(len(labels)), reduce_fx="sum", sync_dist=True)
        if batch_idx == 0 and isinstance(self.logger, WandbLogger):
            shown = images[:SHOWN_PREDICTIONS, 0].float().cpu()
            pixels = (255 * (shown - shown.min()) / (shown.max() - shown.min())).byte().numpy()
            captions = [f"predicted {predicted[i]}, label {labels[i]}" for i in range(len(shown))]
            self.logger.log_image("test/predictions", list(pixels), caption=captions)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        lr = self.hparams["lr"]
        optimizer = torch.optim.AdamW(
            self.parameters(), lr, weight_decay=self.hparams["weight_decay"]
        )
        steps = self.trainer.estimated_stepping_batches
        if not math.isfinite(steps) or steps < 10:  # no end to plan for, or too near to matter
            return optimizer
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=int(steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _block(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=stride - 1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
