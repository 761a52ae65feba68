"""The signals that ask a command to stop: Ctrl-C, SIGTERM and a closed terminal."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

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
        numbers = [signal.SIGINT, signal.SIGTERM, *([_BREAK] if _BREAK else [])]
        if _HANGUP and signal.getsignal(_HANGUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(_HANGUP)
        handlers = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        number = signal.SIGINT if number == _BREAK else number
        if self.first is None:
            self.first, self.first_at = number, time.monotonic()
        elif number == signal.SIGINT:  # not SIGTERM, which make and SLURM pass on a second time
            self.insisted = True
