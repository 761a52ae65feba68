"""The job of a run, in the command's own process, which answers its messages itself."""

import bdb
import multiprocessing
import os
import pdb
import shutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer

from ...adapter.compat import loop_events
from ...adapter.compat.strategies import on_each_loader
from ...adapter.compat.trainer import callbacks_of, set_callbacks
from ...adapter.compat.undone_writes import undo
from ...adapter.loaders.workers import with_workers
from ...adapter.settings import Settings
from ...adapter.supervised_trainer import SupervisedTrainer
from ...common import scratch
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.planning.cluster import RANK_VARIABLES
from ...common.planning.facts import Facts
from ...common.planning.plan import PLAN_VARIABLE, Plan
from ...common.planning.rules import make_plan
from ...common.project import short_path
from ...common.protocol import messages
from ...common.protocol.channel import answer_here
from ...common.storage.run_folder import RunFolder
from ...common.user_code import is_users_file
from ...entries.containment import ContainedFiles, contain_process, contain_savers, local_loggers
from ...entries.machine import gather_facts
from ...entries.planner import request_of
from ...entries.run import run_job
from ...entries.script.continuing import Continuing
from ...entries.variation import Variation
from ...parallel.rounds import Step
from ...version import VERSION
from .non_finite import NonFinite, NonFiniteWatch, is_near
from .route import Route

_LEFT_OUT = ("strategy", "max_time", "profiler")
_SECONDS_BETWEEN_LINES = 10


class Replay(Variation):
    tests = False

    def __init__(self, route: Route, config: Config, debug: bool) -> None:
        self.route, self.debug, self._config, self._pid = route, debug, config, os.getpid()
        self._scratch = Path(tempfile.mkdtemp(prefix="replay-"))
        self._stand_in = self._scratch / "run"  # for the run's folder
        self._at_last_fit = self.stepped = False

    def run(self) -> NoReturn:
        for name in (*RANK_VARIABLES, PLAN_VARIABLE):
            os.environ.pop(name, None)
        os.environ["WANDB_MODE"] = "disabled"
        if self._config.trainer.get("accelerator") == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            signal.signal(number, lambda number, _: self.end(128 + number))
        answer_here(self._answer)
        try:
            contain_process(self._scratch)
            self.end(run_job(self))
        except KeyboardInterrupt:
            self.end(130)
        except SystemExit as ending:
            self.end(1, f"error: the task called sys.exit({ending}).")

    def end(self, code: int, words: str | None = None) -> NoReturn:
        """Leave from wherever the job is, so that the rest of a script never runs."""
        try:
            if words:
                print(words, file=sys.stderr if code else sys.stdout)
            sys.stdout.flush()
        finally:
            if os.getpid() == self._pid:  # else it is a fork, which has the same handlers
                _end_workers()
                undo(self._scratch)
                scratch.remove([*map(str, self._scratch.glob("*/")), *scratch.own_folders()])
                if not any(self._scratch.iterdir()):  # or it holds a batch
                    self._scratch.rmdir()
            os._exit(code)

    # In place of the supervisor

    def _answer(self, message: Any) -> Any:
        match message:
            case messages.GetAssignment():
                route = self.route
                return messages.Assignment(self._config, route.checkpoint, route.summary.script)
            case messages.OpenRun():
                return self._open(message)
            case messages.Saving():
                return 0
            case messages.Failed():
                self._fail(message, sys.exception())
            case messages.FitReturned() | messages.Finished() if self._at_last_fit:
                self.after_training()
            case messages.Finished():
                self.end(2, "error: the script has ended before the fit that the run came to.")
        return None

    def _open(self, request: messages.OpenRun) -> messages.Opened:
        """A script passes its earlier fits by their last checkpoints, as it does in a resume."""
        route, number = self.route, request.fit.number if request.fit else 1
        fits = route.summary.script.fits if route.summary.script else []
        real, own = RunFolder(route.folder.path, number), RunFolder(self._stand_in, number)
        self._at_last_fit = number >= len(fits)
        own.checkpoints.mkdir(parents=True, exist_ok=True)
        if real.random.exists():
            shutil.copyfile(real.random, own.random)
        if self._at_last_fit:
            start, over = route.checkpoint, False
            self._announce(request)
        else:
            for path in real.checkpoints.glob("*.ckpt"):  # the script may go on to read them
                shutil.copyfile(path, own.checkpoints / path.name)
            start = own.last_checkpoint if own.last_checkpoint.exists() else None
            over = fits[number - 1].returned
        opened = messages.Opened(
            own.path, True, start, None, {}, False, {}, False, over, request.fit
        )
        return replace(opened, had_mesh=route.summary.had_mesh)

    def _announce(self, request: messages.OpenRun) -> None:
        route, here = self.route, request.plan.accelerator
        start = route.checkpoint.name if route.checkpoint else "the start"
        print(f"replaying step {route.step} of {short_path(route.folder.path)}, from {start}")
        differences = {
            f"the run used {route.plan.accelerator}, not {here}": here != route.plan.accelerator,
            "the run compiled this step": self._config.run.compile,
            "the run had another version of the runtime": route.summary.runtime_version != VERSION,
        }
        for cause in (cause for cause, holds in differences.items() if holds):
            print(f"note: {cause}, so rounding and random numbers may differ.")

    def _fail(self, failed: messages.Failed, error: BaseException | None) -> NoReturn:
        if isinstance(error, bdb.BdbQuit):
            self.end(1)
        print(f"error: {failed.error}", file=sys.stderr)
        if isinstance(error, Refusal) and not self.stepped:
            self.end(2)
        if isinstance(error, SystemExit):  # as Hydra ends after an error
            error = error.__context__
        if self.debug and error:
            trace = (error.trace if isinstance(error, NonFinite) else None) or error.__traceback__
            own = [is_users_file(it.filename) for it in traceback.extract_tb(trace)][::-1]
            debugger = pdb.Pdb()
            debugger.rcLines += [f"up {own.index(True)}"] if any(own) and not own[0] else []
            debugger.reset()
            debugger.interaction(None, trace)
        self.end(1)

    def after_training(self) -> NoReturn:
        """A run may have failed in the hooks that follow its last step."""
        if self.route.step == self.route.summary.failed_step:
            self.end(0, "training has ended, and nothing was raised.")
        self.end(2, f"error: training ends before step {self.route.step}.")

    # The departures from a run

    def plan(self, config: Config, facts: Facts | None = None) -> Plan:
        facts, then = replace(facts or gather_facts(), cluster=None), self.route.plan
        request = request_of(self.adapt(config))
        if not config.origins.on_command_line("trainer.accelerator"):
            request = replace(request, accelerator="cpu" if then.accelerator == "cpu" else "auto")
        request = replace(request, strategy="single", devices=1, gpu_ids=None, num_nodes=1)
        plan = make_plan(facts, replace(request, threads=min(then.threads, facts.cpus)))
        return replace(plan, num_workers=then.num_workers)  # a stream's batches depend on them

    def adapt(self, config: Config) -> Config:
        given = {name: it for name, it in config.trainer.items() if name not in _LEFT_OUT}
        given["default_root_dir"], logger = str(self._stand_in), given.get("logger")
        if logger:
            given["logger"] = local_loggers(logger, str(self._stand_in)) if config.script else True
        unsaved = dict.fromkeys(("checkpoint_every", "checkpoint_steps"))
        run = config.run.model_copy(update={"workers": "keep", **unsaved})
        return replace(config, trainer=given, run=run)

    def after_building(self, config: Config, sent: dict[str, Any]) -> None:
        self._accumulate = config.trainer.get("accumulate_grad_batches", 1)

    def settings(self, settings: Settings) -> Settings:
        """From the start, one process must take the steps that the run's ranks took."""
        route, ranks = self.route, self.route.plan.ranks
        if route.checkpoint or not self._at_last_fit:
            return settings
        by_default = Step(ranks * self._accumulate, ranks, self._accumulate)
        return replace(settings, step=Step(**route.shape) if route.shape else by_default)

    def files(self, folder: RunFolder) -> ContainedFiles:
        return ContainedFiles(folder)

    def after_attaching(self, trainer: Trainer) -> None:
        if not self._at_last_fit:
            return
        assert isinstance(trainer, SupervisedTrainer)
        trainer.sends_errors = True  # or a script's handlers would run
        Continuing(trainer, over=False)
        strict = self._config.run.checks == "stop"
        watch = NonFiniteWatch(self.route.step, strict, self._scratch)
        # The watch sees a loss before the safeguards do, and the guide a loader before the others.
        set_callbacks(trainer, [watch, *callbacks_of(trainer), _Guide(self)])


