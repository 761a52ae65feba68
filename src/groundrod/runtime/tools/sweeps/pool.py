"""What running the trials of a folder comes to, on this machine or as jobs."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten

from ...common.config.config import Config
from ...common.errors import Refusal, UnknownConfig, UnknownKey
from ...common.project import short_path
from ...common.storage.run_folder import RunFolder
from ...supervisor.provenance import freeze_code
from ...supervisor.reports.sweep_results import short
from ...supervisor.reports.table import table
from ...supervisor.reports.versions import listed
from ...supervisor.screen import Screen
from ...supervisor.stop_signals import StopSignals
from .changes import Changes
from .halving import Rules
from .trial import DONE, Trial

# Mistakes that no choice of values can mend, so that every trial would fail.
SPOILS_ALL = (UnknownKey, UnknownConfig)
_SECONDS_TO_STOP = 13


class Pool:
    def __init__(self, folder: Path, jobs: int | None, of_a_script: bool) -> None:
        """A script's trials write the same files, so they take turns unless `jobs` is given."""
        self._folder, self._jobs = RunFolder(folder), jobs or (1 if of_a_script else None)
        self._screen, self._signals = Screen(), StopSignals()
        self._edited: list[str] = []  # once there is any, no further trial starts

    @property
    def interrupted(self) -> int | None:
        """The exit code, if a signal has stopped the trials."""
        return self._signals.first and 128 + self._signals.first

    @contextmanager
    def opened(self, command: str) -> Iterator[None]:
        """Make and lock the folder. At the end, wait until all that was said is shown."""
        try:
            self._folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            name = short_path(self._folder.path)
            problem = f"can't make the {command}'s folder {name}: {error.strerror}."
            raise Refusal(problem, "a working folder that you can write to") from None
        self._folder.lock()
        try:
            yield
            if self._edited:
                raise Refusal(
                    f"{listed(self._edited)} changed while the {command} ran. It has stopped, so "
                    "that old and new trials are not ranked together.",
                    "undoing the change and giving the same command again, or moving "
                    f"{short_path(self._folder.path)} away to train all trials anew. If trials "
                    "write that file themselves, give each its own, under ${run.dir}",
                )
            if self.interrupted:
                self.say(f"interrupted. The same command continues the {command}.")
        finally:
            late = self._signals.first_at + _SECONDS_TO_STOP
            if not self._screen.catch_up(lambda: time.monotonic() > late):
                os._exit(self.interrupted or 1)  # Python would wait for the screen again

    def say(self, line: str) -> None:
        self._screen.write(line + "\n", sys.stdout)

    def run(
        self,
        trials: Iterator[Trial],
        count: int,
        changes: Changes,
        sample: Config | None,
        rules: Rules | None = None,
    ) -> None:
        """Run up to `count` trials. Each is taken from `trials` only when it is next to start."""
        if count:
            freeze_code(sample)
            self._run(trials, count, changes, rules)

    def _run(
        self, trials: Iterator[Trial], count: int, changes: Changes, rules: Rules | None
    ) -> None:
        raise NotImplementedError

    def say_started(self, trial: Trial, how: str) -> None:
        settings = " ".join(f"{key}={short(value)}" for key, value in trial.settings.items())
        self.say(table([[f"{trial.name} {how}: {settings}"]]))

    def ended(self, trial: Trial, changes: Changes, error: Refusal | str) -> None:
        """`error` counts if the trial is not done."""
        recorded, otherwise = (
            trial.recorded_status(),
            "interrupted" if self.interrupted else "failed",
        )
        trial.status = recorded if recorded in DONE else otherwise
        edited, note = changes.during(trial)
        if note:
            self._edited += edited
            self.say(table([[note]]))
            return
        line = f"{trial.name} {trial.status.replace('_', ' ')}"
        if trial.status == "failed":
            if isinstance(error, SPOILS_ALL):
                raise error
            line += f": {_gist(str(error))} See {short_path(trial.log)}"
        self.say(line)


def _gist(error: str) -> str:
    """Return an error's first line, with the exception that ends its traceback."""
    before, found, frames = error.rpartition("Traceback (most recent call last):\n")
    raised = next((it for it in frames.splitlines() if it[:1].strip()), "") if found else ""
    first = (before or error).partition("\n")[0]
    return f"{first} {shorten(raised, 200)}." if raised else first
