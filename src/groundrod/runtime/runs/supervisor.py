"""The process that owns a run: its folder, screen, W&B run, signals and exit code.

Lightning kills rank 0 when another rank dies, so no rank can be trusted with these. The
supervisor imports no torch. Each `_on_NAME` method handles one message from the ranks. Under
torchrun or srun each rank has a supervisor, and only rank 0's keeps a record.
"""

import os
import queue
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from ..config.layers import Config
from ..errors import Refusal
from ..planning.cluster import find_cluster
from ..planning.plan import Plan
from ..project import FOLDER_NOTE_VARIABLE, PACKAGE, python_module, shell_line, short_path
from . import opening, reaper
from .ending import Ending
from .job import Job
from .link import Message, Opened, Server
from .record import Record
from .screen import Position, Screen, format_metrics
from .watchdog import Beat, Watchdog


class Supervisor:
    def __init__(self, config: Config, checkpoint: str | None = None) -> None:
        self._config = config
        self._cluster = find_cluster()
        self._rank = self._cluster.rank if self._cluster else 0
        self._opening = opening.choose(config, self._cluster, checkpoint)
        self._inbox: queue.Queue[Message] = queue.Queue()
        self._screen = Screen()
        self._watchdog = Watchdog(config.values["run"]["stall_timeout"])
        self._ending = Ending()
        self._record: Record | None = None
        self._opened: Opened | None = None

    def run(self) -> int:
        with self._ending.catching_signals(), reaper.watching("RUN") as mark:
            os.environ.update(mark)  # for W&B's service too
            job = Job(Server(self._inbox).token, self._inbox, self._config, self._cluster)
            self._watchdog.hear(Beat(self._rank, job.pid, began=0))
            try:
                self._watch()
            except Refusal as refusal:
                self._ending.fail(str(refusal), "refusal")
            except OSError as error:
                self._ending.fail(f"can't record the run: {error}", "cause")
            finally:
                job.kill()
            while not self._inbox.empty():
                message = self._inbox.get()
                shown = message.name == "output" and not self._ending.signal
                if shown or message.name == "metrics":
                    with suppress(OSError):
                        self._handle(message)
            return self._conclude()

    def _watch(self) -> None:
        from .tracking import Tracker  # imports wandb while the job imports torch

        settings = self._config.values["wandb"]
        self._tracker = Tracker(settings | {"mode": "disabled"} if self._rank else settings)
        self._tracker.connect()
        self._screen.secrets.append(self._tracker.api_key)
        while not self._ending.is_over():
            with suppress(queue.Empty):
                self._handle(self._inbox.get(timeout=0.1))
            if not self._ending.failed and (problem := self._watchdog.check()):
                self._ending.fail(problem, "symptom")

    def _handle(self, message: Message) -> None:
        answer = getattr(self, f"_on_{message.name}")(*message.arguments)
        if message.reply:
            with suppress(OSError):
                message.reply(answer)

    def _on_config(self) -> tuple[Config, Any]:
        return self._config, self._opening.checkpoint

    def _on_open(self, values: dict[str, Any], plan: Plan, rows: int) -> Opened:
        if self._opened is None:
            self._config.values = values
            record = Record(self._opening, self._config, plan, self._tracker, rows)
            self._record = record
            record.update({"launcher": self._cluster.owner or None if self._cluster else None})
            self._screen.keep_in(record.folder.log)
            if note := os.environ.get(FOLDER_NOTE_VARIABLE):
                Path(note).write_bytes(os.fsencode(record.folder.path))
            self._screen.say(plan.describe())
            start = self._opening.checkpoint
            since = f", resumed from {start.name if start else 'the start'}"
            where = short_path(record.folder.path) + (since if self._opening.resumed else "")
            self._screen.say(f"run: {where}\n{record.tracking}")
            self._opened = Opened(
                record.folder.path, bool(self._opening.resumed), start, *self._tracker.for_ranks()
            )
        return self._opened

    def _on_joined(self, opened: Opened) -> None:
        self._watchdog.shared = opened.folder / ".alive"

    def _on_beat(self, beat: Beat) -> tuple[bool, bool]:
        """Returns whether to stop, and whether to send a stack."""
        self._watchdog.hear(beat)
        return self._ending.signal is not None, self._watchdog.stalled_at is not None

    def _on_output(self, text: str, stream: TextIO) -> None:
        self._screen.write(text, stream)

    def _on_position(self, position: Position) -> None:
        self._screen.show(position)

    def _on_step(self, global_step: int) -> None:
        assert self._record
        self._record.update({"global_step": global_step}, urgent=False)

    def _on_unsaved(self, rank: int, unsaved: bool) -> None:
        if rank == self._rank:
            self._ending.training = "unsaved" if unsaved else "saved"

    def _on_saving(self, rank: int, global_step: int) -> int:
        """Returns the number of rows in metrics.csv, which are on the disk by then."""
        if rank == self._rank:
            self._ending.training = "saving"
        return self._record.secure(global_step) if self._record and rank == 0 else 0

    def _on_halted(self, rank: int, terminated: bool) -> None:
        self._ending.halt(rank if terminated else None)

    def _on_started(self) -> None:
        assert self._record
        self._record.write_settings()

    def _on_testing(self) -> None:
        assert self._record
        self._record.testing = True

    def _on_metrics(self, step: int | None, metrics: dict[str, float]) -> None:
        assert self._record
        self._record.log(step, metrics)

    def _on_summary(self, entries: dict[str, Any]) -> None:
        assert self._record
        self._record.update(entries)

    def _on_review(self, review: dict[str, Any]) -> None:
        assert self._record
        self._record.review = review

    def _on_error(self, text: str, is_refusal: bool) -> None:
        self._ending.fail(text, "refusal" if is_refusal else "cause")

    def _on_done(self) -> None:
        self._ending.finish()

    def _on_exited(self, status: int) -> None:
        self._ending.exited(self._watchdog.death() or f"the run ended early, with status {status}.")

    def _conclude(self) -> int:
        status, code, error = self._ending.verdict(opened=self._record is not None)
        self._screen.best_effort = True
        if error:
            self._screen.say(f"error: {error}", sys.stderr)
        if (record := self._record) is None:
            self._tracker.finish(code, None, self._ending.out_of_time)
            return code
        try:
            record.close(status, error and self._screen.without_secrets(error))
        except OSError as failure:
            self._screen.say(f"error: can't record the run's end: {failure}", sys.stderr)
            code = code or 1
        tracking, finished = self._tracker.finish(
            code, record.folder.chosen_checkpoint(), self._ending.out_of_time
        )
        if tracking:
            self._screen.say(tracking)
        self._screen.say(f"{status}: {format_metrics(record.result())}".rstrip(": "))
        where = short_path(record.folder.path)
        if status == "interrupted" or (code and record.folder.last_checkpoint.exists()):
            command = shell_line([*python_module(PACKAGE), "resume", where])
            self._screen.say(f"to continue: {command}")
        self._screen.say(f"run: {where}")
        if not finished:
            os._exit(code)  # W&B would wait for its server again at exit
        return code