class _Guide(Callback, loop_events.LoopListener):
    """Leads the fit through the step, and no further."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._step = replay, replay.route.step
        self._breaks, self._said_at = replay.debug and replay.route.named, time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)
        on_each_loader(trainer.strategy, lambda loader: with_workers(loader, 0))
        contain_savers(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._step:
            raise Refusal(f"the fit begins at step {trainer.global_step}, after step {self._step}.")
        counted = (
            pl_module.automatic_optimization and self._replay.route.summary.failed_step is None
        )
        steady = not vars(trainer)["reload_dataloaders_every_n_epochs"]
        if counted and steady and 0 <= (steps := trainer.estimated_stepping_batches) <= self._step:
            raise Refusal(f"the run has no step {self._step}. Its last would be step {steps - 1}.")

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._replay.stepped = True
        if self._breaks and is_near(trainer, self._step):
            self._breaks = False
            sys.setprofile(_break_in_training_step)

    def after_batch(self) -> None:
        if (done := self._trainer.global_step) > self._step:
            self._replay.end(0, f"step {self._step} raised nothing.")
        if time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            print(f"at step {done}", flush=True)

    def after_train_end(self) -> None:
        self._replay.after_training()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._replay.end(130)


def _end_workers() -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise an error
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()


def _break_in_training_step(frame: FrameType, event: str, argument: object) -> None:
    entered = event == "call" and frame.f_code.co_name == "training_step"
    if entered and isinstance(frame.f_locals.get("self"), LightningModule):
        sys.setprofile(None)
        pdb.Pdb().set_trace(frame)
