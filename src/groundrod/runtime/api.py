"""Run a config from a script or a notebook."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import Refusal
from .project import PACKAGE


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: dict[str, float]  # the last value of each
    checkpoint: Path | None  # best.ckpt, or else last.ckpt


def run(
    config: str | os.PathLike[str] | None = None, settings: Mapping[str, object] | None = None
) -> Result:
    """Do what the `train` command does, in fresh processes, and print as it goes.

    Raises Refusal for bad input, and RuntimeError if the run fails.
    """
    # Imported here, because every command and every rank imports this module.
    from .config.config import as_overrides
    from .protocol.channel import CHANNEL_VARIABLE
    from .protocol.outcome import Mailbox
    from .storage.run_folder import RunFolder
    from .supervisor import reaper

    if CHANNEL_VARIABLE in os.environ:
        raise Refusal(
            "run() was called while a run imported its module.",
            'indenting that call under `if __name__ == "__main__":`',
        )
    words = [*([os.fspath(config)] if config else []), *as_overrides(settings or {})]
    mailbox = Mailbox()
    with reaper.watching("CALL") as mark:
        environment = os.environ | mark | mailbox.environment
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"}
        code = _relay([sys.executable, "-m", PACKAGE, "train", *words], environment)
    outcome = mailbox.collect()
    if code == 2 and isinstance(outcome.error, Refusal):
        raise outcome.error
    if code or outcome.folder is None:
        raise RuntimeError(str(outcome.error or f"exit status {code}"))
    folder = RunFolder(outcome.folder)
    return Result(folder.path, folder.read_summary().metrics, folder.chosen_checkpoint())


def _relay(command: list[str], environment: dict[str, str]) -> int:
    """Run a command, and print its output through Python, where a notebook can show it."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
        except KeyboardInterrupt:
            if os.name != "nt":  # there, this would kill it before it has saved
                process.terminate()
            print(process.stdout.read(), end="")
            process.wait()
            raise
    return process.returncode
