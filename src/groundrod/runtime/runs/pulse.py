"""A rank's sign of life, and its way of hearing that it should stop."""

import faulthandler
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

from .. import upstream
from . import link
from .watchdog import STACK_SIGNAL, Beat, Phase

_SECONDS_BETWEEN_BEATS = 0.25
_COMPILER = ("convert_frame.py", "compile_fx.py")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python 3.11 may collect garbage in the middle of reading another thread's frame. That thread
    can then run on, and leave the reader with freed memory."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Pulse:
    def __init__(self, pid: int) -> None:
        self.beat = Beat(rank=0, pid=pid, began=0)
        self.stop_requested = False
        self.terminated = False  # this very process got SIGTERM
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def begin(self) -> None:
        rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        self.beat = Beat(rank, self.beat.pid, began=time.time())
        ignore_terminal()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        link.ask("beat", self.beat)
        if self._thread.ident is None:
            self._thread.start()

    def advance(self, phase: Phase | None = None) -> None:
        self.beat.count += 1
        self.beat.phase = phase or self.beat.phase

    def end(self) -> None:
        self.advance("ended")
        link.ask("beat", self.beat)

    def _on_sigterm(self, number: int, frame: object) -> None:
        if os.getpid() != self.beat.pid:  # a fork, such as a Pool's worker, is expected to die
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.stop_requested = self.terminated = True

    def _repeat(self) -> None:
        wants_stack = False
        while True:
            time.sleep(_SECONDS_BETWEEN_BEATS)
            stop, wants_stack = link.ask("beat", self._observe(wants_stack))
            self.stop_requested |= stop

    @_without_collection()
    def _observe(self, with_stack: bool) -> Beat:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        lines = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
        return replace(
            self.beat,
            place=hash(tuple(lines)),
            compiling=any(file.endswith(_COMPILER) for file, _ in lines),
            stack="".join(traceback.format_stack(frame)) if with_stack else "",
        )


def current() -> Pulse:
    return _of(os.getpid())  # by pid, because a forked rank needs its own


_of = cache(Pulse)


def ignore_terminal() -> None:
    """Ctrl-C and a closed terminal are the supervisor's to handle."""
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, file=2, all_threads=True)


class Phases(Callback, upstream.LoopHooks):
    """Tells the watchdog what kind of work is under way, and that it advances."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        upstream.hook_into_loops(trainer, self)

    def after_batch(self) -> None:
        current().advance("stepping")

    def after_last_batch(self) -> None:
        current().advance("between")

    before_validation = after_last_batch

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        current().advance(None if trainer.sanity_checking else "between")

    on_test_batch_end = on_validation_batch_end
