"""The ranks' side of the link: metrics, progress and errors go to the supervisor."""

import math
import pickle
import time
import traceback
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torch.multiprocessing import ProcessExitedException

from .. import hooks
from ..errors import Refusal
from ..upstream import LoopHooks, ObservedTrainer, hook_into_loops
from . import link, pulse
from .screen import Position

_SECONDS_BETWEEN_POSITIONS = 0.2


def report_failure(error: Exception, who: str = "the run") -> None:
    if isinstance(error, Refusal):
        # One from a loader worker comes wrapped in its traceback.
        link.ask("error", str(error).rpartition(".errors.Refusal: ")[2].rstrip(), True)
    elif isinstance(error, ProcessExitedException):
        cause = error.signal_name or f"exit status {error.exit_code}"
        link.ask("error", f"rank {error.error_index} ended with {cause}.", False)
    else:
        trace = "".join(traceback.format_exception(error)).rstrip()
        link.ask("error", f"{who} failed.\n{trace}", False)


class ReportingTrainer(ObservedTrainer):
    def on_rank_start(self) -> None:
        pulse.current().begin()

    def on_rank_error(self, error: Exception) -> None:
        report_failure(error, f"rank {self.global_rank}")

    def on_rank_end(self) -> None:
        pulse.current().end()


class RunLogger(WandbLogger):
    """Lightning's W&B logger, attached to the supervisor's run instead of starting one."""

    def __init__(self, opened: link.Opened) -> None:
        super().__init__(save_dir=opened.folder)
        self._pickled_run = opened.wandb_run
        self._run: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._run is None:
            import wandb

            pickled = self._pickled_run
            self._run = pickle.loads(pickled) if pickled else wandb.init(mode="disabled")
            self._run.define_metric("epoch")  # any call attaches, which makes wandb.log work too
        return self._run

    @property
    def name(self) -> str:
        return ""  # with `version`, keeps a user's ModelCheckpoint in the run's checkpoints/

    @property
    def version(self) -> str:
        return ""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        numbers, media = {}, {}
        for name, value in metrics.items():
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                numbers[name] = int(value) if isinstance(value, Integral) else float(value)
            else:
                media[name] = value
        if numbers:
            link.tell("metrics", step, numbers)
        if media:
            super().log_metrics(media, step)


class Reporter(Callback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owners = getattr(trainer, "datamodule", None), pl_module
        if trainer.is_global_zero:
            describe = hooks.find("describe_data", *owners)
            entries = {"data": describe and describe(), "class_names": hooks.class_names(*owners)}
            link.tell("summary", {name: value for name, value in entries.items() if value})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            link.tell("started")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            link.ask("step", trainer.global_step)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        link.tell("testing")


class Progress(ProgressBar, LoopHooks):
    """Sends the position to the supervisor, which draws it."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True  # LightningModule.print asks
        self._started = self._sent = 0.0
        self._done = 0

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        hook_into_loops(trainer, self)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started, self._done = time.monotonic(), 0
        epochs = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        self._title = f"epoch {trainer.current_epoch + 1}{epochs}"

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._done = batch_idx + 1
        if time.monotonic() - self._sent > _SECONDS_BETWEEN_POSITIONS:
            self._send(finished=False)

    def after_epoch(self) -> None:
        self._send(finished=True)

    def _send(self, finished: bool) -> None:
        self._sent = time.monotonic()
        if self.is_enabled:
            metrics = {name: float(x) for name, x in self.trainer.progress_bar_metrics.items()}
            total = self.total_train_batches
            known = int(total) if math.isfinite(total) else None
            seconds = self._sent - self._started
            position = Position(self._title, self._done, known, seconds, metrics, finished)
            link.tell("position", position)
