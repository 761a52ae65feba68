"""The process that owns a run: its folder, screen, W&B run, signals and exit code.

Lightning kills rank 0 when another rank dies, so no rank can be trusted with these. The
supervisor imports no torch. Each `_on_NAME` method handles one message from the ranks.
"""

import queue
import signal
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

from ..config.layers import Config
from ..planning.plan import Plan
from ..project import PACKAGE, python_module, shell_line, short_path
from .folder import RunFolder
from .job import Job
from .link import Message, Opened, Server
from .record import Record
from .screen import Position, Screen, format_metrics

_SECONDS_FOR_OTHER_ERRORS = 1.0
# What a rank says when the real error happened in another.
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "monitoredBarrier")


class Supervisor:
    def __init__(self, config: Config, resumed: RunFolder | None = None) -> None:
        self._config = config
        self._resumed = resumed
        self._inbox: queue.Queue[Message] = queue.Queue()
        self._screen = Screen()
        self._record: Record | None = None
        self._opened: Opened | None = None
        self._errors: list[tuple[str, bool]] = []
        self._signal: int | None = None
        self._exit_status: int | None = None
        self._done = False
        self._deadline = float("inf")

    def run(self) -> int:
        handlers = {s: signal.signal(s, self._note_signal) for s in (signal.SIGINT, signal.SIGTERM)}
        trainer = self._config.values["trainer"]
        cpu_only = isinstance(trainer, dict) and trainer.get("accelerator") == "cpu"
        job = Job(Server(self._inbox).token, self._inbox, cpu_only)
        try:
            from .tracking import Tracker  # imports wandb while the job imports torch

            self._tracker = Tracker(self._config.values["wandb"])
            self._screen.secrets.append(self._tracker.api_key)
            while not self._signal and time.monotonic() < self._deadline:
                with suppress(queue.Empty):
                    self._handle(self._inbox.get(timeout=0.1))
        except OSError as error:
            self._errors.append((f"can't record the run: {error}", False))
        finally:
            job.kill()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        while not self._inbox.empty():
            message = self._inbox.get()
            if message.name == "metrics" or (message.name == "output" and not self._signal):
                self._handle(message)
        return self._conclude()

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number

    def _handle(self, message: Message) -> None:
        answer = getattr(self, f"_on_{message.name}")(*message.arguments)
        if message.reply:
            with suppress(OSError):
                message.reply(answer)

    def _on_config(self) -> Config:
        return self._config

    def _on_open(self, values: dict[str, Any], plan: Plan, epochs_done: int | None) -> Opened:
        if self._opened is None:
            folder = self._resumed or RunFolder.create(values["run"]["dir"], self._config.path.stem)
            self._record = record = Record(folder, values, plan, self._tracker, epochs_done)
            self._screen.keep_in(record.folder.log)
            self._screen.say(plan.describe())
            self._screen.say(f"run: {short_path(record.folder.path)}\n{record.tracking}")
            self._opened = Opened(record.folder.path, *self._tracker.for_ranks())
        return self._opened

    def _on_rank(self, rank: int, pid: int) -> None:
        """Connecting is what matters: from now on the rank ends if the supervisor does."""

    def _on_output(self, text: str, stream: TextIO) -> None:
        self._screen.write(text, stream)

    def _on_position(self, position: Position) -> None:
        self._screen.show(position)

    def _on_step(self, global_step: int) -> None:
        assert self._record
        self._record.update({"global_step": global_step}, urgent=False)

    def _on_testing(self) -> None:
        assert self._record
        self._record.testing = True

    def _on_metrics(self, step: int | None, metrics: dict[str, float]) -> None:
        assert self._record
        self._record.log(step, metrics)

    def _on_summary(self, entries: dict[str, Any]) -> None:
        assert self._record
        self._record.update(entries)

    def _on_error(self, text: str, is_refusal: bool) -> None:
        self._errors.append((text, is_refusal))
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_FOR_OTHER_ERRORS)

    def _on_done(self) -> None:
        self._done = True

    def _on_exited(self, status: int) -> None:
        self._exit_status = status
        self._deadline = 0

    def _conclude(self) -> int:
        status, code = "finished", 0
        if self._signal:
            status, code = "interrupted", 128 + self._signal
        elif self._errors or not self._done:
            text, is_refusal = self._first_real_error()
            self._screen.say(f"error: {text}", sys.stderr)
            status, code = "failed", 2 if is_refusal and not self._record else 1
        if record := self._record:
            record.update({"status": status})
            if tracking := self._tracker.finish(code, record.folder.chosen_checkpoint()):
                self._screen.say(tracking)
            self._screen.say(f"{status}: {format_metrics(record.result())}".rstrip(": "))
            where = short_path(record.folder.path)
            if code and record.folder.last_checkpoint.exists():
                command = shell_line([*python_module(PACKAGE), "resume", where])
                self._screen.say(f"to continue from the last finished epoch: {command}")
            self._screen.say(f"run: {where}")
        return code

    def _first_real_error(self) -> tuple[str, bool]:
        if not self._errors:
            hint = " The system may have run out of memory." if self._exit_status == -9 else ""
            return f"training ended early, with exit status {self._exit_status}.{hint}", False
        return min(self._errors, key=lambda e: (not e[1], any(echo in e[0] for echo in _ECHOES)))
