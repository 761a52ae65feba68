"""Give pdb the terminal, which a rank or a loader's worker lacks, and say when it is at work."""

import os
import pdb
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ...common.protocol.channel import CHANNEL_VARIABLE, ask, is_answered_here
from ...common.protocol.messages import Debugging
from .patching import replace


def allow_debuggers() -> None:
    if CHANNEL_VARIABLE in os.environ and not is_answered_here():
        _wrap_pdb()
        if "pydevd" in sys.modules:  # an IDE's, which may stop all threads at any time
            ask(Debugging(os.getpid(), holds=True))


@cache
def _wrap_pdb() -> None:
    stock = pdb.Pdb.interaction

    def interaction(debugger: pdb.Pdb, *args: Any) -> None:
        with _turn_at_the_terminal():
            stock(debugger, *args)

    replace(pdb.Pdb, "interaction", interaction)


@contextmanager
def _turn_at_the_terminal() -> Iterator[None]:
    """Python edits lines only if both of its streams are a terminal."""
    with ExitStack() as stack:
        ask(Debugging(os.getpid(), holds=True))
        stack.callback(ask, Debugging(os.getpid(), holds=False))
        with suppress(OSError, ValueError):
            if sys.stdin.fileno():  # multiprocessing has replaced it
                typed = stack.enter_context(open(0, closefd=False))
                stack.enter_context(patch.object(sys, "stdin", typed))
        if sys.platform != "win32" and os.isatty(0):
            import fcntl

            terminal = stack.enter_context(Path(os.ttyname(0)).open("wb", buffering=0))
            fcntl.flock(terminal, fcntl.LOCK_EX)  # each rank may have come to that line
            for stream in (1, 2):
                stack.callback(os.close, pipe := os.dup(stream))
                stack.callback(os.dup2, pipe, stream)
                os.dup2(terminal.fileno(), stream)
            if "WORLD_SIZE" in os.environ:  # which in validation is 1
                print(f"rank {os.environ.get('RANK') or os.environ.get('LOCAL_RANK', 0)}:")
            stack.callback(sys.stdout.flush)
        yield
