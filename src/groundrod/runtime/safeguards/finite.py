"""Stop a run that has diverged, before it replaces a good checkpoint."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..errors import Refusal

_MOST_UNCHECKED = 16  # on a GPU, where reading a loss waits for the device


class FiniteCheck(Callback):
    def __init__(self) -> None:
        self._losses: list[tuple[int, Tensor]] = []

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._losses.append((trainer.global_step, loss.detach()))
        if loss.is_cpu or len(self._losses) > _MOST_UNCHECKED:
            self._check_losses(trainer)

    def _check_losses(self, trainer: Trainer) -> None:
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        for step, loss in self._losses:
            value = float(loss.sum() if loss.ndim else loss)
            if math.isnan(value) or (math.isinf(value) and not scaled):  # a scaler may overflow
                raise _diverged(trainer, f"the loss became {value} at step {step}")
        self._losses.clear()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._check_losses(trainer)
        for name, weight in pl_module.named_parameters():
            lazy = torch.nn.parameter.is_lazy(weight)
            if weight.requires_grad and not lazy and not weight.isfinite().all():
                raise _diverged(
                    trainer, f"{name} became NaN or infinite by step {trainer.global_step}"
                )


def _diverged(trainer: Trainer, what: str) -> Refusal:
    return Refusal(
        f"non-finite values on rank {trainer.global_rank}: {what}. No checkpoint was replaced.",
        "a lower learning rate, trainer.gradient_clip_val=1, or trainer.detect_anomaly=true",
    )
