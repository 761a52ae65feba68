"""A module with 2 GB of weights, whose ranks note the most memory that they have had."""

import json
import resource
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from groundrod.runtime.common.planning import rules

WIDTH, LAYERS = 2048, 120
rules._accelerator = lambda *_: ("cpu", "for this benchmark")  # FSDP is refused on a CPU


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential()

    def configure_model(self) -> None:
        mesh = self.device_mesh
        for _ in range(LAYERS - len(self.net)):
            layer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
            self.net.append(fully_shard(layer, mesh=mesh["data_parallel"]) if mesh else layer)

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.net(batch).square().mean()

    def test_step(self, batch: torch.Tensor) -> None:
        self.log("test/loss", self.training_step(batch))

    def train_dataloader(self) -> DataLoader[Any]:
        rows: Any = torch.ones(16, WIDTH)
        return DataLoader(rows, 2)

    test_dataloader = train_dataloader

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-5)

    def teardown(self, stage: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        with Path("peaks").open("a") as file:
            print(json.dumps(peak), file=file)
