"""Log perf/samples_per_s."""

import time
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..parallel import peers


class Throughput(Callback):
    """All ranks' samples over the epoch's wall time: with loading and logging, not validation."""

    def __init__(self) -> None:
        self._samples = 0
        self._started = self._paused = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samples, self._started = 0, time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._samples += count_rows(batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started += time.perf_counter() - self._paused

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = time.perf_counter() - self._started
        samples, times = zip(*peers.gather((self._samples, seconds)), strict=True)
        rate = sum(samples) / max(times)
        pl_module.log("perf/samples_per_s", rate, sync_dist=True, batch_size=1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.callback_metrics.pop("perf/samples_per_s", None)  # which a script may store


def count_rows(batch: Any) -> int:
    """Return the length of the batch's first array."""
    if is_dataclass(batch):
        batch = [getattr(batch, it.name, None) for it in fields(batch)]
    while isinstance(batch, Mapping | list | tuple) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(first, str):
            return 1 if isinstance(batch, Mapping) else len(batch)
        batch = first
    shape = getattr(batch, "shape", ())
    return int(shape[0]) if shape else 1
