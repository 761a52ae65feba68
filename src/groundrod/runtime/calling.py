"""Run a config from a script or a notebook."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import Refusal
from .project import FOLDER_NOTE_VARIABLE, LINK_VARIABLE, PACKAGE


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: dict[str, float]  # the last value of each
    checkpoint: Path | None  # best.ckpt, or else last.ckpt


def run(
    config: str | os.PathLike[str] | None = None, settings: Mapping[str, object] | None = None
) -> Result:
    """Does what the `train` command does, in fresh processes, and prints as it goes.

    Raises Refusal for bad input, and RuntimeError if the run fails.
    """
    from .runs import reaper
    from .runs.folder import RunFolder

    if LINK_VARIABLE in os.environ:
        raise Refusal(
            "run() was called while a run imported its module.",
            'indenting that call under `if __name__ == "__main__":`',
        )
    words = [os.fspath(config)] if config else []
    words += [f"{key}={as_typed(value)}" for key, value in (settings or {}).items()]
    with tempfile.TemporaryDirectory() as scratch, reaper.watching("CALL") as mark:
        note = Path(scratch, "folder")
        environment = os.environ | mark | {FOLDER_NOTE_VARIABLE: str(note)}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"}
        code, error = _relay([sys.executable, "-m", PACKAGE, "train", *words], environment)
        if code:
            raise Refusal(error) if code == 2 else RuntimeError(error or f"exit status {code}")
        folder = RunFolder(Path(os.fsdecode(note.read_bytes())))
    return Result(folder.path, folder.read_summary()["metrics"], folder.chosen_checkpoint())


def as_typed(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _relay(command: list[str], environment: dict[str, str]) -> tuple[int, str]:
    """Returns the exit code, and the error that was printed."""
    error = ""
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
                error = line[7:] if line.startswith("error: ") else error and error + line
        except KeyboardInterrupt:
            if os.name != "nt":  # there, this would kill it before it has saved
                process.terminate()
            print(process.stdout.read(), end="")
            process.wait()
            raise
    return process.returncode, error.rstrip()
