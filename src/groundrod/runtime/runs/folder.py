"""The run folder and its files."""

import csv
import io
import itertools
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from ..errors import Refusal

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
        self.log = path / "train.log"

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
        names = ("config.yaml", "plan.json", "metrics.csv", "summary.json", "checkpoints")
        if any((self.path / name).exists() for name in names):
            return False
        try:
            self.log.touch(exist_ok=False)  # of two launches, only one succeeds here
        except FileExistsError:
            return False
        return True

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

    def chosen_checkpoint(self) -> Path | None:
        paths = (self.checkpoints / "best.ckpt", self.checkpoints / "last.ckpt")
        return next((path for path in paths if path.exists()), None)


class MetricsFile:
    """metrics.csv: a row for each logging call, and a column for each metric."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = folder.path / "metrics.csv"
        self._columns = ["step", "epoch"]
        folder.write(self._path.name, "step,epoch\n")

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {_as_text(name): value for name, value in metrics.items()} | {"step": step}
        if new := [name for name in row if name not in self._columns]:
            self._widen(new)
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def _widen(self, new: list[str]) -> None:
        self._columns += new
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        with self._path.open(encoding="utf-8", newline="") as file:
            writer.writerows(csv.DictReader(file))
        self._folder.write(self._path.name, text.getvalue())


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
