"""The run folder and its files."""

import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import yaml
from filelock import FileLock, Timeout

from ..errors import Refusal
from ..project import short_path

FORMAT_VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that it is always whole: the old one, or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for patience in range(20, -1, -1):
            try:
                partial.replace(path)
                break
            except PermissionError:  # Windows, while another program reads the file
                if not patience:
                    raise
                time.sleep(0.1)
        with suppress(OSError):  # Windows can't open a folder, and doesn't need to
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)  # makes the new name survive a power cut
            finally:
                os.close(descriptor)
    finally:
        with suppress(OSError):
            partial.unlink()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.last_checkpoint = self.checkpoints / "last.ckpt"
        self.previous_checkpoint = self.checkpoints / "previous.ckpt"
        self.best_checkpoint = self.checkpoints / "best.ckpt"
        self.log = path / "train.log"

    @classmethod
    def all(cls) -> "list[RunFolder]":
        """In runs/, with sweeps' trials. The one that was written last comes last."""
        summaries = [*Path("runs").glob("*/summary.json"), *Path("runs").glob("*/*/summary.json")]
        summaries.sort(key=lambda path: path.stat().st_mtime)
        return [cls(path.parent.absolute()) for path in summaries]

    @classmethod
    def find(cls, name: str | None) -> "RunFolder":
        """The run at this path or of this name in runs/. Without a name, the latest there."""
        if name in (None, "latest"):
            if not (runs := cls.all()):
                raise Refusal("there is no run in runs/.", "naming the run's folder")
            name = str(runs[-1].path)
        for path in (Path(str(name)).expanduser(), Path("runs", str(name))):
            if (path / "summary.json").is_file():
                folder = cls(path.absolute())
                folder.read_summary()
                return folder
        raise Refusal(f"{name} is not a run folder: it has no summary.json.")

    @classmethod
    def create(cls, requested: str | None, config_name: str) -> "RunFolder":
        stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{config_name}"
        for attempt in itertools.count(1):
            name = requested or (stem if attempt == 1 else f"{stem}-{attempt}")
            folder = cls(Path(name).expanduser().absolute())
            try:
                folder.path.mkdir(parents=True, exist_ok=True)
                if folder._claim():
                    break
            except OSError as error:
                problem = f"can't make the run folder {name}: {error.strerror}."
                raise Refusal(problem, "another folder in run.dir") from None
            if requested:
                problem = f"run.dir {name} already holds a run, or files that one would overwrite."
                raise Refusal(problem, "a new or empty folder, or run.resume=auto to continue it")
        return folder

    def _claim(self) -> bool:
        names = ["summary.json", "checkpoints"]
        if not (self.path / ".lock").exists():  # else a launch was killed before its first summary
            names += ("config.yaml", "plan.json", "metrics.csv", "train.log", "wandb")
        if any((self.path / name).exists() for name in names):
            return False
        try:
            self.lock()  # of two launches, only one succeeds here
        except Refusal:
            return False
        return not (self.path / "summary.json").exists()

    def discard(self) -> None:
        """Undo `create`. Whatever the user had in the folder stays."""
        self._lock.release()
        shutil.rmtree(self.path / "wandb", ignore_errors=True)
        (self.path / ".lock").unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as file:
            file.write(text.encode(errors="backslashreplace"))

    def write_config(self, values: dict[str, Any]) -> None:
        self.write("config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def write_summary(self, summary: dict[str, Any]) -> None:
        # JSON has no NaN or infinity.
        metrics = {k: v if math.isfinite(v) else None for k, v in summary["metrics"].items()}
        whole = {"format_version": FORMAT_VERSION, **summary, "metrics": metrics}
        self.write("summary.json", json.dumps(whole, indent=2, default=str) + "\n")

    def read_summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        try:
            summary: dict[str, Any] = json.loads(path.read_bytes())
            newer = summary.pop("format_version") > FORMAT_VERSION
            stored = {} if newer else summary.get("metrics", {})
            metrics = {k: math.nan if v is None else v + 0 for k, v in stored.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"{short_path(path)} is damaged: {error!r}.") from None
        if newer:
            raise Refusal(
                f"{short_path(self.path)} has a newer format_version than {FORMAT_VERSION}.",
                "updating this project",
            )
        return summary | {"metrics": metrics}

    def lock(self) -> None:
        """Until this process ends, however it ends."""
        self._lock = FileLock(self.path / ".lock")
        try:
            self._lock.acquire(timeout=0.2)  # `is_locked` holds it for a moment
        except Timeout:
            raise Refusal(f"{short_path(self.path)} is still running.") from None
        except NotImplementedError:  # a file system without locks
            pass
        except OSError as error:
            raise Refusal(f"can't write to {short_path(self.path)}: {error.strerror}.") from None

    def is_locked(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except (OSError, NotImplementedError):  # a timeout is an OSError
            return True

    def chosen_checkpoint(self) -> Path | None:
        paths = (self.best_checkpoint, self.last_checkpoint)
        return next((path for path in paths if path.exists()), None)
