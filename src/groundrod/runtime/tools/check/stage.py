"""Hold takes, one at a time. Each is served as a run is, but nothing is recorded."""

import os
import pickle
import re
import shutil
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from ...adapter.compat.undone_writes import undo
from ...common import hash_seed
from ...common.collectives import mismatch
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.planning.cluster import RANK_VARIABLES
from ...common.planning.plan import PLAN_VARIABLE
from ...common.protocol import messages
from ...common.protocol.channel import CHANNEL_VARIABLE, Delivery
from ...common.protocol.messages import Blame, Crash
from ...supervisor.deadlock import DeadlockWatch
from ...supervisor.runner import Environment, Runner
from ...supervisor.service import Service
from .deadline import Deadline
from .performer import perform
from .scripts import ScriptContainment
from .take import Observed, Observer, Record, Take

_LAUNCHERS = re.compile("SLURM_|OMPI_|PMIX?_|MV2_|JSM_|TORCHELASTIC_|LOCAL_WORLD_SIZE")


class Stage:
    def __init__(self, runner: Runner, config: Config, scratch: Path, seconds: float) -> None:
        self.config, self.scratch, self.seconds = config, scratch, seconds
        self.regulars: list[Observer] = []  # that are in every take on the CPU
        self._runner, self._has_opened = runner, False
        if runner.forks:  # this process judges tensors, and a fork hangs once it has used OpenMP
            torch.set_num_threads(1)

    def hold(self, take: Take, alone: bool = False) -> Record:
        """`alone` leaves out the regulars."""
        if not alone:
            take = replace(take, observers=[*self.regulars, *take.observers])
        if self.config.script:
            containment = ScriptContainment(self.scratch, Path(str(self.config.run.dir)))
            take = replace(take, observers=[containment, *take.observers])
        ranks = range(1 if take.hogwild else take.ranks)  # Hogwild starts its own
        record = self.run(works := [partial(perform, take, rank) for rank in ranks], take)
        # Files stay from take to take, for a download's sake. But a script may refuse its folder.
        if self._has_opened and not (record.opened or record.hung) and undo(self.scratch):
            record = self.run(works, take)
        self._has_opened |= record.opened
        return record

    def run(self, works: Sequence[Callable[[], int]], take: Take) -> Record:
        """Run a function in each process, until all say that they have finished, or one fails."""
        folder = Path(str(self.config.run.dir))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        service = _TakeService(self.config, take, Deadline(self.seconds))
        environment = {**_environment(take, len(works)), CHANNEL_VARIABLE: service.token}
        trials = []
        try:
            for rank, work in enumerate(works):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if len(works) > 1 else {}
                trials.append(self._runner.start(work, self.scratch / "log", environment | own))
            return service.watch(trials)
        finally:
            for trial in trials:
                self._runner.end(trial)


def _environment(take: Take, processes: int) -> Environment:
    outer = [*filter(_LAUNCHERS.match, os.environ), *RANK_VARIABLES, PLAN_VARIABLE]
    environment: dict[str, str | None] = {**dict.fromkeys(outer), "WANDB_MODE": "disabled"}
    if not take.on_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    if take.hash_seed is not None:
        environment[hash_seed.VARIABLE] = str(take.hash_seed)
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment["WORLD_SIZE"] = str(processes)
    return environment


class _TakeService(Service):
    def __init__(self, config: Config, take: Take, deadline: Deadline) -> None:
        super().__init__(messages.Assignment(config, take.checkpoint), deadline)
        self._take, self._deadline, self._seen = take, deadline, Record()
        self._deadlock = DeadlockWatch(take.ranks) if take.ranks > 1 else None
        self._finished, self._trained = 0, False

    def watch(self, trials: list[BaseProcess]) -> Record:
        self._trials, seen = trials, self._seen
        for rank, trial in enumerate(trials):
            self._watchdog.hear(messages.Beat(rank, trial.pid or 0, began=0))
        self._serve()
        while not self._inbox.empty():
            self._handle(self._inbox.get())
        if failure := self._shutdown.nearest:
            seen.error, seen.crash = failure.error, failure.crash or _outline(failure.error)
            if isinstance(failure.error, Refusal) and not self._trained:
                seen.refusal = failure.error
        return seen

    def _on_stall(self, problem: str) -> None:
        self._seen.hung = (hang := self._deadline.hang) is not None
        if hang and len(places := self._deadline.waiting_places()) > 1 and all(places.values()):
            return self._on_deadlock(mismatch(places))
        for rank, trial in enumerate(self._trials):
            if (code := trial.exitcode) is not None:
                problem = f"rank {rank} ended early, with status {code}."
        return self._shutdown.fail(problem, Blame.SYMPTOM, crash=hang)

    def _on_deadlock(self, stuck: Refusal) -> None:
        self._seen.hung = True
        self._shutdown.explain(stuck)

    def _record(self, delivery: Delivery) -> None:
        """A process that has failed or finished gets no answer, and so waits to be ended."""
        match message := delivery.message:
            case Observed(pickled):
                self._seen.observed.append(pickle.loads(pickled))
            case messages.Warned():
                self._seen.warnings.append(message)
            case messages.OpenRun():
                folder, start = Path(str(message.config.run.dir)), self._assignment.checkpoint
                opened = messages.Opened(folder, start is not None, start, None, {}, False, {})
                self._seen.opened = True
                delivery.answer(message, replace(opened, fit=message.fit))
            case messages.Saving():
                delivery.answer(message, 0)
            case messages.TrainingStarted() | messages.TrainingEnded() | messages.FitReturned():
                self._trained = True
                delivery.answer(message, None)
            case messages.Debugging():
                delivery.answer(message, None)
            case messages.Failed() if message.blame <= Blame.CAUSE:
                self._shutdown.end_within(0)
            case messages.Finished():
                self._finished += 1
                if self._take.full_size or self._finished == len(self._trials):
                    self._shutdown.end_within(0)


def _outline(error: Refusal | str) -> Crash:
    """Describe a failure that was no exception, such as ranks that wait in different places."""
    if not isinstance(error, Refusal):
        return Crash(None, error, None, False)
    waits = re.search(r" is at (.+:\d+), in ", error.problem)
    return Crash(waits[1] if waits else None, error.problem, error.fix, False)
