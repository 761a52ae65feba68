"""What is kept of a run: its folder's files and its W&B run, written together."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..errors import Refusal
from ..planning.plan import Plan
from .folder import MetricsFile, RunFolder

if TYPE_CHECKING:
    from .tracking import Tracker

_SECONDS_BETWEEN_SUMMARIES = 5


class Record:
    def __init__(
        self,
        folder: RunFolder,
        values: dict[str, Any],
        plan: Plan,
        tracker: "Tracker",
        epochs_done: int | None = None,
    ) -> None:
        """`epochs_done` continues a run that has that many in its checkpoint."""
        self.folder = folder
        resumed = epochs_done is not None
        earlier = folder.read_summary() if resumed else {"global_step": 0, "metrics": {}}
        config = {**values, "plan": asdict(plan)}
        try:
            self.tracking = tracker.start(folder, config, earlier.get("wandb_id"))
        except Refusal:
            if not resumed:
                folder.discard()
            raise
        self._tracker = tracker
        self._monitor = values["run"]["monitor"]
        self._metrics = MetricsFile(folder, epochs_done or 0)
        self._summary: dict[str, Any] = earlier | {"status": "running"}
        self._summary["wandb_id"] = tracker.run_id or earlier.get("wandb_id")
        self._step = max(0, self._summary["global_step"] - 1)
        self._tested: dict[str, float] = {}
        self._written = 0.0
        self.testing = False
        self.folder.write_config(values)
        self.folder.write("plan.json", plan.to_json() + "\n")
        self.update({})

    def log(self, step: int | None, metrics: dict[str, float]) -> None:
        if self.testing:  # the test's Trainer counts from 0; its results belong at the run's end
            metrics.pop("epoch", None)
            self._tested |= metrics
        elif step is not None:
            self._step = step
        self._metrics.append(self._step, metrics)
        self._tracker.log(self._step, metrics)
        self.update({"metrics": self._summary["metrics"] | metrics}, urgent=False)

    def update(self, entries: dict[str, Any], urgent: bool = True) -> None:
        self._summary |= entries
        if urgent or time.monotonic() - self._written > _SECONDS_BETWEEN_SUMMARIES:
            self.folder.write_summary(self._summary)
            self._written = time.monotonic()

    def result(self) -> dict[str, float]:
        """The test's metrics; without a test, the monitored one, or else all of them."""
        metrics: dict[str, float] = self._summary["metrics"]
        names = [self._monitor] if self._monitor in metrics else metrics
        return self._tested or {name: metrics[name] for name in names if name != "epoch"}
