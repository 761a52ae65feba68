"""What is kept of a run: its folder's files, its W&B run and TensorBoard, written together."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.config import trust
from ..common.config.secrets import masked
from ..common.errors import Refusal
from ..common.protocol.messages import BestSaved, OpenRun, Review, ScriptsFit, TaskDescribed
from ..common.storage.atomic_write import write_text
from ..common.storage.media import Entry
from ..common.storage.metrics_file import MetricsFile, logged_name
from ..common.storage.run_folder import RunFolder
from ..common.storage.summary import Best, Fit, Script, Status, Summary
from ..version import VERSION
from .gallery import Gallery
from .kept_curves import KeptCurves
from .kept_inputs import KeptInputs
from .provenance import Launch, repeat_command
from .reports.curves import Series
from .reports.report import write_report
from .select_run import Selection

if TYPE_CHECKING:
    from .wandb_run import WandbRun

_SECONDS_BETWEEN_SUMMARIES = 5
_EPOCHS = "trainer.max_epochs"


class Recorder:
    """A resumed run's files stay as they are until `begin`, as its launch may still be refused."""

    def __init__(
        self,
        selection: Selection,
        request: OpenRun,
        wandb: "WandbRun",
        launch: Launch,
        inputs: KeptInputs,
    ) -> None:
        config, resumed = request.config, selection.resumed
        self.folder = resumed or RunFolder.create(selection.requested, config.source.path.stem)
        self._locked = self.folder  # its lock lasts as long as this object
        self.begun = self.testing = False
        self.review: Review | None = None
        self._config, self._plan, self._wandb = config, request.plan, wandb
        self._for_wandb = config.stored_values() | {"plan": asdict(request.plan)}
        self._resumed, self._inputs = resumed is not None, inputs
        self._hash_seed = selection.hash_seed
        self._launch, origin = launch, launch.provenance
        self.repeat = repeat_command(self.folder, config)
        if resumed:
            self._summary = resumed.read_summary()
            self._summary.resumes.append(origin)
            self._summary.default_epochs &= not config.origins.on_command_line(_EPOCHS)
        else:
            own, *others = map(str, config.source.modules)
            self._summary = Summary(config_folder=own, extended_folders=others, **dict(origin))
            self._summary.first_ranks = 1 if self._plan.strategy == "hogwild" else self._plan.ranks
        if not config.source.stored:
            self._summary.default_epochs = config.origins.is_default(_EPOCHS)
        self._summary.had_mesh |= self._plan.strategy == "fsdp2"
        self.was_finished = self._summary.status == "finished"
        self._summary.training_ended |= self.was_finished
        self._metrics = MetricsFile(self.folder.metrics)
        self._curves = KeptCurves(self.folder.path, self._metrics)
        self._series: defaultdict[str, Series] = defaultdict(Series)
        self._step, self._written = 0, 0.0
        self._early: list[tuple[int | None, dict[str, float]]] = []
        self._tested: dict[str, float] = {}
        self._board: Any = None
        self._gallery = Gallery(lambda text: masked(text, config.secrets.spellings()))
        self.latest: dict[str, float] = {}
        self._in_checkpoint: BestSaved | None = None
        self._fit: Fit | None = None
        self.repeating = False  # while a script passes a fit that the run has left behind
        if config.script and not self._summary.script:
            inside = self.folder.path.is_relative_to(Path.cwd())
            home = os.path.relpath(Path.cwd(), self.folder.path) if inside else str(Path.cwd())
            self._summary.script = Script(folder=home)

    @property
    def training_ended(self) -> bool:
        return self._summary.training_ended

    @property
    def first_ranks(self) -> int | None:
        return self._summary.first_ranks

    @property
    def had_mesh(self) -> bool:
        return self._summary.had_mesh

    @property
    def is_replayable(self) -> bool:
        plan = self._plan
        return plan.strategy != "hogwild" and not (plan.ranks > 1 and self._summary.bound)

    @property
    def last_values(self) -> dict[str, float]:
        return {name: series.last for name, series in self._series.items()}

    def read_metrics(self, rows: int, give_up: Callable[[], bool]) -> bool:
        """Take in the rows from before the checkpoint. The later ones will be trained again."""
        self._gallery.read(self.folder.media, rows)
        self._step, known = self._curves.read(rows)
        self._series.update(known)
        for columns in self._metrics.scan(rows):
            if give_up():
                return False
            self._step = columns.pop("step")[0][-1]
            for name, (steps, values) in columns.items():
                self._series[name].extend(steps, values)
        return True

    def begin_fit(self, begun: ScriptsFit) -> Fit:
        """Return the record of a script's fit, which an earlier launch may have made."""
        script = self._summary.script
        assert script
        if begun.number > len(script.fits):
            first = self._summary.global_step - begun.global_step if script.fits else 0
            script.fits.append(Fit(seed=begun.seed, rows=self._metrics.rows, first_step=first))
            script.additions = script.additions or begun.additions
            self._summary.training_ended = False
        self._fit, self.testing = script.fits[begun.number - 1], False
        self.repeating = begun.number < len(script.fits)
        self.folder = RunFolder(self.folder.path, begun.number)
        if begun.number > 1:
            self.folder.checkpoints.mkdir(parents=True, exist_ok=True)
        self._write_summary()
        return self._fit

    def _in_the_run(self, step: int) -> int:
        return step + (self._fit.first_step if self._fit else 0)

    def start_wandb(self) -> str:
        """Return a line for the screen."""
        try:
            line = self._wandb.start(self.folder.path, self._for_wandb, self._summary.wandb_id)
        except Refusal:
            if not self._resumed:
                self._locked.discard()
            raise
        rows = self._metrics.rows + self._metrics.rows_after()
        self._wandb.skip_to(rows + self._summary.wandb_lead)
        return line

    def begin(self, launcher: str | None) -> None:
        self.begun, config, summary = True, self._config, self._summary
        summary.status, summary.error, summary.runtime_version = "running", None, VERSION
        summary.wandb_id, summary.launcher = self._wandb.run_id, launcher
        summary.hash_seed, summary.failed_step = self._hash_seed, None
        summary.metrics, summary.secrets = self.last_values, list(config.secrets.by_key)
        if self._resumed:
            self._wandb.configure(self._for_wandb)
        self.folder.write_config(config.file_values())
        if config.free_targets or config.script:
            trust.remember(self.folder.config)
        if config.run.init_from and not self._resumed:
            trust.remember_start_from_file(self.folder.config)
        write_text(self.folder.plan, self._plan.to_json() + "\n")
        self._write_summary()
        self._launch.keep(self.folder, len(summary.resumes) + 1)
        self._metrics.cut()
        if config.run.tensorboard:
            from tensorboardX import SummaryWriter

            options = {"purge_step": self._step + 1, "flush_secs": 10}
            self._board = SummaryWriter(str(self.folder.tensorboard), **options)
        for step, metrics in self._early:
            self.log(step, metrics)

    def set_launcher(self, launcher: str | None) -> None:
        self._summary.launcher = launcher
        self._write_summary()

    def set_training_ended(self, ended: bool) -> None:
        self._inputs.wait()  # so that even a killed run says what it was trained on
        if self.repeating:
            return
        self._summary.training_ended = ended
        if self._fit:
            self._fit.returned = ended
        self._write_summary()
        if not ended:
            self.folder.final_checkpoint.unlink(missing_ok=True)

    def describe_task(self, task: TaskDescribed) -> None:
        self._summary.data = self._config.secrets.without(task.data) or self._summary.data
        self._summary.class_names = task.class_names or self._summary.class_names
        self._write_summary()

    def note_bound(self, reason: str) -> None:
        self._summary.bound = reason
        self._write_summary()

    def warn(self, text: str) -> None:
        if text not in self._summary.warnings:  # an earlier launch may have had it
            self._summary.warnings.append(text)
            self._write_summary()

    def log(self, step: int | None, metrics: dict[str, float]) -> None:
        if self.repeating:
            return
        if not self.begun:
            self._early.append((step, metrics))
            return
        if self.testing:  # the test's Trainer counts from 0; its results belong at the run's end
            metrics.pop("epoch", None)
            self._tested |= metrics
        elif step is not None:
            self._step = self._in_the_run(step)
        self._metrics.append(self._step, metrics)
        self._wandb.log(self._step, metrics)
        for name, value in metrics.items():
            self._series[name].extend([self._step], [value])
            if self._board:
                self._board.add_scalar(name, value, self._step)
        self._summary.metrics |= metrics
        self._write_summary_if_due()

    def show(self, entry: Entry) -> None:
        if not self.repeating:
            if entry.step is not None:
                entry.step = (
                    self._summary.global_step if self.testing else self._in_the_run(entry.step)
                )
            entry.logged_after = self._metrics.rows
            self._gallery.add(entry)

    @property
    def best(self) -> Best | None:
        return self._summary.best

    def note_best(self, saved: BestSaved) -> None:
        self._in_checkpoint = replace(saved, step=self._in_the_run(saved.step))
        self._write_summary()

    def start_testing(self) -> None:
        self._write_summary()
        self.testing = True

    def reach(self, global_step: int) -> None:
        if not self.repeating:
            self._summary.global_step = self._in_the_run(global_step)
        self._write_summary_if_due()

    def secure(self, global_step: int) -> int:
        """Put metrics.csv on the disk before a checkpoint, and return its number of rows."""
        self._metrics.sync()
        self._curves.write_if_due(self._step, self._series)
        self._gallery.write(self.folder.media)
        self.reach(global_step)
        return self._metrics.rows

    def close(self, status: Status, error: str | None, failed_step: int | None = None) -> None:
        self._summary.status, self._summary.error = status, error
        self._summary.failed_step = failed_step
        self._inputs.wait()
        self._write_summary()
        if self._board:
            self._board.close()
        settings = self._config.stored_values()
        self._gallery.write(self.folder.media)
        shown = self.review, self.repeat, self._gallery.by_name
        write_report(self.folder, self._summary, settings, self._series, *shown)

    def result(self) -> dict[str, float]:
        """Return the test's metrics; without a test, the monitor's best, or else all last ones."""
        best = self._summary.best
        last = self.latest | self._summary.last_values
        return self._tested or ({best.metric: best.value} if best else last)

    def _best(self) -> Best | None:
        """Return what best.ckpt holds. A run that saves none has its best logged value."""
        if (monitor := self._config.run.monitor) is None:
            return None
        name = logged_name(monitor, self._series)
        point = self._series[name].best(self._config.run.mode) if name else None
        saved = self._in_checkpoint
        if saved and not (point and point[1] == saved.value):  # else the log has the exact step
            point = saved.step, saved.value
        if point is None or not math.isfinite(point[1]):
            return None
        return Best(metric=monitor, value=point[1], step=int(point[0]))

    def _write_summary_if_due(self) -> None:
        if time.monotonic() - self._written > _SECONDS_BETWEEN_SUMMARIES:
            self._write_summary()

    def _write_summary(self) -> None:
        if self.begun:
            # With the rows in metrics.csv, this gives W&B's step even after a kill.
            self._summary.wandb_lead = max(0, self._wandb.step - self._metrics.rows)
            if not self.testing:  # a test may log under the monitor's name
                self._summary.best = self._best()
            self._inputs.keep(self.folder, self._summary)
            self._summary.write(self.folder.summary)
            self._written = time.monotonic()
