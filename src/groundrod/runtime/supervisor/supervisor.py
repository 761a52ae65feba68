"""The process that owns a run: its folder, console, W&B run, signals and exit code.

Lightning kills rank 0 when another rank dies, so no rank can be trusted with these. Under torchrun
or srun each rank has a supervisor, and only rank 0's records anything.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..common import hash_seed, scratch
from ..common.config.config import Config
from ..common.errors import Refusal
from ..common.packages import installed
from ..common.planning.cluster import find_cluster
from ..common.planning.plan import Plan
from ..common.project import short_path
from ..common.protocol import messages
from ..common.protocol.channel import Delivery
from ..common.protocol.messages import Blame
from ..common.storage.changes import note_of_changes, saved_code
from ..common.storage.media import Entry
from ..common.storage.stored_run import run_that_holds
from . import reaper
from .conclusion import conclude
from .console import Console
from .deadlock import DeadlockWatch
from .job import Exited, Job, Printed
from .kept_inputs import KeptInputs
from .others import Others
from .provenance import Launch
from .recorder import Recorder
from .remote_run import open_remote
from .reports.pages import compile_templates
from .select_run import select_run
from .service import Service
from .watchdog import Watchdog

_WORTH_KEEPING = (
    messages.MetricsLogged,
    messages.MediaLogged,
    messages.BestSaved,
    messages.Warned,
    messages.Bound,
)
_MOST_EVENTS = 1000  # then ranks that log faster than their rows are recorded must wait


@dataclass(frozen=True)
class AsTrial:
    """The terms of a run that is a trial."""

    forked: bool  # whether the job is a fork of the supervisor, which then has the libraries
    judge: Callable[[messages.MayGoOn], bool] | None  # if the sweep may stop it early


def prepare_for_forks() -> None:
    """Do once what each supervisor that is forked from this process would do anew."""
    from . import wandb_run  # noqa: F401

    installed()
    compile_templates()


class Supervisor(Service):
    def __init__(
        self,
        config: Config,
        checkpoint: str | None = None,
        trial: AsTrial | None = None,
        others: Others | None = None,
    ) -> None:
        self._trial, self._cluster = trial, find_cluster()
        self._rank = self._cluster.rank if self._cluster else 0
        self._mirror = open_remote(config, self._cluster, others or Others())
        try:
            self._selection = select_run(config, self._cluster, checkpoint)
        except Refusal:
            self._close_mirror()
            raise
        assignment = messages.Assignment(config, self._selection.checkpoint, self._selection.script)
        super().__init__(assignment, Watchdog(config.run.stall_timeout), _MOST_EVENTS)
        self._others = others or self._others
        self._console = Console(config.secrets.spellings())
        self._warnings: list[str] = []
        self._inputs = KeptInputs(self._console.secrets, saved_code(config))
        self._launcher = (self._cluster and self._cluster.owner) or None
        self._recorder: Recorder | None = None
        self._early_media: list[Entry] = []  # a script may use the finder before its fit
        self._opened: messages.Opened | None = None

    def run(self) -> int:
        """Start the job, serve it until the run is over, and return the exit code."""
        with self._shutdown.signals.caught(), reaper.watching("RUN") as mark:
            os.environ.update(mark)  # for W&B's service too
            seed = self._selection.hash_seed
            forked = self._trial is not None and self._trial.forked and seed == hash_seed.for_run()
            os.environ[hash_seed.VARIABLE] = str(seed)
            job = Job(self.token, self._inbox.put, self._cluster, self._config, forked)
            self._watchdog.hear(messages.Beat(self._rank, job.pid, began=0))
            try:
                self._connect_to_wandb()
                if self._rank == 0:  # while the job imports
                    self._name_changes()
                    self._launch = Launch.of(self._config, self._console.secrets)
                    self._wandb.git_settings = self._launch.for_wandb()
                self._serve()
            except Refusal as refusal:
                self._shutdown.fail(refusal, Blame.REFUSAL)
            except OSError as error:
                self._shutdown.fail(f"can't record the run: {error}", Blame.CAUSE)
            finally:
                job.kill()
            self._exchange()
            self._others.announce(self._shutdown.verdict(opened=self._opened is not None))
            scratch.remove(self._jobs_scratch - scratch.own_folders())  # a fork has ours too
            self._keep_last_words()
            code, wandb_is_done = conclude(
                self._shutdown,
                self._console,
                self._recorder,
                self._wandb,
                self._warnings,
                self._upload,
            )
            self._close_mirror()
            shown = self._console.screen.catch_up(self._shutdown.out_of_time)
            self._others.leave(lambda: self._shutdown.requested)
            if not (shown and wandb_is_done):
                scratch.remove_own()
                os._exit(code)  # Python would wait for either of them again
            return code

    def _between_events(self) -> None:
        while self._mirror and not self._mirror.news.empty():
            if isinstance(news := self._mirror.news.get(), Refusal):
                self._shutdown.fail(news, Blame.CAUSE)
            else:
                self._console.say(news, sys.stderr)

    def _upload(self) -> Refusal | None:
        say, patience = (
            partial(self._console.say, stream=sys.stderr),
            self._config.run.stall_timeout,
        )
        signals = self._shutdown.signals
        return (
            self._mirror.finish(lambda: signals.insisted, patience, say) if self._mirror else None
        )

    def _close_mirror(self) -> None:
        if self._mirror:
            self._mirror.close()

    def _name_changes(self) -> None:
        folder = self._selection.resumed
        if folder and (note := note_of_changes(folder, self._config, "resume")):
            self._console.say(note)

    def _connect_to_wandb(self) -> None:
        from .wandb_run import WandbRun  # imports wandb while the job imports torch

        settings = self._config.wandb
        if self._rank > 0:
            settings = settings.model_copy(update={"mode": "disabled"})
        sys.argv[1:] = self._config.secrets.in_arguments(sys.argv[1:])  # W&B records them
        self._wandb = WandbRun(settings)
        self._wandb.connect()
        self._console.secrets += filter(None, [self._wandb.api_key])

    def _on_deadlock(self, stuck: Refusal) -> None:
        if self._config.run.checks == "stop":
            self._shutdown.fail(stuck, Blame.CAUSE)
        else:
            self._warn(str(stuck))

    def _watch_for_deadlock(self, plan: Plan) -> None:
        if plan.ranks > 1 and self._config.run.checks != "off":
            self._deadlock = DeadlockWatch(plan.ranks)

    def _warn(self, text: str) -> None:
        if (text := str(self._console.masked(text))) not in self._warnings:
            self._warnings.append(text)
            self._console.say(f"warning: {text}", sys.stderr)
            if self._recorder:
                self._recorder.warn(text)

    def _keep_last_words(self) -> None:
        """Keep the metrics and the output that were on their way when the job was ended."""
        while not self._inbox.empty():
            event = self._inbox.get()
            shown = isinstance(event, Printed) and not self._shutdown.requested
            message = event.message if isinstance(event, Delivery) else None
            if shown or isinstance(message, _WORTH_KEEPING):
                with suppress(OSError):
                    self._record(event)

    def _record(self, event: Delivery | Printed | Exited) -> None:
        match event:
            case Printed(text, stream):
                self._console.write(text, stream)
            case Exited(status):
                trained = self._recorder and self._recorder.training_ended
                if self._config.script and trained and not status and not self._shutdown.failed:
                    self._shutdown.finish()  # by os._exit(0)
                death, early = self._watchdog.death(), f"the run ended early, with status {status}."
                if death or not (self._others.exist and self._shutdown.failed):  # they may know why
                    self._shutdown.exited(death or early)
            case Delivery(messages.Notice() as notice):
                self._note(notice)
            case Delivery():
                self._answer(event)

    def _note(self, notice: messages.Notice) -> None:
        match notice:
            case messages.Read():
                if self._rank == 0:
                    self._inputs.take(notice)
            case messages.Joined(address, plan, launchers):
                self._launcher = " ".join(dict.fromkeys(launchers)).strip() or None
                if self._recorder:
                    self._recorder.set_launcher(self._launcher)
                if address:
                    self._others.also_try(address)
                self._watch_for_deadlock(plan)
            case messages.Warned():
                self._warn(str(notice.problem))
            case messages.TaskDescribed():
                self._recording.describe_task(notice)
            case messages.Bound(reason):
                self._recording.note_bound(reason)
            case messages.EpochProgress():
                self._console.show(notice)
            case messages.MetricsLogged(step, metrics):
                self._recording.log(step, metrics)
            case messages.MediaLogged(entry):
                (self._recorder.show if self._recorder else self._early_media.append)(entry)
            case messages.BestSaved():
                self._recording.note_best(notice)
            case messages.Unsaved(rank, unsaved):
                if rank == self._rank:
                    self._shutdown.training = "unsaved" if unsaved else "saved"
            case messages.Writing(change):
                self._shutdown.writes += change
            case messages.Halted(rank, terminated):
                self._shutdown.halt(rank if terminated else None)
            case messages.TestStarted():
                self._recording.start_testing()
            case messages.Review():
                self._recording.review = notice
            case _:
                raise NotImplementedError(notice)

    def _answer(self, delivery: Delivery) -> None:
        match question := delivery.message:
            case messages.OpenRun():
                self._opened = self._opened or self._open(question)  # each ddp rank asks
                if self._opened and question.fit:
                    self._opened = self._begin_fit(self._opened, question.fit)
                if self._opened:
                    delivery.answer(question, self._opened)
            case messages.TrainingStarted() | messages.FitReturned():
                self._begin_recording()
                self._inputs.begin_training()
                self._recording.set_training_ended(isinstance(question, messages.FitReturned))
                if self._mirror:
                    self._mirror.begin()
                delivery.answer(question, None)
            case messages.Saving(rank, step):
                if rank == self._rank:
                    self._shutdown.training = "saving"
                delivery.answer(question, self._recording.secure(step) if rank == 0 else 0)
            case messages.MayGoOn():
                judge = self._trial.judge if self._trial else None
                self._shutdown.early = self._shutdown.early or not (judge and judge(question))
                delivery.answer(question, not self._shutdown.early)
            case messages.Debugging():
                self._console.make_way()
                delivery.answer(question, None)
            case messages.TrainingEnded(step, latest):
                self._recording.reach(step)
                self._recording.latest = latest
                delivery.answer(question, None)
            case messages.Failed() | messages.Mismatched():
                delivery.answer(question, None)
            case messages.Finished():
                self._shutdown.finish(patiently=bool(self._config.script))
                delivery.answer(question, None)
            case _:
                raise NotImplementedError(question)

    @property
    def _recording(self) -> Recorder:
        """The recorder, for the messages that only rank 0 of an open run sends."""
        assert self._recorder
        return self._recorder

    def _open(self, request: messages.OpenRun) -> messages.Opened | None:
        recorder = Recorder(self._selection, request, self._wandb, self._launch, self._inputs)
        if not recorder.read_metrics(request.rows, give_up=lambda: self._shutdown.requested):
            return None
        wandb_line, self._recorder = recorder.start_wandb(), recorder
        for entry in self._early_media:
            recorder.show(entry)
        folder, start = recorder.folder.path, self._selection.checkpoint
        resumed = self._selection.resumed is not None
        since = f", resumed from {start.name if start else 'the start'}" if resumed else ""
        if not resumed:
            self._begin_recording()
        self._watch_for_deadlock(request.plan)
        self._console.say(request.plan.describe(resumed and start is not None))
        self._console.say(f"run: {short_path(folder)}{since}\n{wandb_line}")
        if self._mirror:
            self._console.say(f"remote: {self._mirror.url}")
        for name in self._launch.with_secrets:
            self._console.say(f"note: {name} holds a secret, so the run's patch leaves it out.")
        if not resumed and (repeated := run_that_holds(self._config.source.path)):
            for difference in self._launch.differences(repeated):
                self._console.say(f"note: {difference}")
        progress = recorder.training_ended, recorder.last_values
        judged = self._trial is not None and self._trial.judge is not None
        opened = messages.Opened(
            folder, resumed, start, *self._wandb.for_ranks(), *progress, judged
        )
        opened = replace(opened, first_ranks=recorder.first_ranks, had_mesh=recorder.had_mesh)
        return replace(opened, supervisor=self._others.address)

    def _begin_fit(self, opened: messages.Opened, begun: messages.ScriptsFit) -> messages.Opened:
        if opened.fit and opened.fit.number == begun.number:  # a further rank asks
            return opened
        recorder, earlier = self._recording, self._selection.script
        fit = recorder.begin_fit(begun)
        start = (
            recorder.folder.last_checkpoint if recorder.repeating else self._selection.checkpoint
        )
        if not (earlier and begun.number <= len(earlier.fits) and start and start.exists()):
            start = None
        # The script keeps W&B in its process to itself, and its on_train_end may set weights.
        own: dict[str, object] = {"wandb_run": None, "environment": {}, "training_ended": False}
        over = recorder.repeating and fit.returned
        return replace(opened, **own, checkpoint=start, over=over, fit=begun)  # type: ignore[arg-type]

    def _begin_recording(self) -> None:
        if not self._recording.begun:
            self._recording.begin(self._launcher)
            self._console.keep_in(self._recording.folder.log)
