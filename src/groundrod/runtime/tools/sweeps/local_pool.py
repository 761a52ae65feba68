"""Run trials side by side, within the machine's CPUs and GPUs."""

import queue
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from ...common.config.wandb_variables import OF_ONE_RUN
from ...common.errors import Refusal
from ...common.planning.facts import GB, Facts, this_system
from ...common.planning.gpu_driver import gpus_for_trials
from ...common.planning.limits import free_memory, usable_cpus
from ...common.planning.request import Request
from ...common.planning.rules import make_plan
from ...common.protocol.channel import CHANNEL_VARIABLE, Delivery, Server, ask
from ...common.protocol.messages import MayGoOn
from ...common.protocol.outcome import Mailbox
from ...supervisor.runner import open_runner
from ...supervisor.stop_signals import STOP_FILE_VARIABLE
from ...supervisor.supervisor import AsTrial, prepare_for_forks
from .changes import Changes
from .halving import Judge, Rules
from .pool import Pool
from .trial import Trial, train


@dataclass(frozen=True)
class _Running:
    trial: Trial
    process: BaseProcess
    mailbox: Mailbox
    cpus: int
    gpus: list[str]


class LocalPool(Pool):
    def _run(
        self, trials: Iterator[Trial], count: int, changes: Changes, rules: Rules | None
    ) -> None:
        self._cpus, self._free_gpus = usable_cpus(), gpus_for_trials()
        self._running: list[_Running] = []
        # A SimpleQueue waits for ever if a signal is handled just as its timeout ends.
        self._inbox: queue.Queue[Delivery] = queue.Queue()
        self._gpus, self._changes = len(self._free_gpus), changes
        fitting = max(1, min(self._cpus, free_memory() // (2 * GB)))
        self._most, self._judge = min(self._jobs or fitting, count), Judge(rules) if rules else None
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
        terms = AsTrial(self._runner.forks, ask if self._judge else None)
        work = partial(train, trial, trial.command(f"run.cpus={cpus}"), terms)
        process = self._runner.start(work, trial.log, environment | mailbox.environment)
        self._running.append(_Running(trial, process, mailbox, cpus, held))
        trial.status = "running"
        self.say_started(trial, "started")
        return True

    def _answer(self, delivery: Delivery) -> None:
        question = delivery.message
        assert isinstance(question, MayGoOn)
        delivery.answer(question, self._judge is None or self._judge(question))

    def _collect(self, ended: _Running) -> None:
        trial, code = ended.trial, ended.process.exitcode
        self._runner.end(ended.process)
        self._running.remove(ended)
        self._free_gpus += ended.gpus
        self.ended(trial, self._changes, ended.mailbox.collect().error or f"exit status {code}.")
