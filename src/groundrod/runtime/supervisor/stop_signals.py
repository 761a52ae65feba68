"""The signals that ask a command to stop: Ctrl-C, SIGTERM and a closed terminal.

On Windows a program can send no such signal to one child, so a file stands in for SIGTERM.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ..common.project import PACKAGE

STOP_FILE_VARIABLE = f"{PACKAGE.upper()}_STOP_FILE"  # the command stops once this path exists
_BREAK: int | None = getattr(signal, "SIGBREAK", None)  # Windows only
_HANGUP: int | None = getattr(signal, "SIGHUP", None)  # not on Windows


class StopSignals:
    def __init__(self) -> None:
        self.first: int | None = None
        self.first_at = float("inf")
        self.insisted = False  # by a further Ctrl-C

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Within the block, note the signals instead of dying of them."""
        over = threading.Event()
        if path := os.environ.pop(STOP_FILE_VARIABLE, None):
            threading.Thread(target=self._watch, args=(Path(path), over), daemon=True).start()
        try:
            with _handled_by(self._note):
                yield
        finally:
            over.set()

    def _watch(self, stop_file: Path, over: threading.Event) -> None:
        while not over.wait(0.1):
            if stop_file.exists():
                self._note(signal.SIGTERM, None)

    def _note(self, number: int, frame: object) -> None:
        number = signal.SIGINT if number == _BREAK else number
        if self.first is None:
            self.first, self.first_at = number, time.monotonic()
        elif number == signal.SIGINT:  # not SIGTERM, which make and SLURM pass on a second time
            self.insisted = True


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def raising_on_a_signal() -> AbstractContextManager[None]:
    """Within the block, a signal raises. Only a further Ctrl-C cuts the cleaning up short."""
    heard: list[int] = []

    def leave(number: int, frame: object) -> None:
        heard.append(number)
        if len(heard) == 1 or number == signal.SIGINT:
            raise Signalled(signal.SIGINT if number == _BREAK else number)

    return _handled_by(leave)


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM, *([_BREAK] if _BREAK else [])]
    if _HANGUP and signal.getsignal(_HANGUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(_HANGUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
