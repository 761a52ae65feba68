"""Bring a remote run to this machine, and know whether a folder is its latest state."""

import hashlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from ...errors import Refusal
from ...project import short_path
from ..atomic_write import write_text
from ..locks import Lock
from . import turns
from .store import Store, local_name

_RECORD, _TRIES = ".remote", 5


class Record(BaseModel):
    """What a folder knows of its remote copy."""

    url: str = ""
    tokens: list[str | None] = []  # of its latest launch, and of the one that this went on from
    listing: str = ""  # a checksum of the remote files, if it is only a copy of those
    is_sent: bool = False  # whether the launch's last upload is done

    @classmethod
    def of(cls, folder: Path) -> "Record":
        with suppress(OSError, ValueError):
            return cls.model_validate_json((folder / _RECORD).read_bytes())
        return cls()

    def has_nothing_to_send(self) -> bool:
        return self.is_sent or bool(self.listing)

    def write(self, folder: Path) -> None:
        write_text(folder / _RECORD, self.model_dump_json())


def is_copied(name: str) -> bool:
    """Leave out hidden files, which are this machine's or the user's, and W&B's logs."""
    first, *rest = parts = name.split("/")
    if first == "checkpoints":
        return parts[-1] != "previous.ckpt" and not name.endswith(".partial")
    if first == "wandb" and (len(rest) < 2 or rest[1] in ("logs", "tmp")):
        return False
    return name == ".saved-checkpoints" or not any(it.startswith(".") for it in parts)


def order(name: str) -> int:
    """A file counts on those after it to be at least as new: a summary on the checkpoints, these
    on their shards, and last.ckpt on best.ckpt and the metrics.
    """
    in_checkpoints = name.startswith("checkpoints/") and name.endswith(".ckpt")
    return 0 if name == "summary.json" else 2 - name.endswith("/last.ckpt") if in_checkpoints else 3


def files_of(store: Store) -> dict[str, str]:
    return {name: it for name, it in store.files().items() if is_copied(name)}


def holds_a_run(files: Container[str]) -> bool:
    return "summary.json" in files


def fetched(url: str) -> Path:
    """Return a folder with the run's latest state, for a command that names it by its URL."""
    store, folder = Store(url), Path(local_name(url)).absolute()
    with store.refusing("read"):
        if not holds_a_run(files_of(store)):
            raise Refusal(f"there is no run at {url}.")
        with fetching(folder):
            running = (folder / ".lock").exists() and Lock(folder / ".lock").is_held()
            if not running:
                bring_up_to_date(store, folder, turns.latest(store)[1].writer)
    return folder


@contextmanager
def fetching(folder: Path) -> Iterator[None]:
    """The ranks of a machine, or of a shared file system, take turns."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = Lock(folder.with_name(f".{folder.name}.fetching"))
    while not lock.acquire():
        time.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


def bring_up_to_date(store: Store, folder: Path, writer: str | None) -> None:
    """A folder in which the run has trained, and then gone on elsewhere, is kept aside."""
    record = Record.of(folder)
    if record.url == store.url and writer in record.tokens:
        return
    if (folder / "summary.json").exists() and record.url != store.url:
        raise Refusal(
            f"{short_path(folder)} holds a run, and {store.url} holds another.",
            "another run.dir, or another run.remote",
        )
    if record.tokens:
        places = (folder.parent / "outdated" / f"{folder.name}-{it}" for it in itertools.count(1))
        (place := next(it for it in places if not it.exists())).parent.mkdir(exist_ok=True)
        folder.rename(place)
        moved = f"What this machine had is in {short_path(place)}."
        print(f"note: the run has gone on elsewhere. {moved}", file=sys.stderr)
    for tries_left in range(_TRIES, -1, -1):
        listing = hashlib.sha256(ascii(sorted(files_of(store).items())).encode()).hexdigest()
        if listing == record.listing:
            return
        try:
            _download(store, folder)
            Record(url=store.url, listing=listing).write(folder)
            return
        except OSError:  # a launch may have replaced a file meanwhile
            if not tries_left:
                raise


def _download(store: Store, folder: Path) -> None:
    """Until all is there, the folder keeps what it had."""
    staged = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(staged, ignore_errors=True)
    for stage in range(4):  # listed anew, since a later file may need ones that were not there
        for name in (it for it in files_of(store) if order(it) == stage):
            store.download(name, staged / name)
    Record(url=store.url).write(staged)
    if not folder.exists():
        staged.rename(folder)
        return
    if Record.of(folder).url == store.url:
        (folder / "summary.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    names = [it.relative_to(staged).as_posix() for it in staged.rglob("*") if it.is_file()]
    if not Record.of(folder).url and (
        own := [*filter(os.path.lexists, map(folder.joinpath, names))]
    ):
        shutil.rmtree(staged)
        raise Refusal(
            f"the run at {store.url} would replace {short_path(own[0])}.", "another run.dir"
        )
    for name in sorted(names, key=lambda it: (it != _RECORD, -order(it))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    shutil.rmtree(staged)
