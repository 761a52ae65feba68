"""Compare runs that take short turns on the machine, so that its swings reach all of them alike."""

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import Figures, start

_POLL = 0.01


def training_seconds(runs: dict[str, list[str]], turn: float = 0.1) -> Figures:
    """Return how long each command trains from its warm-up to the end of its last batch.

    `NAME_start` is the time to its first step, which it takes with the machine to itself.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folders, families = {name: Path(scratch, name) for name in runs}, {}
        starts = {}
        try:
            for name, folder in folders.items():
                folder.mkdir()
                began = time.time()
                process = start([*runs[name], "callbacks.gate._target_=stopwatch.Gate"], folder)
                while not (folder / "ready").exists():
                    if process.poll() is not None:
                        sys.exit((folder / "output").read_text())
                    time.sleep(_POLL)
                starts[f"{name}_start"] = (folder / "began").stat().st_mtime - began
                root = psutil.Process(process.pid)
                families[name] = [root, *root.children(recursive=True)]
                _signal(families[name], "suspend")
                (folder / "go").touch()
            seconds = dict.fromkeys(runs, 0.0)
            while unfinished := [name for name in runs if not (folders[name] / "done").exists()]:
                for name in unfinished:
                    seconds[name] += _take_turn(families[name], folders[name], turn)
            return seconds | starts
        finally:
            for family in families.values():
                _signal(family, "kill")


def _take_turn(family: list[psutil.Process], folder: Path, turn: float) -> float:
    if family[0].status() == psutil.STATUS_ZOMBIE:
        sys.exit((folder / "output").read_text())
    began = time.perf_counter()
    _signal(family, "resume")
    while time.perf_counter() - began < turn and not (folder / "done").exists():
        time.sleep(_POLL)
    _signal(family, "suspend")
    return time.perf_counter() - began


def _signal(family: list[psutil.Process], action: str) -> None:
    for process in family:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()
