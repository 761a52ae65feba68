"""Everything a run prints goes through here, to the screen and to train.log."""

import atexit
import os
import re
import shutil
import sys
import time
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from ..common.config.secrets import masked
from ..common.errors import Refusal
from ..common.protocol.messages import EpochProgress
from .screen import Screen

_SECONDS_BETWEEN_LINES = 30
_LONG_LINE = 4000


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name}={value:.0f}" if abs(value) >= 1000 else f"{name}={value:.4g}"
        for name, value in metrics.items()
    )


def _described(progress: EpochProgress) -> str:
    done, total, seconds = progress.done, progress.total, progress.seconds
    count = f"{done}/{total}" if total else done
    if (first := progress.first_step) is None:
        return f"{progress.title}: {count} batches in {seconds:.1f}s"
    line = f"step {count}: {seconds:.1f}s"
    if total and first < done < total:
        line += f", {tqdm.format_interval(seconds * (total - done) / (done - first))} left"
    return line


@cache
def _restore_the_terminal_at_exit() -> None:
    if sys.platform != "win32" and os.isatty(0):
        import termios

        atexit.register(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))


class Console:
    def __init__(self, secrets: list[str]) -> None:
        self.secrets = secrets
        self.screen = Screen()
        self._held: dict[TextIO, str] = {}
        self._begun: dict[TextIO, str] = {}  # each stream's line so far
        self.best_effort = False  # at the end, a full disk must not hide the reason for it
        self._early: list[str] = []  # printed before there was a folder
        self._log: Path | None = None
        self._bar_width = 0
        self._mid_line = False
        self._last_line = time.monotonic()
        self._last_finished = 0.0
        self._step_said: int | None = None
        self._skipped: str | None = None  # the latest epoch's line, if it came too soon

    def keep_in(self, log: Path) -> None:
        self._log = log
        self._last_line = time.monotonic()
        self._keep("".join(self._early))

    def say(self, line: str, stream: TextIO | None = None) -> None:
        skipped, self._skipped = self._skipped, None
        if skipped:  # or the run would seem to have ended an epoch early
            self.say(skipped)
        self.write("\n" * self._mid_line + line + "\n", stream or sys.stdout)

    def masked(self, error: Refusal | str) -> Refusal | str:
        """Return the same error without the secrets in it."""
        if isinstance(error, str):
            return self._without_secrets(error)
        fix = error.fix and self._without_secrets(error.fix)
        return type(error)(self._without_secrets(error.problem), fix)

    def _without_secrets(self, text: str) -> str:
        return masked(text, self.secrets)

    def write(self, text: str, stream: TextIO) -> None:
        text, begun = self._held.pop(stream, "") + text, self._begun.get(stream, "")
        if held := self._unfinished(text):
            text, self._held[stream] = text[:-held], text[-held:]
        self._begun[stream] = re.split("[\r\n]", (begun + text)[-_LONG_LINE:])[-1]
        text = masked(text, self.secrets, begun)
        self._draw("")
        self._mid_line = not text.endswith("\n")
        self.screen.write(text, stream)
        with suppress(OSError) if self.best_effort else nullcontext():
            self._keep(text)

    def _unfinished(self, text: str) -> int:
        """Return the length of what may be the start of a secret, whose rest is still to come."""
        if text.endswith("\n"):
            return 0
        line = len(text) - 1 - max(map(text.rfind, "\r\n"))
        if line < _LONG_LINE < len(text):  # so much comes at once when a pipe was full, and cut it
            return line
        last = text[-max(map(len, self.secrets), default=1) :]
        whole = [it for it in self.secrets if last.endswith(it)]
        ends = (n for it in self.secrets for n in range(1, len(it)) if last.endswith(it[:n]))
        held = max(ends, default=0)
        return max([held, *map(len, whole)]) if held else 0

    def show(self, progress: EpochProgress) -> None:
        """Print a line at an epoch's end, at most one a second, and show progress in between.

        A terminal gets a bar. Anything else gets a line every thirty seconds.
        """
        metrics = format_metrics(progress.metrics)
        now = time.monotonic()
        overdue = now - self._last_line > _SECONDS_BETWEEN_LINES
        first = progress.first_step
        if progress.finished and progress.done in (0, self._step_said):
            return
        self._step_said = progress.done if progress.finished and first is not None else None
        line = f"{_described(progress)}  {metrics}".rstrip()
        if progress.finished and now - self._last_finished < 1:
            self._skipped = line
        elif progress.finished or (overdue and not sys.stdout.isatty()):
            self._skipped = None
            self.say(line)
            self._last_line = now
            if progress.finished:
                self._last_finished = now
        elif sys.stdout.isatty() and not self._mid_line and not self.screen.is_behind:
            width = shutil.get_terminal_size().columns - 1
            bar = tqdm.format_meter(
                progress.done,
                progress.total or 0,
                progress.seconds,
                ncols=width,
                prefix=progress.title if first is None else "step",
                unit="it" if first is None else "step",
                initial=first or 0,
                ascii=" =",
                postfix=metrics,
            )
            self._draw(bar[:width])

    def make_way(self) -> None:
        """A debugger writes to the terminal itself. If it is killed, it leaves that in its mode."""
        self._draw("")
        soon = time.monotonic() + 1
        self.screen.catch_up(lambda: time.monotonic() > soon)
        _restore_the_terminal_at_exit()

    def _draw(self, bar: str) -> None:
        if bar or self._bar_width:
            line = "\r" + bar.ljust(self._bar_width) + ("" if bar else "\r")
            self.screen.write(line.encode("ascii", "replace"), sys.stdout)
            self._bar_width = len(bar)

    def _keep(self, text: str) -> None:
        if self._log is None:
            self._early.append(text)
            return
        with self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
