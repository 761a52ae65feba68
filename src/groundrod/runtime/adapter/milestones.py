"""Tell the supervisor when a stage of the run starts or ends."""

import json
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..common.protocol.channel import ask, tell
from ..common.protocol.messages import TaskDescribed, TestStarted, TrainingEnded, TrainingStarted
from .read_files import read_files
from .task import Task


class Milestones(Callback):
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

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        read_files().report_written()

    def on_exception(self, *_: Any, **__: Any) -> None:
        read_files().report_written()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            read_files().report()  # of the modules that the steps have imported
            ask(TrainingEnded(trainer.global_step))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        read_files().report()
        if trainer.is_global_zero:
            tell(TestStarted())
