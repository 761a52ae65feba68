"""The run folder: where its files are, and who may write there."""

import itertools
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import Refusal
from ..project import short_path
from .atomic_write import write_text
from .locks import Lock
from .remote.store import is_url
from .summary import Summary

POSITION = "run_position"  # the key of what last.ckpt holds beyond Lightning's own
SHARDS = "shards"  # the folder beside the checkpoints, and the key that names a folder in it


class RunFolder:
    def __init__(self, path: Path, fit: int = 1) -> None:
        """Each further `fit` of a script has its checkpoints in a folder of its own."""
        self.path = path
        self.checkpoints = path / "checkpoints" / (f"fit-{fit}" if fit > 1 else "")
        self.last_checkpoint = self.checkpoints / "last.ckpt"
        self.previous_checkpoint = self.checkpoints / "previous.ckpt"
        self.best_checkpoint = self.checkpoints / "best.ckpt"
        self.final_checkpoint = self.checkpoints / "final.ckpt"
        self.config = path / "config.yaml"
        self.plan = path / "plan.json"
        self.metrics = path / "metrics.csv"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.media = path / "media.json"
        self.log = path / "train.log"
        self.packages = path / "packages.txt"
        self.patch = path / "uncommitted.patch"
        self.code = path / "code.zip"
        self.saved_files = path / ".saved-checkpoints"
        self.random = (self.checkpoints if fit > 1 else path) / "random.json"
        self.tensorboard = path / "tensorboard"

    def of_launch(self, first: Path, number: int) -> Path:
        """Return a launch's name for a file. It never is that of a file from before the launch."""
        names = (first.with_stem(f"{first.stem}-{it}") for it in itertools.count(number))
        return first if number == 1 else next(it for it in names if not os.path.lexists(it))

    @classmethod
    def all(cls) -> "list[RunFolder]":
        """Return the runs in runs/, sweeps' trials too. The one written last comes last."""
        summaries = [*Path("runs").glob("*/summary.json"), *Path("runs").glob("*/*/summary.json")]
        summaries.sort(key=lambda path: path.stat().st_mtime)
        return [cls(path.parent.absolute()) for path in summaries]

    @classmethod
    def find(cls, name: str | None) -> "RunFolder":
        """Return the run at this path or of this name in runs/, or with no name the latest."""
        if name in (None, "latest"):
            if not (runs := cls.all()):
                raise Refusal("there is no run in runs/.", "naming the run's folder")
            name = str(runs[-1].path)
        for path in (Path(str(name)).expanduser(), Path("runs", str(name))):
            if (folder := cls(path.absolute())).holds_a_run():
                return folder.at_latest_fit()
        raise Refusal(f"{name} is not a run folder: it has no summary.json.")

    @classmethod
    def find_many(cls, names: Iterable[str]) -> "list[RunFolder]":
        """Return the runs of these names. A folder of runs, such as a sweep's, stands for them."""
        found: dict[Path, RunFolder] = {}
        for name in names:
            places = (Path(name).expanduser().absolute(), Path("runs", name).absolute())
            if len(words := name.split()) > 1 and not any(map(os.path.exists, places)):
                found |= {it.path.resolve(): it for it in cls.find_many(words)}  # make's RUN="a b"
                continue
            inside = [it.parent for at in places for it in sorted(at.glob("*/summary.json"))]
            if not inside or any(cls(place).holds_a_run() for place in places):
                inside = [cls.find(name).path]
            found |= {path.resolve(): cls(path) for path in inside}
        return list(found.values())

    @classmethod
    def create(cls, requested: str | None, config_name: str) -> "RunFolder":
        if is_url(requested):
            problem = f"run.dir {requested} is a URL, but a run's folder must be on a file system."
            raise Refusal(problem, f"run.remote={requested}")
        stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{config_name}"
        for attempt in itertools.count(1):
            name = requested or (stem if attempt == 1 else f"{stem}-{attempt}")
            folder = cls(Path(name).expanduser().absolute())
            try:
                folder.path.mkdir(parents=True, exist_ok=True)
                if folder.claim():
                    break
            except OSError as error:
                problem = f"can't make the run folder {name}: {error.strerror}."
                raise Refusal(problem, "another folder in run.dir") from None
            if requested:
                taken = ", ".join(it.name for it in folder.in_the_way()[:3]) or "its lock"
                problem = f"run.dir {name} already holds a run, or files that one would overwrite"
                problem += f": {taken}."
                raise Refusal(problem, "a new or empty folder, or run.resume=auto to continue it")
        return folder

    def claim(self) -> bool:
        """Lock the folder, unless a new run would overwrite something in it."""
        if self.in_the_way():
            return False
        try:
            self.lock()  # of two launches, only one succeeds here
        except Refusal:
            return False
        return not self.summary.exists()

    def in_the_way(self) -> list[Path]:
        paths = [self.summary, self.checkpoints, self.report, self.packages, self.patch]
        paths += (self.random, self.tensorboard, self.media)
        if not (self.path / ".lock").exists():  # else a launch was killed before its first summary
            paths += (self.config, self.plan, self.metrics, self.log, self.code)
            paths.append(self.path / "wandb")
        return [*filter(os.path.lexists, paths)]

    def discard(self) -> None:
        """Undo `create`. Whatever the user had in the folder stays."""
        self.unlock()
        shutil.rmtree(self.path / "wandb", ignore_errors=True)
        (self.path / ".lock").unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def write_config(self, values: dict[str, Any]) -> None:
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def read_summary(self) -> Summary:
        if self.holds_a_run() and not self.summary.exists():
            launches = [path.name.removeprefix("offline-") for path in self.wandb_launches()]
            return Summary(
                status="interrupted", wandb_id=launches[-1].split("-", 2)[2] if launches else None
            )
        return Summary.read(self.summary)

    def at_latest_fit(self) -> "RunFolder":
        script = self.read_summary().script
        return RunFolder(self.path, len(script.fits) if script else 1)

    def holds_a_run(self) -> bool:
        with suppress(OSError):
            return self.summary.is_file() or (
                self.config.is_file() and self.last_checkpoint.is_file()
            )
        return False

    def wandb_launches(self) -> list[Path]:
        """Return W&B's folder for each launch, the first one first."""
        found = self.path.glob("wandb/*run-*_*-*")
        return sorted(found, key=lambda path: path.name.removeprefix("offline-"))

    def lock(self) -> None:
        """Keep other launches out until this process ends, however it ends."""
        self._lock = Lock(self.path / ".lock")
        try:
            if not self._lock.acquire():
                raise Refusal(f"{short_path(self.path)} is still running.")
        except OSError as error:
            raise Refusal(f"can't write to {short_path(self.path)}: {error.strerror}.") from None

    def unlock(self) -> None:
        self._lock.release()

    def is_locked(self) -> bool:
        return Lock(self.path / ".lock").is_held()

    def chosen_checkpoint(self) -> Path | None:
        """Return the checkpoint that is tested and used."""
        paths = (self.final_checkpoint, self.best_checkpoint, self.last_checkpoint)
        return next((path for path in paths if path.exists()), None)

    def checkpoint_named(self, name: str) -> Path:
        """Find a name in checkpoints/, with or without its suffix, or else a path."""
        given = Path(name).expanduser()
        places = (self.checkpoints / given, self.checkpoints / f"{given}.ckpt", self.path / given)
        found = filter(os.path.isfile, (*places, given.absolute()))
        return next(found, places[0] if given.name == name else given.absolute())

    def owns(self, path: Path) -> bool:
        """Tell whether `path` is the place of one of the run's own checkpoints."""
        names = ("last.ckpt", "previous.ckpt", "best.ckpt", "final.ckpt")
        return path.name.lower() in names and path.parent.resolve() == self.checkpoints.resolve()
