"""The run folder and its files."""

import csv
import io
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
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
    finally:
        partial.unlink(missing_ok=True)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.last_checkpoint = self.checkpoints / "last.ckpt"
        self.log = path / "train.log"

    @classmethod
    def find(cls, name: str | None) -> "RunFolder":
        """The run at this path or of this name in runs/. Without a name, the latest there."""
        if name is None:
            summaries = sorted(Path("runs").glob("*/summary.json"), key=lambda p: p.stat().st_mtime)
            if not summaries:
                raise Refusal("there is no run in runs/.", "naming the run's folder")
            name = str(summaries[-1].parent)
        for path in (Path(name).expanduser(), Path("runs", name)):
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
                raise Refusal(problem, "a new or empty folder")
        return folder

    def _claim(self) -> bool:
        names = ("config.yaml", "plan.json", "metrics.csv", "summary.json", "checkpoints", "wandb")
        if any((self.path / name).exists() for name in names):
            return False
        try:
            self.log.touch(exist_ok=False)  # of two launches, only one succeeds here
        except FileExistsError:
            return False
        self.lock()
        return True

    def discard(self) -> None:
        """Undo `create`. Whatever the user had in the folder stays."""
        self._lock.release()
        shutil.rmtree(self.path / "wandb", ignore_errors=True)
        for name in (self.log.name, ".lock"):
            (self.path / name).unlink(missing_ok=True)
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
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"{short_path(path)} is damaged: {error!r}.") from None
        if newer:
            raise Refusal(
                f"{short_path(self.path)} was written by a newer version of this project."
            )
        metrics = summary.get("metrics", {})
        return summary | {"metrics": {k: math.nan if v is None else v for k, v in metrics.items()}}

    def lock(self) -> None:
        """Until this process ends, however it ends."""
        self._lock = FileLock(self.path / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise Refusal(f"{short_path(self.path)} is still running.") from None
        except NotImplementedError:  # a file system without locks
            pass

    def chosen_checkpoint(self) -> Path | None:
        paths = (self.checkpoints / "best.ckpt", self.last_checkpoint)
        return next((path for path in paths if path.exists()), None)


class MetricsFile:
    """metrics.csv: a row for each logging call, and a column for each metric."""

    def __init__(self, folder: RunFolder, epochs_done: int = 0) -> None:
        """Rows after `epochs_done` epochs are dropped: they are about to be trained again."""
        self._folder = folder
        self._path = folder.path / "metrics.csv"
        rows = self._read() if epochs_done and self._path.exists() else []
        self._columns = list(rows[0]) if rows else ["step", "epoch"]
        self._rewrite(itertools.takewhile(lambda r: float(r["epoch"] or 0) < epochs_done, rows))

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {_as_text(name): value for name, value in metrics.items()} | {"step": step}
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite(self._read())
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def _read(self) -> list[dict[str, str]]:
        text = self._path.read_text(encoding="utf-8-sig")
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n")])))  # whole lines only

    def _rewrite(self, rows: Iterable[dict[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        self._folder.write(self._path.name, text.getvalue())


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
