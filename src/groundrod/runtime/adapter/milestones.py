"""Tell the supervisor when a stage of the run starts or ends."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..common.protocol.channel import ask, tell
from ..common.protocol.messages import TaskDescribed, TestStarted, TrainingEnded, TrainingStarted
from .compat.patching import deferred, wrap
from .compat.turn_loop import turns_of
from .read_files import read_files
from .task import Task


class Milestones(Callback):
    def __init__(self) -> None:
        self._loss: Tensor | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            task = Task.in_trainer(trainer)
            describe = task.hook("describe_data")
            # As plain values, because unpickling a tensor would bring torch into the supervisor.
            data = json.loads(json.dumps(describe and describe(), default=str))
            tell(TaskDescribed(data, task.class_names()))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        read_files().report()
        if trainer.is_global_zero:
            ask(TrainingStarted())
            wrap(trainer.strategy, "training_step", deferred, self._keep_loss)
            self._turns = turns_of(trainer)

    def _keep_loss(self, step: Callable[[], Any]) -> Any:
        loss = result = step()
        loss = loss.get("loss") if isinstance(loss, Mapping) else loss
        is_idle = self._turns and self._turns.rounds and self._turns.own is None
        if isinstance(loss, Tensor) and not is_idle:
            self._loss = loss.detach()
        return result

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        read_files().report_written()

    def on_exception(self, *_: Any, **__: Any) -> None:
        read_files().report_written()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            read_files().report()  # of the modules that the steps have imported
            logged = {
                name: it for name, it in trainer.callback_metrics.items() if "perf/" not in name
            }
            if not logged and self._loss is not None:
                logged = {"last_loss": self._loss}
            numbers = {name: float(it) for name, it in logged.items() if it.numel() == 1}
            ask(TrainingEnded(trainer.global_step, numbers))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        read_files().report()
        if trainer.is_global_zero:
            tell(TestStarted())
