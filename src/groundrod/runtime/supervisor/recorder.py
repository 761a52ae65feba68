"""What is kept of a run: its folder's files, its W&B run and TensorBoard, written together."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..errors import Refusal
from ..protocol.messages import OpenRun, Review, TaskDescribed
from ..reports.report import write_report
from ..storage.atomic_write import write_text
from ..storage.metrics_file import MetricsFile
from ..storage.run_folder import RunFolder
from ..storage.summary import Status, Summary
from ..version import VERSION
from .provenance import provenance
from .select_run import Selection

if TYPE_CHECKING:
    from .wandb_run import WandbRun

_SECONDS_BETWEEN_SUMMARIES = 5


class Recorder:
    def __init__(
        self, selection: Selection, request: OpenRun, wandb: "WandbRun", launcher: str | None
    ) -> None:
        config, resumed = request.config, selection.resumed
        self.folder = resumed or RunFolder.create(selection.requested, config.source.path.stem)
        self.testing = False
        self.review: Review | None = None
        self._values, self._plan, self._wandb = config.to_dict(), request.plan, wandb
        self._monitor = config.run.monitor

        origin = provenance(config.source.arguments)
        if resumed:
            summary = resumed.read_summary()
            summary.resumes.append(origin)
        else:
            summary = Summary(config_folder=str(config.source.modules), **dict(origin))
        try:
            logged = self._values | {"plan": asdict(self._plan)}
            self.wandb_line = wandb.start(self.folder.path, logged, summary.wandb_id)
        except Refusal:
            if not resumed:
                self.folder.discard()
            raise
        self._metrics = MetricsFile(self.folder.metrics)
        wandb.skip_to(self._metrics.rows + summary.wandb_lead)
        # The rows that came after the checkpoint are about to be trained again.
        self._step, summary.metrics = self._metrics.truncate(request.rows)
        summary.status, summary.error, summary.runtime_version = "running", None, VERSION
        summary.wandb_id, summary.launcher = wandb.run_id, launcher
        self._summary = summary

        self._board: Any = None
        if config.run.tensorboard:
            from tensorboardX import SummaryWriter

            options = {"purge_step": self._step + 1, "flush_secs": 10}
            self._board = SummaryWriter(str(self.folder.path / "tensorboard"), **options)
        self._tested: dict[str, float] = {}
        if not resumed:
            self.write_settings()
        self._write_summary()

    def write_settings(self) -> None:
        """Write config.yaml and plan.json. A resumed run does so once it has started to train."""
        self.folder.write_config(self._values)
        write_text(self.folder.plan, self._plan.to_json() + "\n")

    def describe_task(self, task: TaskDescribed) -> None:
        self._summary.data = task.data or self._summary.data
        self._summary.class_names = task.class_names or self._summary.class_names
        self._write_summary()

    def warn(self, text: str) -> None:
        if text not in self._summary.warnings:  # an earlier launch may have had it
            self._summary.warnings.append(text)
            self._write_summary()

    def log(self, step: int | None, metrics: dict[str, float]) -> None:
        if self.testing:  # the test's Trainer counts from 0; its results belong at the run's end
            metrics.pop("epoch", None)
            self._tested |= metrics
        elif step is not None:
            self._step = step
        self._metrics.append(self._step, metrics)
        self._wandb.log(self._step, metrics)
        for name, value in metrics.items() if self._board else ():
            self._board.add_scalar(name, value, self._step)
        self._summary.metrics |= metrics
        self._write_summary_if_due()

    def reach(self, global_step: int) -> None:
        self._summary.global_step = global_step
        self._write_summary_if_due()

    def secure(self, global_step: int) -> int:
        """Put metrics.csv on the disk before a checkpoint, and return its number of rows."""
        self._metrics.sync()
        self.reach(global_step)
        return self._metrics.rows

    def close(self, status: Status, error: str | None) -> None:
        self._summary.status, self._summary.error = status, error
        self._write_summary()
        if self._board:
            self._board.close()
        write_report(self.folder, self._summary, self._metrics.read(), self.review)

    def result(self) -> dict[str, float]:
        """Return the test's metrics; without a test, the monitored one, or else all of them."""
        metrics = self._summary.metrics
        names = [self._monitor] if self._monitor and self._monitor in metrics else metrics
        return self._tested or {name: metrics[name] for name in names if name != "epoch"}

    def _write_summary_if_due(self) -> None:
        if time.monotonic() - self._written > _SECONDS_BETWEEN_SUMMARIES:
            self._write_summary()

    def _write_summary(self) -> None:
        # With the rows in metrics.csv, this gives W&B's step even after a kill.
        self._summary.wandb_lead = max(0, self._wandb.step - self._metrics.rows)
        self._summary.write(self.folder.summary)
        self._written: float = time.monotonic()
