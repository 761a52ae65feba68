"""A rank's sign of life, and its way of hearing that it should stop."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ...common import scratch
from ...common.processes import ignore_terminal
from ...common.protocol.channel import ask, is_answered_here
from ...common.protocol.messages import Beat, Phase
from ...common.user_code import own_stack, users_line
from ..compat import loop_events, stacks
from ..compat.debugger import allow_debuggers
from .waiting import Waiting, waiting_place

_SECONDS_BETWEEN_BEATS = 0.25


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause garbage collection.

    Python 3.11 may collect in the middle of reading another thread's frame. That thread can then
    run on, and leave the reader with freed memory.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Heartbeat:
    def __init__(self, pid: int) -> None:
        self.rank = 0
        self.stop_requested = False
        self.terminated = False  # this very process got SIGTERM
        self._pid = pid
        self._began = 0.0
        self._count = 0
        self._phase: Phase = "starting"
        self._waiting = Waiting()
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def begin(self) -> None:
        """Claim a rank for this process, and start to beat."""
        self.rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        self._count, self._phase, self._began = 0, "starting", time.time()
        if is_answered_here():  # no one watches, and the terminal is this process's own
            return
        ignore_terminal()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        ask(self._beat())
        allow_debuggers()
        if self._thread.ident is None:
            self._thread.start()

    def advance(self, phase: Phase | None = None) -> None:
        self._count += 1
        self._phase = phase or self._phase

    def end(self) -> None:
        self.advance("ended")
        ask(self._beat())

    def _on_sigterm(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a fork, such as a Pool's worker, is expected to die
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.stop_requested = self.terminated = True

    def _repeat(self) -> None:
        send_stack = False
        while True:
            time.sleep(_SECONDS_BETWEEN_BEATS)
            orders = ask(self._observe(send_stack))
            self.stop_requested |= orders.stop
            send_stack = orders.send_stack

    def _beat(self) -> Beat:
        folders = scratch.own_folders()
        return Beat(self.rank, self._pid, self._began, self._count, self._phase, scratch=folders)

    @_without_collection()
    def _observe(self, with_stack: bool) -> Beat:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        lines = [(each.f_code, line) for each, line in traceback.walk_stack(frame)]
        activity = stacks.activity([code for code, _ in lines])
        waiting = activity == "waiting for ranks"
        own = traceback.StackSummary.extract(own_stack(frame) if waiting or with_stack else ())[
            ::-1
        ]
        return replace(
            self._beat(),
            place=hash(tuple((code.co_filename, line) for code, line in lines)),
            activity=activity,
            wait=self._waiting.look(waiting_place(own) if waiting else None),
            stack="".join(traceback.format_stack(frame)) if with_stack else "",
            users_line=users_line(own) if with_stack else None,
        )


def current() -> Heartbeat:
    return _of(os.getpid())  # by pid, because a forked rank needs its own


_of = cache(Heartbeat)


class Phases(Callback, loop_events.LoopListener):
    """Tells the watchdog what kind of work is under way, and that it advances."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        loop_events.listen(trainer, self)

    def after_batch(self) -> None:
        current().advance("stepping")

    def after_last_batch(self) -> None:
        current().advance("between")

    before_validation = after_last_batch

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        current().advance(None if trainer.sanity_checking else "between")

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
