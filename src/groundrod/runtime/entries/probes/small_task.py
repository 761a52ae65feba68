"""What `doctor` trains: shuffled rows, a short last batch, dropout, BatchNorm and momentum."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

_ROWS = 16  # in a batch


class SmallTask(LightningModule):
    def __init__(self, batches: int) -> None:
        super().__init__()
        self._batches = batches
        hidden = nn.Linear(8, 64, bias=False), nn.BatchNorm1d(64), nn.Tanh(), nn.Dropout(0.2)
        self.net = nn.Sequential(*hidden, nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)

    def train_dataloader(self) -> DataLoader[Any]:
        rows = torch.randn(_ROWS * self._batches - 5, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(rows, rows.sum(1)), _ROWS, shuffle=True)

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero:
            values = torch.cat([it.flatten().float() for it in self.state_dict().values()])
            path = Path(self.trainer.default_root_dir, "weights.json")
            path.write_text(json.dumps(values.tolist()))
