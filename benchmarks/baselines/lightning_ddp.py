"""Stock Lightning DDP on two processes, with no logger, bar or checkpoint: `DATA_ROOT`."""

import json
import sys
import time

import classic
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = classic.network()

    def on_train_epoch_start(self) -> None:
        self.began = time.perf_counter()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(json.dumps({"rate": 60_000 / (time.perf_counter() - self.began)}))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return classic.optimizer(self)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, **quiet)
    trainer.fit(Model(), DataLoader(classic.digits(sys.argv[1], True), classic.BATCH, shuffle=True))
