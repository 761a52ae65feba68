"""Looking at other processes, ending them, and the signals that a run's processes share."""

import faulthandler
import signal
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

import psutil

# Makes a rank or a loader worker print its stack. Windows has no such signal.
STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
# How long a rank waits for the others. Telling slow from stuck is left to the watchdog.
COLLECTIVE_TIMEOUT = timedelta(days=7)
# What psutil raises about a process that it can't read. SystemError comes from its macOS extension.
UNREADABLE = (psutil.Error, OSError, SystemError, UnicodeError)
# These remove what killed processes leave in shared memory, then end themselves.
_SWEEPERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def ignore_terminal() -> None:
    """Leave Ctrl-C and a closed terminal to the supervisor, and answer its request for a stack."""
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, file=2, all_threads=True)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except UNREADABLE:
        return True


def environment_of(process: psutil.Process) -> dict[str, str]:
    """Return the variables that a process was started with, or none if they can't be read."""
    with suppress(*UNREADABLE):
        return process.environ()
    return {}


def usage(pid: int, ranks: Collection[int] = ()) -> tuple[float, float]:
    """Return the CPU seconds, and the bytes read or written, of a process and its descendants.

    Those among the processes of `ranks` count for themselves.
    """
    seconds = moved = 0.0
    with suppress(*UNREADABLE):
        own = family(pid)
        apart = {each for it in own[1:] if it.pid in ranks for each in family(it.pid)}
        for process in (it for it in own if it not in apart):
            seconds += sum(process.cpu_times()[:4])
            if counters := getattr(process, "io_counters", None):  # macOS has none
                io = counters()
                moved += getattr(io, "read_chars", io.read_bytes)
                moved += getattr(io, "write_chars", io.write_bytes)
    return seconds, moved


def family(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if it has gone."""
    with suppress(*UNREADABLE):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def is_sweeper(process: psutil.Process) -> bool:
    with suppress(*UNREADABLE):
        return any(sweeper in word for word in process.cmdline() for sweeper in _SWEEPERS)
    return False


def kill_family(pid: int) -> None:
    """Kill a process and its descendants, but for the sweepers."""
    for process in family(pid):
        with suppress(*UNREADABLE):
            if not is_sweeper(process):
                process.kill()
