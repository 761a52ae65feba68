"""What is kept of a run: its folder's files and its W&B run, written together."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..config.layers import Config
from ..errors import Refusal
from ..planning.plan import Plan
from ..results.report import write_report
from .folder import RunFolder
from .metrics import MetricsFile
from .opening import Opening
from .provenance import provenance

if TYPE_CHECKING:
    from .tracking import Tracker

_SECONDS_BETWEEN_SUMMARIES = 5


class Record:
    def __init__(
        self, opening: Opening, config: Config, plan: Plan, tracker: "Tracker", rows: int
    ) -> None:
        """A resumed run keeps `rows` of its metrics: the rest are about to be trained again."""
        resumed = opening.resumed
        self.folder = resumed or RunFolder.create(opening.requested, config.path.stem)
        self.testing = False
        self.review: dict[str, Any] | None = None
        self._config, self._plan, self._tracker = config, plan, tracker
        self._summary: dict[str, Any] = {"global_step": 0, "config_folder": str(config.beside)}
        self._summary |= resumed.read_summary() if resumed else {}
        origin = provenance(config.arguments)
        self._summary |= (
            {"resumes": [*self._summary.get("resumes", []), origin]} if resumed else origin
        )
        try:
            settings = {**config.values, "plan": asdict(plan)}
            self.tracking = tracker.start(self.folder, settings, self._summary.get("wandb_id"))
        except Refusal:
            if not resumed:
                self.folder.discard()
            raise
        self._metrics = MetricsFile(self.folder)
        tracker.skip_to(self._metrics.rows + self._summary.get("wandb_lead", 0))
        self._step, latest = self._metrics.truncate(rows)
        self._summary |= {"status": "running", "error": None, "metrics": latest}
        self._summary["wandb_id"] = tracker.run_id
        self._board: Any = None
        if config.values["run"]["tensorboard"]:
            from tensorboardX import SummaryWriter

            options = {"purge_step": self._step + 1, "flush_secs": 10}
            self._board = SummaryWriter(str(self.folder.path / "tensorboard"), **options)
        self._tested: dict[str, float] = {}
        self._written = 0.0
        if not resumed:
            self.write_settings()
        self.update({})

    def write_settings(self) -> None:
        """For a resumed run, only once its new settings have proved to work."""
        self.folder.write_config(self._config.values)
        self.folder.write("plan.json", self._plan.to_json() + "\n")

    def log(self, step: int | None, metrics: dict[str, float]) -> None:
        if self.testing:  # the test's Trainer counts from 0; its results belong at the run's end
            metrics.pop("epoch", None)
            self._tested |= metrics
        elif step is not None:
            self._step = step
        self._metrics.append(self._step, metrics)
        self._tracker.log(self._step, metrics)
        for name, value in metrics.items() if self._board else ():
            self._board.add_scalar(name, value, self._step)
        self.update({"metrics": self._summary["metrics"] | metrics}, urgent=False)

    def update(self, entries: dict[str, Any], urgent: bool = True) -> None:
        self._summary |= entries
        if urgent or time.monotonic() - self._written > _SECONDS_BETWEEN_SUMMARIES:
            # With the rows in metrics.csv, this gives W&B's step even after a kill.
            self._summary["wandb_lead"] = max(0, self._tracker.step - self._metrics.rows)
            self.folder.write_summary(self._summary)
            self._written = time.monotonic()

    def secure(self, global_step: int) -> int:
        """Before a checkpoint. Returns the number of rows that lie behind it."""
        self._metrics.sync()
        self.update({"global_step": global_step}, urgent=False)
        return self._metrics.rows

    def close(self, status: str, error: str | None) -> None:
        self.update({"status": status, "error": error})
        if self._board:
            self._board.close()
        write_report(self.folder, self._summary, self._metrics.read(), self.review)

    def result(self) -> dict[str, float]:
        """The test's metrics; without a test, the monitored one, or else all of them."""
        metrics: dict[str, float] = self._summary["metrics"]
        monitor = self._config.values["run"]["monitor"]
        names = [monitor] if monitor in metrics else metrics
        return self._tested or {name: metrics[name] for name in names if name != "epoch"}
