"""The progress bar. Rank 0 sends its progress, and the supervisor draws it."""

import math
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ..common.protocol.channel import tell
from ..common.protocol.messages import EpochProgress
from .compat.loop_events import LoopListener, listen
from .compat.loop_state import ends_with_this_batch
from .length import steps_in_the_epochs

_SECONDS_BETWEEN_NOTICES = 0.2


class Progress(ProgressBar, LoopListener):
    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True  # LightningModule.print asks
        self._started = self._sent = 0.0
        self._done = 0
        self._first_step: int | None = None  # of this launch, if steps end the run

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        listen(trainer, self)
        if trainer.progress_bar_callback is not self:  # one from configure_callbacks
            self.disable()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        by_steps = 0 < trainer.max_steps <= steps_in_the_epochs(trainer)
        self._first_step = (
            trainer.global_step if by_steps and not vars(trainer)["fast_dev_run"] else None
        )
        self._started = time.monotonic()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._first_step is None:
            self._started = time.monotonic()
        self._done, self._total = 0, self.total_train_batches
        epochs = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        self._title = f"epoch {trainer.current_epoch + 1}{epochs}"

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._done, self._total = batch_idx + 1, self.total_train_batches  # both count rounds
        if time.monotonic() - self._sent > _SECONDS_BETWEEN_NOTICES:
            self._send(finished=False)

    def after_validation(self) -> None:
        if self._first_step is not None and not ends_with_this_batch(self.trainer):
            self._send(finished=True)

    def after_epoch(self) -> None:
        by_validations = self._first_step is not None and self.trainer.enable_validation
        self._send(finished=not by_validations or ends_with_this_batch(self.trainer))

    def _send(self, finished: bool) -> None:
        self._sent = time.monotonic()
        if self.is_enabled:
            metrics = {name: float(x) for name, x in self.trainer.progress_bar_metrics.items()}
            done, total, first = self._done, self._total, self._first_step
            if first is not None:
                done, total = self.trainer.global_step, self.trainer.max_steps
            known = int(total) if math.isfinite(total) else None
            seconds = self._sent - self._started
            tell(EpochProgress(self._title, done, known, seconds, metrics, finished, first))
