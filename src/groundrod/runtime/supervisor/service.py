"""Serve a job until it is over: its messages, failures and watchdogs."""

import queue
import time
from contextlib import suppress
from typing import Any

from ..common.collectives import mismatch
from ..common.errors import Refusal
from ..common.protocol import messages
from ..common.protocol.channel import Delivery, Server
from .deadlock import DeadlockWatch
from .others import Others, Standing
from .shutdown import Shutdown
from .watchdog import Watchdog


class Service:
    """A run's supervisor adds its records to this, and `check` and `tune` their observations."""

    def __init__(self, assignment: messages.Assignment, watchdog: Watchdog, most: int = 0) -> None:
        self._assignment, self._config, self._watchdog = assignment, assignment.config, watchdog
        self._inbox: queue.Queue[Any] = queue.Queue(most)
        self._shutdown, self.token = Shutdown(), Server(self._inbox.put).token
        self._deadlock: DeadlockWatch | None = None
        self._others, self._theirs, self._exchanged = Others(), Standing(), 0.0
        self._mismatched: dict[int, str] = {}
        self._jobs_scratch: set[str] = set()

    def _serve(self) -> None:
        while not self._shutdown.is_over():
            with suppress(queue.Empty):
                self._handle(self._inbox.get(timeout=0.1))
            if self._others.exist and time.monotonic() - self._exchanged > 0.1:
                self._exchange()
            self._between_events()
            theirs = self._theirs.suspects if self._others.exist else None
            if not self._shutdown.failed and (problem := self._watchdog.check(theirs)):
                self._on_stall(problem)
            if self._shutdown.writes and not self._watchdog.is_alive(0):
                self._shutdown.writes = 0
            if self._deadlock and (stuck := self._deadlock.check(self._theirs.stuck)):
                self._deadlock = None
                self._on_deadlock(stuck)

    def _between_events(self) -> None:
        """It is called at least ten times a second."""

    def _exchange(self) -> None:
        watchdog, stuck = self._watchdog, self._deadlock.stuck if self._deadlock else {}
        own = Standing(watchdog.busy, watchdog.suspects, stuck, self._mismatched)
        patient = self._config.run.stall_timeout is None
        self._theirs = self._others.exchange(own, self._shutdown, patient)
        self._exchanged, watchdog.judges = time.monotonic(), self._others.judges
        watchdog.hear_others(self._theirs.busy)
        if self._theirs.mismatched.keys() - self._mismatched.keys():
            self._note_mismatch(self._theirs.mismatched)

    def _note_mismatch(self, lines: dict[int, str]) -> None:
        self._mismatched |= lines
        self._shutdown.explain(mismatch(self._mismatched))

    def _on_stall(self, problem: str) -> None:
        self._shutdown.fail(problem, messages.Blame.SYMPTOM)

    def _on_deadlock(self, stuck: Refusal) -> None:
        self._shutdown.fail(stuck, messages.Blame.CAUSE)

    def _handle(self, event: Any) -> None:
        """All but a beat and the assignment go on to `_record`, which answers them."""
        match message := event.message if isinstance(event, Delivery) else None:
            case messages.GetAssignment():
                event.answer(message, self._assignment)
                return
            case messages.Beat():
                self._watchdog.hear(message)
                self._jobs_scratch |= message.scratch
                if self._deadlock:
                    self._deadlock.hear(message)
                stalled = self._watchdog.stalled_at is not None
                event.answer(message, messages.Orders(self._shutdown.requested, stalled))
                return
            case messages.Debugging(pid, holds):
                (self._watchdog.debugged.add if holds else self._watchdog.debugged.discard)(pid)
            case messages.Failed(error, blame, crash, exit_code):
                self._shutdown.fail(error, blame, exit_code, crash)
            case messages.Mismatched(rank, line):
                self._note_mismatch({rank: line})
        self._record(event)

    def _record(self, event: Any) -> None:
        raise NotImplementedError
