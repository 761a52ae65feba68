"""Note what each batch and each step of a take comes to, in few numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ...adapter.compat.trainer import callbacks_of
from ...adapter.steps import Steps
from ...common.user_code import defined_at
from ...parallel.checksum import checksum
from ...parallel.rounds import CARRIES
from .take import Observer, observe

_SAMPLES = 64
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Sketch:
    """Some of a tensor's values, then the mean of all, and that of their sizes."""

    shape: tuple[int, ...]
    values: Any

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        flat = tensor.detach().to_dense().reshape(-1)
        flat = (flat.abs() if flat.is_complex() else flat).double().nan_to_num(0, 0, 0)
        means = torch.stack([flat.sum(), flat.abs().sum()]) / max(len(flat), 1)
        sample = flat[:: 1 + len(flat) // _SAMPLES]
        return cls(tuple(tensor.shape), torch.cat([sample, means]).numpy())

    @property
    def size(self) -> float:
        return float(np.abs(self.values).max())

    def differs(self, other: "Sketch | None", floor: float = 0, share: float = _ROUNDING) -> bool:
        """Allow for that share of its size, or of `floor` if it is smaller than that."""
        if other is None or other.shape != self.shape:
            return True
        return bool(np.abs(self.values - other.values).max() > share * max(self.size, floor))


@dataclass(frozen=True)
class BatchTaken:
    epoch: int
    number: int
    step: int
    rows: int | None  # their checksum
    loss: float | None


@dataclass(frozen=True)
class StepTaken:
    rank: int
    step: int
    gradients: dict[str, Sketch]
    options: dict[str, float]  # of the optimizer's groups
    buffers: dict[str, Sketch]
    weights: dict[str, Sketch]


@dataclass(frozen=True)
class Outline:
    bound: str | None
    places: dict[str, str]  # of the user's hooks


class StepNotes(Observer):
    """For a take in which two batches make a step."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gradients: dict[str, Sketch] | None = None

    def after_fetch(self, number: int | None) -> None:
        self._number, self._step = number, self.trainer.global_step
        self._loss: float | None = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._rows = None if self._number is None else checksum(batch)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._loss = float(loss.detach().sum()) * 2 / trainer.world_size  # as it was returned

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        weights = pl_module.named_parameters()
        self._gradients = {k: Sketch.of(it.grad) for k, it in weights if it.grad is not None}
        self._options = {
            f"{name} of group {number}": value
            for number, group in enumerate(optimizer.param_groups)
            for name, value in group.items()
            if isinstance(value, float)
        }

    def after_batch(self) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        if self._number is not None:
            batch = self._number, self._step, self._rows, self._loss
            observe(BatchTaken(trainer.current_epoch, *batch))
        if (gradients := self._gradients) is not None:
            self._gradients = None
            buffers, weights = (
                {name: Sketch.of(it) for name, it in named if not torch.nn.parameter.is_lazy(it)}
                for named in (module.named_buffers(), module.named_parameters())
            )
            rank = trainer.global_rank
            observe(StepTaken(rank, self._step, gradients, self._options, buffers, weights))

    def after_last_batch(self) -> None:
        task, callbacks = self.task, callbacks_of(self.trainer)
        hooks = [(task.data or task.model).train_dataloader, task.model.training_step]
        hooks.append(task.model.configure_optimizers)
        names = "train_dataloader", "training_step", "configure_optimizers"
        places = {k: at for k, it in zip(names, hooks, strict=True) if (at := defined_at(it))}
        bound = next(it for it in callbacks if isinstance(it, Steps)).step.bound
        observe(Outline(None if str(bound).startswith(CARRIES) else bound, places))  # for its line
