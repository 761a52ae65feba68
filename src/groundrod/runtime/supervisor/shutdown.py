"""When a run is over, and why: signals, errors and their deadlines."""

import math
import signal
import time
from dataclasses import dataclass
from typing import Literal

from ..common.errors import Refusal
from ..common.protocol.messages import Blame, Crash, Failed
from ..common.storage.summary import Status
from .stop_signals import StopSignals

_SECONDS_FOR_OTHER_ERRORS = 1.5
_SECONDS_TO_REACH_A_SAVE = 10
_SECONDS_TO_STOP = 13
_SECONDS_TO_EXIT = 10
_SECONDS_TO_WRITE_AFTER_AN_ERROR = 60


@dataclass(frozen=True)
class Verdict:
    status: Status
    exit_code: int
    error: Refusal | str | None = None


class Shutdown:
    def __init__(self) -> None:
        self.signals = StopSignals()
        self.training: Literal["saved", "unsaved", "saving"] = "saved"
        self.writes = 0  # that are under way in the background
        self._over_at = self._deadline = float("inf")
        self.early = False  # a sweep has stopped the run
        self._finished = False
        self._failures: list[Failed] = []

    @property
    def requested(self) -> bool:
        return self.signals.first is not None

    @property
    def failed(self) -> bool:
        return bool(self._failures)

    @property
    def nearest(self) -> Failed | None:
        """The failure that is nearest to the cause."""
        return min(self._failures, key=lambda failure: failure.blame, default=None)

    @property
    def failed_step(self) -> int | None:
        """The earliest step that the nearest failures name. A NaN spreads from rank to rank."""
        known = [(it.blame, it.crash.step) for it in self._failures if it.crash]
        return min((it for it in known if it[1] is not None), default=(None, None))[1]

    def end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def fail(
        self, error: Refusal | str, blame: Blame, exit_code: int = 1, crash: Crash | None = None
    ) -> None:
        """Note an error, and wait a moment for one that is nearer to the cause."""
        if not self._finished:
            self._failures.append(Failed(error, blame, crash, exit_code))
        self.end_within(_SECONDS_FOR_OTHER_ERRORS)

    def explain(self, refusal: Refusal) -> None:
        """Fail with an error that tells more than all so far, such as one with a further rank."""
        self.fail(refusal, Blame.REFUSAL)
        self._failures.sort(key=lambda failure: failure.error is not refusal)

    def halt(self, terminated_rank: int | None) -> None:
        """Note that the ranks have saved, and wait to be ended."""
        if terminated_rank is not None:
            self.fail(f"rank {terminated_rank} was sent SIGTERM. The run has saved.", Blame.CAUSE)
        self.end_within(0 if self.requested or self.early else _SECONDS_FOR_OTHER_ERRORS)

    def finish(self, patiently: bool = False) -> None:
        """A script is waited for, since its threads and exit handlers may have work left."""
        self._finished = True
        self.end_within(math.inf if patiently else _SECONDS_TO_EXIT)

    def exited(self, why_if_early: str) -> None:
        self.fail(why_if_early, Blame.SYMPTOM)
        self.end_within(0)

    def is_over(self) -> bool:
        now = self._over_at = time.monotonic()
        patience = _SECONDS_TO_WRITE_AFTER_AN_ERROR if self.writes else 0
        if self.signals.insisted or now >= self._deadline + patience:
            return True
        if not self.requested or self.training == "saving" or self.writes:  # a save may finish
            return False
        return self.training == "saved" or now - self.signals.first_at > _SECONDS_TO_REACH_A_SAVE

    def out_of_time(self) -> bool:
        """Tell whether to stop waiting for W&B or for the screen."""
        now = time.monotonic()
        late = now - self.signals.first_at > _SECONDS_TO_STOP
        return (self.signals.insisted or late) and now - self._over_at > 1

    def verdict(self, opened: bool) -> Verdict:
        nearest = self.nearest
        error = nearest.error if nearest else None
        refused = isinstance(error, Refusal)
        if self._finished and error is None:
            return Verdict("finished", 0)
        if self.early and error is None:
            return Verdict("stopped_early", 0)
        if self.signals.first:
            return Verdict("interrupted", 128 + self.signals.first, error if refused else None)
        if nearest is None:  # the stop was asked of another node's supervisor
            return Verdict("interrupted", 128 + signal.SIGTERM)
        return Verdict("failed", 2 if refused and not opened else nearest.exit_code, error)
