"""The modules that scale.py runs."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

METRICS = 50


class Square(LightningModule):
    """Square layers of a million weights each, trained by Adam on a few rows."""

    def __init__(self, millions: int = 0) -> None:
        super().__init__()
        width = 1000 if millions else 1
        layers = (torch.nn.Linear(width, width, bias=False) for _ in range(millions or 1))
        self.net, self.width = torch.nn.Sequential(*layers), width

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.net(batch).square().mean()

    def train_dataloader(self) -> DataLoader[Any]:
        rows: Any = torch.ones(16, self.width)
        return DataLoader(rows, 2)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-5)


class Logging(Square):
    def on_train_batch_end(self, *_: Any) -> None:
        self.log_dict({f"metric{number}": torch.rand(()) for number in range(METRICS)})
        Path("training").touch()


class Saving(Square):
    def on_train_epoch_end(self) -> None:
        self.began = time.perf_counter()

    def on_train_end(self) -> None:
        self.print(json.dumps({"save": time.perf_counter() - self.began}))


class ManyRows(Square):
    """Each rank says when its first step ended, and the most memory that it had had by then."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def training_step(self, batch: torch.Tensor) -> Any:
        return super().training_step(batch[:, None].float())

    def train_dataloader(self) -> DataLoader[Any]:
        rows: Any = range(self.rows)
        return DataLoader(rows, 64, shuffle=True)

    def on_train_batch_end(self, *_: Any) -> None:
        peak = self.all_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        found = {"first_step_at": time.time(), "peak": torch.as_tensor(peak).max().item()}
        self.print(json.dumps(found))


class LongEpoch(ManyRows):
    def __init__(self) -> None:
        super().__init__(70_000_000)

    def on_train_batch_end(self, *_: Any) -> None:
        Path("training").touch()


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    stock = Trainer(accelerator="cpu", strategy="ddp", devices=2, max_steps=1, **quiet)
    stock.fit(ManyRows(int(sys.argv[1])))
