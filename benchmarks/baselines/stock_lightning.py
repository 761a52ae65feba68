"""Stock Lightning, with no logger, bar or checkpoint: `DATA_ROOT` for DDP on two CPU processes, or
`DATA_ROOT LOADER_WORKERS` for one GPU."""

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
    if len(sys.argv) == 2:
        trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, **quiet)
        options = {}
    else:  # the second epoch counts, when CUDA and the workers have started
        trainer = Trainer(accelerator="cuda", devices=1, max_epochs=2, **quiet)
        workers = int(sys.argv[2])
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": True}
    data = classic.digits(sys.argv[1], True)
    trainer.fit(Model(), DataLoader(data, classic.BATCH, shuffle=True, **options))
