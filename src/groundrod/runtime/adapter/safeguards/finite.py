"""Stop a run that has diverged, before it replaces a good checkpoint."""

import math
import os
from collections import deque
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy
from torch import Tensor

from ...common.protocol.channel import CHANNEL_VARIABLE
from ...common.user_code import defined_at
from ..compat.modules import own_part
from .alarm import Alarm

_MOST_UNCHECKED = 16  # on a GPU, from which they are copied together
_MOST_SKIPPED = 100  # in a row, by a gradient scaler


class FiniteCheck:
    def __init__(self, alarm: Alarm) -> None:
        self._alarm = alarm
        self._losses: list[tuple[int, Tensor]] = []
        self._copies: deque[tuple[list[int], Tensor, Any]] = deque()  # each with its CUDA event
        self._bad_in_a_row = 0
        self._masked: dict[str, int] = {}

    def start(self, module: LightningModule) -> None:
        """Note the infinite values that the model starts with, such as a mask's."""
        self._masked = {name: int(weight.isinf().sum()) for name, weight in _trainable(module)}

    def add_loss(self, trainer: Trainer, loss: Tensor) -> None:
        """A GPU's losses are judged once they have arrived, so the host never waits for them."""
        loss = loss.detach().sum() if loss.ndim else loss.detach()
        if loss.is_cpu:
            self._judge(trainer, trainer.global_step, float(loss))
            return
        self._losses.append((trainer.global_step, loss))
        if len(self._losses) > _MOST_UNCHECKED:
            self._check_losses(trainer, wait=False)

    def check(self, trainer: Trainer) -> None:
        self._check_losses(trainer, wait=True)
        if name := self.bad_weight(trainer.lightning_module):
            done = trainer.global_step
            self._diverged(trainer, f"{name} became NaN or infinite by step {done}", done - 1)

    def bad_weight(self, module: LightningModule) -> str | None:
        for name, weight in _trainable(module):
            if weight.detach().sum().isfinite() or weight.isfinite().all():  # a sum is far quicker
                continue
            if weight.isnan().any() or weight.isinf().sum() > self._masked.get(name, 0):
                return name
        return None

    def _check_losses(self, trainer: Trainer, wait: bool) -> None:
        if self._losses:
            steps, losses = (
                [it for it, _ in self._losses],
                torch.stack([it for _, it in self._losses]),
            )
            copy = losses.to("cpu", non_blocking=losses.is_cuda)
            arrived = losses.is_cuda and torch.cuda.current_stream(losses.device).record_event()
            self._copies.append((steps, copy, arrived))
            self._losses = []
        while self._copies:
            steps, copy, arrived = self._copies[0]
            if arrived and not arrived.query():
                if not wait:
                    return
                arrived.synchronize()
            self._copies.popleft()
            for step, value in zip(steps, map(float, copy), strict=True):
                self._judge(trainer, step, value)

    def _judge(self, trainer: Trainer, step: int, loss: float) -> None:
        self._bad_in_a_row = 0 if math.isfinite(loss) else self._bad_in_a_row + 1
        # A scaler skips such a step, and tries again with a smaller scale.
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        if self._bad_in_a_row > (_MOST_SKIPPED if scaled else 0):
            self._diverged(trainer, f"the loss became {loss} at step {step}", step)

    def _diverged(self, trainer: Trainer, what: str, step: int) -> None:
        step, fix = max(step, 0), "a lower learning rate, or trainer.gradient_clip_val=1"
        if isinstance(trainer.strategy, FSDPStrategy):  # which can't clip by the norm
            fix += " with trainer.gradient_clip_algorithm=value"
        if CHANNEL_VARIABLE in os.environ and getattr(trainer.strategy, "in_lockstep", True):
            names = "which names the batch and the first operation that was not finite"
            fix = f"`replay RUN --step {step}`, {names}; {fix}"
        self._alarm.error(
            "finite",
            f"non-finite values on rank {trainer.global_rank}: {what}.",
            fix,
            defined_at(trainer.lightning_module.training_step),
            step,
        )


def _trainable(module: LightningModule) -> list[tuple[str, Tensor]]:
    return [
        (name, own_part(weight))
        for name, weight in module.named_parameters()
        if weight.requires_grad and not torch.nn.parameter.is_lazy(weight)
    ]
