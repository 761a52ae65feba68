"""Keep `run.remote` a whole, resumable copy of the run's folder, from threads of its own."""

import os
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..common.errors import Refusal
from ..common.storage.remote import turns
from ..common.storage.remote.local_copy import Record, files_of, is_copied, order
from ..common.storage.remote.store import Store
from ..common.storage.remote.turns import TakenOver, Turn
from ..common.storage.run_folder import SHARDS
from ..common.storage.shard_folders import shards_of

_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_COPIES, _MOST_SECONDS_BETWEEN_TRIES = 0.5, 60, 15
_SHARE_OF_A_CPU = 0.0025  # that the copying may take, when checkpoints follow each other quickly

Versions = dict[str, tuple[int, int, int]]  # of the files, by name


class Mirror:
    def __init__(self, store: Store, turn: Turn, folder: Path, is_fresh: bool) -> None:
        """`is_fresh` says that the folder has just been fetched."""
        self.url, self.token, self.folder = store.url, turn.launch.token, folder
        self.news: queue.SimpleQueue[str | Refusal] = queue.SimpleQueue()
        self._store, self._turn = store, turn
        self._record = Record(url=store.url, tokens=[turn.launch.token, turn.launch.writer])
        self._sent: Versions = _versions(folder) if is_fresh else {}
        self._remote = {*files_of(store)}
        self._staged: Versions | None = None
        self._removed: set[str] = set()
        self._shards: dict[str, str | None] = {}  # the folder of each checkpoint that is copied
        self._ending, self._closed = threading.Event(), threading.Event()
        self._beating = threading.Lock()
        self._error: Exception | None = None
        self._advanced = time.monotonic()
        self._copier = threading.Thread(target=self._keep_copying, daemon=True)
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def adopt(self, folder: Path) -> None:
        self.folder = folder
        self._record.write(folder)

    def begin(self) -> None:
        """The first copy is of this very moment, so its summary no longer says that all is done."""
        if self._copier.ident is None:
            self.adopt(self.folder)
            with suppress(OSError):
                self._stage()
            self._copier.start()

    def send_now(self) -> None:
        with self._store.refusing("write to"):
            self._stage()
            self._send()

    def finish(
        self, give_up: Callable[[], bool], seconds: float | None, say: Callable[[str], None]
    ) -> Refusal | None:
        """Wait for the last upload, as long as the store has not failed for that many seconds."""
        self.begin()
        self._advanced = time.monotonic()
        self._ending.set()
        while self._copier.is_alive() and not give_up():
            if self._error and seconds and time.monotonic() - self._advanced > seconds:
                break
            self._copier.join(0.05)
            while not self.news.empty():
                say(str(self.news.get()))
        if self._record.is_sent or isinstance(self._error, TakenOver):
            return self._error if isinstance(self._error, TakenOver) else None
        cause = f": {self._error}" if self._error else "."
        return Refusal(f"the last upload to {self.url} did not finish{cause}")

    def close(self) -> None:
        """Let the next launch start at once."""
        if not self._closed.is_set():
            self._closed.set()
            self._turn.launch.ended = True
            (last := threading.Thread(target=self._beat_if_possible, daemon=True)).start()
            last.join(turns.SECONDS_BETWEEN_BEATS)

    def _beat_if_possible(self) -> None:
        with suppress(Exception), self._beating:
            self._turn.beat()

    def _keep_beating(self) -> None:
        while not self._closed.wait(turns.SECONDS_BETWEEN_BEATS):
            self._beat_if_possible()

    def _keep_copying(self) -> None:
        pause = 0.0
        while not self._closed.is_set():
            began, is_last = time.process_time(), self._ending.is_set() and self._staged is None
            try:
                if self._staged is None:
                    self._stage()
                self._send()
                if is_last:
                    self._record.is_sent = True
                    return self._record.write(self.folder)
            except TakenOver as refusal:
                self._error = refusal
                return self.news.put(refusal)
            except Exception as error:  # each store's library has kinds of its own
                # A file may vanish as it is set aside.
                if not self._error and (pause or self._staged is not None):
                    self.news.put(f"warning: can't write to {self.url}, and keep trying: {error}")
                self._error = error if pause or self._staged is not None else None
                pause = min(2 * pause + 1, _MOST_SECONDS_BETWEEN_TRIES)
                self._closed.wait(pause)
                # After a long outage, only the latest checkpoint is worth the upload.
                self._staged = self._staged if self._turn.launch.writer != self.token else None
                continue
            if self._error:
                self.news.put(f"{self.url} is up to date again.")
            self._error, pause = None, 0
            self._wait_for_a_change((time.process_time() - began) / _SHARE_OF_A_CPU)
        return None

    def _wait_for_a_change(self, at_least: float) -> None:
        due = time.monotonic() + _MOST_SECONDS_BETWEEN_COPIES
        if any(order(it) == 1 for it in self._sent):  # the first last.ckpt goes at once
            self._ending.wait(min(at_least, _MOST_SECONDS_BETWEEN_COPIES))
        while time.monotonic() < due and not self._ending.wait(_SECONDS_BETWEEN_LOOKS):
            saved = _versions(self.folder, "checkpoints").items()
            if any(order(name) < 3 and it != self._sent.get(name) for name, it in saved):
                return

    def _stage(self) -> None:
        """Set the changed files aside, in an order in which they fit each other."""
        outgoing, staged, seen = self.folder / ".outgoing", {}, set[str]()
        shutil.rmtree(outgoing, ignore_errors=True)
        for stage in range(4):
            versions = _versions(
                self.folder, ("summary.json", "checkpoints", "checkpoints", "")[stage]
            )
            for name in (it for it in versions if order(it) == stage and self._is_wanted(it)):
                seen.add(name)
                if versions[name] != self._sent.get(name):
                    _set_aside(self.folder / name, outgoing / name)
                    staged[name] = versions[name]
                if stage in (1, 2) and (name in staged or name not in self._shards):
                    self._note_shards(name, (outgoing if name in staged else self.folder) / name)
        if any(
            f"{it}/.metadata" not in seen
            for name, it in self._shards.items()
            if it and name in seen
        ):
            raise FileNotFoundError(
                "a checkpoint lacks its shards"
            )  # a save has just replaced that checkpoint
        self._staged = staged
        self._removed = {it for it in self._remote - seen if it.startswith("checkpoints/")}

    def _note_shards(self, name: str, path: Path) -> None:
        self._shards[name] = None
        with suppress(Refusal):
            if (self.folder / name).with_name(SHARDS).exists() and (shards := shards_of(path)):
                self._shards[name] = f"{name.rpartition('/')[0]}/{SHARDS}/{shards}"

    def _is_wanted(self, name: str) -> bool:
        """Other shards are still being written, or are those of previous.ckpt."""
        folder = name.rpartition("/")[0]
        is_a_shard = name.startswith("checkpoints/") and folder.split("/")[-2:-1] == [SHARDS]
        return not is_a_shard or folder in self._shards.values()

    def _send(self) -> None:
        staged, outgoing = self._staged or {}, self.folder / ".outgoing"
        if self._turn.launch.writer != self.token:
            self._turn.confirm()
            with self._beating:
                self._turn.launch.writer = self.token
                self._turn.beat()
        for name in sorted(staged, key=order, reverse=True):
            self._store.upload(name, outgoing / name, self._turn.confirm)
            self._sent[name], self._advanced = staged.pop(name), time.monotonic()
            self._remote.add(name)
        for name in sorted(self._removed, key=order):
            self._turn.confirm()
            self._store.remove(name)
            self._remote.discard(name)
            self._sent.pop(name, None)
        self._staged = None
        shutil.rmtree(outgoing, ignore_errors=True)


def _versions(folder: Path, part: str = "") -> Versions:
    """Links are left out, since they may lead anywhere."""
    inside = (Path(at, it) for at, _, names in os.walk(folder / part) for it in names)
    found = {}
    for path in (folder / part, *inside):
        name = path.relative_to(folder).as_posix()
        with suppress(FileNotFoundError):
            if is_copied(name) and path.is_file() and not path.is_symlink():
                stat = path.stat()
                found[name] = stat.st_size, stat.st_mtime_ns, stat.st_ino
    return found


def _set_aside(path: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":  # where a file that is open under any name can't be replaced
        with suppress(OSError):
            return place.hardlink_to(path)
    shutil.copyfile(path, place)
    return None
