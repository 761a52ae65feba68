"""Run a config, or load a trained run, from a script or a notebook."""

import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .common import hash_seed
from .common.errors import Refusal
from .common.project import PACKAGE, absolute, home_folder

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule

_OTHER_ORDER = (
    "note: this process orders a set of texts differently from the run. If the task numbers "
    "anything by such an order, as classes, start Python with {}={}."
)


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: dict[str, float]  # the last value of each
    checkpoint: Path | None  # best.ckpt, or else last.ckpt


@dataclass(frozen=True)
class Loaded:
    model: "LightningModule"  # on the CPU, in eval mode
    data: "LightningDataModule | None"  # with its saved state, and not set up
    config: dict[str, Any]  # as the run stores it; keys can be read as attributes too


def load(
    run: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    trust: bool = False,
    saved_code: bool = False,
) -> Loaded:
    """Return a run's task with the weights that the run tested. Raises Refusal for bad input.

    `checkpoint` names another of the run's, such as "last".
    `trust` consents to whatever the config and checkpoint of a run from elsewhere call.
    `saved_code` takes the user's modules from the run's own copy.
    """
    from .common.config.trust import consenting
    from .common.storage.changes import note_of_changes
    from .common.storage.stored_run import open_run
    from .tools.inference.restoring import load_task, with_attributes

    words = _words(run or "latest", settings, home := home_folder())
    named = _from_here(os.fspath(checkpoint), home) if checkpoint else None
    with chdir(home), consenting(trust):
        folder, config = open_run("eval", words, trust, saved_code)
        if note := note_of_changes(folder, config, "load"):
            print(note, file=sys.stderr)
        seed = folder.read_summary().hash_seed
        if seed is not None and not hash_seed.is_in_use(seed):
            print(_OTHER_ORDER.format(hash_seed.VARIABLE, seed), file=sys.stderr)
        task = load_task(folder, config, named)
    return Loaded(task.model, task.data, with_attributes(config.stored_values()))


def _words(
    name: str | os.PathLike[str] | None, settings: Mapping[str, object] | None, home: Path
) -> list[str]:
    """Spell a call for the command line of the project's root."""
    from .common.cells import importable
    from .common.config.config import as_overrides

    given = _from_here(importable(settings or {}, home), home)
    return [*([_from_here(os.fspath(name), home)] if name else []), *as_overrides(given)]


def _from_here(value: Any, home: Path) -> Any:
    """A path that leads to something from the working folder keeps that meaning."""
    if isinstance(value, dict):
        return {key: _from_here(it, home) for key, it in value.items()}
    if isinstance(value, list):
        return [_from_here(it, home) for it in value]
    is_a_path = isinstance(value, os.PathLike) or (isinstance(value, str) and {*"./\\"} & {*value})
    with suppress(OSError, ValueError):  # no file can have that name
        if is_a_path and home != Path.cwd() and (Path(value).exists() or ".." in Path(value).parts):
            return str(absolute(value))
    return value


def run(
    config: str | os.PathLike[str] | None = None, settings: Mapping[str, object] | None = None
) -> Result:
    """Do what the `train` command does, in fresh processes, and print as it goes.

    Raises Refusal for bad input, and RuntimeError if the run fails.
    """
    # Imported here, because every command and every rank imports this module.
    from .common.protocol.channel import CHANNEL_VARIABLE
    from .common.protocol.outcome import Mailbox
    from .common.storage.run_folder import RunFolder
    from .supervisor import reaper
    from .supervisor.stop_signals import STOP_FILE_VARIABLE

    if CHANNEL_VARIABLE in os.environ:
        raise Refusal(
            "run() was called while a run imported its module.",
            'indenting that call under `if __name__ == "__main__":`',
        )
    words, paths = (
        _words(config, settings, home := home_folder()),
        map(str, map(absolute, sys.path)),
    )
    mailbox = Mailbox()
    with tempfile.TemporaryDirectory() as scratch, reaper.watching("CALL") as mark:
        stop_file = Path(scratch, "stop")
        environment = os.environ | mark | mailbox.environment | {STOP_FILE_VARIABLE: str(stop_file)}
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"}
        command = [sys.executable, "-m", PACKAGE, "train", *words]
        code = _relay(command, environment, stop_file, home)
    outcome = mailbox.collect()
    if code == 2 and isinstance(outcome.error, Refusal):
        raise outcome.error
    if code or outcome.folder is None:
        raise RuntimeError(str(outcome.error or f"exit status {code}"))
    folder = RunFolder(outcome.folder)
    return Result(folder.path, folder.read_summary().metrics, folder.chosen_checkpoint())


def _relay(command: list[str], environment: dict[str, str], stop_file: Path, home: Path) -> int:
    """Run a command, and print its output through Python, where a notebook can show it."""
    process = subprocess.Popen(
        command,
        cwd=home,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    # On Windows a notebook's interrupt doesn't end a read. So a thread reads, and this one polls.
    lines: queue.Queue[str] = queue.Queue()  # a signal can make a SimpleQueue miss its timeout
    reader = threading.Thread(target=_read, args=(process, lines), daemon=True)
    reader.start()

    def show_to_the_end() -> None:
        while reader.is_alive() or not lines.empty():
            with suppress(queue.Empty):
                print(lines.get(timeout=0.1), end="", flush=True)

    try:
        show_to_the_end()
    except KeyboardInterrupt:
        stop_file.touch()
        show_to_the_end()
        raise
    return process.returncode


def _read(process: "subprocess.Popen[str]", lines: "queue.Queue[str]") -> None:
    with process:
        for line in process.stdout or ():
            lines.put(line)
