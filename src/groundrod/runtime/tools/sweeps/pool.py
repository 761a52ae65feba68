"""Run trials side by side, within the machine's CPUs and GPUs."""

import os
import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from ...common.config.script_words import with_settings
from ...common.config.wandb_variables import OF_ONE_RUN
from ...common.errors import Refusal, UnknownConfig, UnknownKey
from ...common.planning.facts import GB, Facts, this_system
from ...common.planning.gpu_driver import gpus_for_trials
from ...common.planning.limits import free_memory, usable_cpus
from ...common.planning.request import Request
from ...common.planning.rules import make_plan
from ...common.project import short_path
from ...common.protocol.channel import CHANNEL_VARIABLE, Delivery, Server
from ...common.protocol.messages import MayGoOn
from ...common.protocol.outcome import Mailbox
from ...common.storage.run_folder import RunFolder
from ...supervisor.reports.sweep_results import short
from ...supervisor.reports.table import table
from ...supervisor.reports.versions import listed
from ...supervisor.runner import open_runner
from ...supervisor.screen import Screen
from ...supervisor.stop_signals import STOP_FILE_VARIABLE, StopSignals
from ...supervisor.supervisor import AsTrial, prepare_for_forks
from .changes import Changes
from .trial import DONE, Trial, train

# Mistakes that no choice of values can mend, so that every trial would fail.
SPOILS_ALL = (UnknownKey, UnknownConfig)
_SECONDS_TO_STOP = 13

Judge = Callable[[Trial], bool]  # whether a running trial may go on


@dataclass(frozen=True)
class _Running:
    trial: Trial
    process: BaseProcess
    mailbox: Mailbox
    cpus: int
    gpus: list[str]


class Pool:
    def __init__(self, folder: Path, jobs: int | None, of_a_script: bool) -> None:
        """A script's trials write the same files, so they take turns unless `jobs` is given."""
        self._folder, self._jobs = RunFolder(folder), jobs or (1 if of_a_script else None)
        self._screen, self._signals = Screen(), StopSignals()
        self._cpus = usable_cpus()
        self._free_gpus: list[str] = []
        self._running: list[_Running] = []
        self._inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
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
        self, trials: Iterator[Trial], count: int, changes: Changes, judge: Judge | None = None
    ) -> None:
        """Run up to `count` trials. Each is taken from `trials` only when it is next to start."""
        if not count:
            return
        self._free_gpus = gpus_for_trials()
        self._gpus, self._changes = len(self._free_gpus), changes
        fitting = max(1, min(self._cpus, free_memory() // (2 * GB)))
        self._most, self._judge = min(self._jobs or fitting, count), judge
        with open_runner() as runner, tempfile.TemporaryDirectory() as scratch:
            if runner.forks:
                prepare_for_forks()
            self._runner, self._stop_file = runner, Path(scratch, "stop")
            self._token = Server(self._inbox.put).token
            with self._signals.caught():
                self._serve(trials)

    def _serve(self, trials: Iterator[Trial]) -> None:
        waiting: Trial | None = None
        while not self._signals.insisted:
            while not (self.interrupted or self._edited) and len(self._running) < self._most:
                if not ((waiting := waiting or next(trials, None)) and self._start(waiting)):
                    break
                waiting = None
            if not self._running:
                return
            if self.interrupted:
                self._stop_file.touch()
            with suppress(queue.Empty):
                self._answer(self._inbox.get(timeout=0.02))
            for ended in [it for it in self._running if not it.process.is_alive()]:
                self._collect(ended)
        for running in self._running:
            running.trial.status = "interrupted"

    def _needs(self, trial: Trial) -> tuple[int, int]:
        """Return the CPUs and GPUs that are just enough: one GPU, unless it asks for more."""
        with suppress(Refusal, ValueError):  # the trial will say so itself
            if trial.config:
                request = Request.of(trial.config, in_memory=True)
                gpus = min(self._gpus, request.devices or 1)
                plan = make_plan(Facts(this_system(), self._cpus, gpus), request)
                cpus = plan.devices * ((request.threads or 1) + plan.num_workers)
                return min(self._cpus, cpus), gpus if plan.accelerator == "cuda" else 0
        return 1, 0

    def _start(self, trial: Trial) -> bool:
        """Start the trial, if there is room for it."""
        cpus, gpus = self._needs(trial)
        self._most = min(self._most, self._gpus) if gpus else self._most
        cpus = max(cpus, self._cpus // self._most)
        crowded = cpus + sum(it.cpus for it in self._running) > self._cpus
        if (crowded and not self._jobs) or gpus > len(self._free_gpus):
            return False
        self._edited += self._changes.before(trial)
        if self._edited:
            return False
        # A fork must not find the screen's thread in the middle of a write.
        if not self._screen.catch_up(lambda: bool(self.interrupted)):
            return False
        held, mailbox = [self._free_gpus.pop() for _ in range(gpus)], Mailbox()
        environment: dict[str, str | None] = dict.fromkeys(OF_ONE_RUN)
        environment |= {CHANNEL_VARIABLE: self._token, STOP_FILE_VARIABLE: str(self._stop_file)}
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(held)} if held else {}
        own = (f"run.dir={trial.folder.path}", "run.resume=auto", f"run.cpus={cpus}")
        terms = AsTrial(forked=self._runner.forks, judged=self._judge is not None)
        work = partial(train, trial, with_settings(trial.words, *own), terms)
        process = self._runner.start(work, trial.log, environment | mailbox.environment)
        self._running.append(_Running(trial, process, mailbox, cpus, held))
        trial.status = "running"
        settings = " ".join(f"{key}={short(value)}" for key, value in trial.settings.items())
        self.say(table([[f"{trial.name} started: {settings}"]]))
        return True

    def _answer(self, delivery: Delivery) -> None:
        question = delivery.message
        assert isinstance(question, MayGoOn)
        asking = [it.trial for it in self._running if it.trial.name == question.folder.name]
        delivery.answer(question, self._judge is None or all(map(self._judge, asking)))

    def _collect(self, ended: _Running) -> None:
        trial, code = ended.trial, ended.process.exitcode
        self._runner.end(ended.process)
        self._running.remove(ended)
        self._free_gpus += ended.gpus
        error, recorded = ended.mailbox.collect().error, trial.recorded_status()
        otherwise = "interrupted" if self.interrupted else "failed"
        trial.status = recorded if recorded in DONE else otherwise
        edited, note = self._changes.during(trial)
        if note:
            self._edited += edited
            self.say(table([[note]]))
            return
        line = f"{trial.name} {trial.status.replace('_', ' ')}"
        if trial.status == "failed":
            if isinstance(error, SPOILS_ALL):
                raise error
            first_line = str(error or f"exit status {code}.").partition("\n")[0]
            line += f": {first_line} See {short_path(trial.log)}"
        self.say(line)
