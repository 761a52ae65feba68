"""When a run is over, and why: signals, errors and their deadlines."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

# Of several errors the earliest kind is shown. An echo is what a rank says when another has died.
_KINDS = ("refusal", "cause", "symptom", "echo")
_ECHOES = ("closed by peer", "reset by peer", "monitoredBarrier", "gloo/transport", "DistNetwork")
_SECONDS_FOR_OTHER_ERRORS = 1.5
_SECONDS_TO_REACH_A_SAVE = 10
_SECONDS_TO_STOP = 13
_SECONDS_TO_EXIT = 10


class Ending:
    def __init__(self) -> None:
        self.signal: int | None = None
        self.training: Literal["saved", "unsaved", "saving"] = "saved"
        self._signalled_at = self._over_at = self._deadline = float("inf")
        self._at_once = self._done = False
        self._errors: list[tuple[int, str]] = []

    @property
    def failed(self) -> bool:
        return bool(self._errors)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)]
        if (hangup := getattr(signal, "SIGHUP", None)) and signal.getsignal(
            hangup
        ) != signal.SIG_IGN:
            numbers.append(hangup)
        handlers = {number: signal.signal(number, self._note) for number in set(numbers)}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        number = signal.SIGINT if number == getattr(signal, "SIGBREAK", None) else number
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT:  # not SIGTERM, which make and SLURM pass on a second time
            self._at_once = True

    def _within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def fail(self, text: str, kind: str) -> None:
        kind = "echo" if kind == "cause" and any(echo in text for echo in _ECHOES) else kind
        if not self._done:
            self._errors.append((_KINDS.index(kind), text))
        self._within(_SECONDS_FOR_OTHER_ERRORS)

    def halt(self, terminated_rank: int | None) -> None:
        """The ranks have saved, and wait to be ended."""
        if terminated_rank is not None:
            self.fail(f"rank {terminated_rank} was sent SIGTERM. The run has saved.", "cause")
        self._within(0 if self.signal else _SECONDS_FOR_OTHER_ERRORS)

    def finish(self) -> None:
        self._done = True
        self._within(_SECONDS_TO_EXIT)

    def exited(self, why_if_early: str) -> None:
        self.fail(why_if_early, "symptom")
        self._within(0)

    def is_over(self) -> bool:
        now = self._over_at = time.monotonic()
        if self._at_once or now >= self._deadline:
            return True
        if self.signal is None or self.training == "saving":  # a save under way may finish
            return False
        return self.training == "saved" or now - self._signalled_at > _SECONDS_TO_REACH_A_SAVE

    def out_of_time(self) -> bool:
        """Whether to stop waiting for W&B."""
        now = time.monotonic()
        late = now - self._signalled_at > _SECONDS_TO_STOP
        return (self._at_once or late) and now - self._over_at > 1

    def verdict(self, opened: bool) -> tuple[str, int, str | None]:
        """The status, the exit code, and the error to show."""
        kind, text = min(self._errors, key=lambda error: error[0], default=(None, None))
        refused = kind == _KINDS.index("refusal")
        if self._done and text is None:
            return "finished", 0, None
        if self.signal:
            return "interrupted", 128 + self.signal, text if refused else None
        if text is None:  # the stop was asked of another node's supervisor
            return "interrupted", 128 + signal.SIGTERM, None
        return "failed", 2 if refused and not opened else 1, text
