"""Run the trials of a sweep or a repeat as jobs, which outlive the command that has sent them."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from ...common.config.wandb_variables import OF_ONE_RUN
from ...common.errors import Refusal
from ...common.project import command_line, short_path
from ..sweeps.changes import Changes
from ..sweeps.halving import Rules
from ..sweeps.pool import Pool
from ..sweeps.trial import Trial
from . import jobs
from .resources import Resources

SECONDS_BETWEEN_LOOKS, _MOST_JOBS = 5.0, 8


class JobPool(Pool):
    def _run(
        self, trials: Iterator[Trial], count: int, changes: Changes, rules: Rules | None
    ) -> None:
        self._changes, self._variables = changes, rules.for_a_job() if rules else {}
        self._sent: list[Trial] = []
        self._checked: set[str] = set()
        self._known = jobs.active()
        for name in OF_ONE_RUN:
            os.environ.pop(name, None)
        with self._signals.caught():
            while not self.interrupted:
                while not self._edited and len(self._sent) < (self._jobs or _MOST_JOBS):
                    if (trial := next(trials, None)) is None:
                        break
                    self._start(trial)
                if not self._sent:
                    return
                self._wait()
        if self._sent:
            cancel = command_line("cancel", short_path(self._folder.path))
            self.say(f"{len(self._sent)} job(s) go on. To end them: {cancel}")

    def _start(self, trial: Trial) -> None:
        if job := self._known.get(trial.folder.path):
            self.say(f"{trial.name} is job {job.number} already")
        elif edited := self._changes.before(trial):
            self._edited += edited
            return
        elif (job := self._send(trial)) is None:
            return
        trial.status = "running"
        self._sent.append(trial)

    def _send(self, trial: Trial) -> jobs.Job | None:
        try:
            resources = Resources(trial.config or trial.preview())
            if (
                shape := repr([resources.options(), resources.config.trainer])
            ) not in self._checked:
                resources.check()
                self._checked.add(shape)
        except Refusal as refusal:
            if not (self._checked or trial.config is None):  # no trial has passed yet
                raise
            trial.status = "failed"
            self.say(f"{trial.name} failed: {refusal.problem}")
            return None
        words, folder = ["train", *trial.command()], trial.folder.path
        job = jobs.send(words, resources.options(), folder, trial.log, self._variables)
        self.say_started(trial, f"is job {job.number}")
        return job

    def _wait(self) -> None:
        due = time.monotonic() + SECONDS_BETWEEN_LOOKS
        while time.monotonic() < due and not self.interrupted:
            time.sleep(0.05)
        try:
            self._known = jobs.active()
        except Refusal:  # SLURM's controller is busy or restarts, and its jobs go on
            return
        for trial in [it for it in self._sent if it.folder.path not in self._known]:
            self._sent.remove(trial)
            self.ended(trial, self._changes, _last_error(trial.log) or "its job has ended.")


def _last_error(log: Path) -> str | None:
    lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
    errors = [it.removeprefix("error: ") for it in lines if it.startswith("error: ")]
    return errors[-1] if errors else None
