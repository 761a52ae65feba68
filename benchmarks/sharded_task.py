"""A module with 2 GB of weights, whose ranks note the most memory that they have had."""

import ctypes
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
# Or glibc's fragmented heap would count as well, which tensors on a GPU don't use.
ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD
rules._accelerator = lambda *_: ("cpu", "for this benchmark")  # FSDP is refused on a CPU


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential()

    def configure_model(self) -> None:
        def sharded(layer: Any) -> Any:
            mesh = self.device_mesh
            return fully_shard(layer, mesh=mesh["data_parallel"]) if mesh else layer

        if not self.net:
            layers = (sharded(torch.nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(LAYERS))
            self.net = sharded(torch.nn.Sequential(*layers))

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.net(batch).square().mean()

    def test_step(self, batch: torch.Tensor) -> None:
        self.log("test/loss", self.training_step(batch))

    def train_dataloader(self) -> DataLoader[Any]:
        rows: Any = torch.ones(8, WIDTH)
        return DataLoader(rows, 2)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_dataloader().dataset, 8)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-5)

    def teardown(self, stage: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        with Path("peaks").open("a") as file:
            print(json.dumps(peak), file=file)
