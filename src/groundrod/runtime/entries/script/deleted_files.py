"""Keep what a fit has written and the script then deletes, for those who repeat its lines.

A further rank or a resume goes through the lines after a fit later than rank 0 first did. They may
load that fit's best checkpoint, and then delete or move it.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common import audit_events
from ...common.project import absolute

_CLOCKS_GRAIN = 0.05  # seconds. A file's time comes from a coarser clock.


class DeletedFiles:
    """Rank 0's. The copy of `/a/b` that follows fit 2 is `2/a/b`, with the drive left out."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._pid, self._keeps = os.getpid(), False
        self._fit_began = self._fit_ended = 0.0
        self._brought_back: dict[Path, int | None] = {}  # with a file's time
        audit_events.hear(("os.remove", "os.rename", "shutil.rmtree"), self._hear)

    def begin_fit(self, run: Path, number: int) -> None:
        self.take_away()
        self._folder, self._fit_began = run / ".deleted" / str(number), time.time() - _CLOCKS_GRAIN

    def end_fit(self) -> None:
        self._keeps, self._fit_ended = self._folder is not None, time.time()

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._keeps:
            return
        by_name = isinstance(arguments[0], str | os.PathLike) and arguments[-1] in (None, -1)
        if by_name and os.getpid() == self._pid:
            root = absolute(arguments[0])
            for path in (root, *root.rglob("*")):
                with suppress(OSError):  # which must not become the error of the script's call
                    self._keep(path)

    def _keep(self, path: Path) -> None:
        assert self._folder
        copy = self._folder / path.relative_to(path.anchor)
        is_the_fits = self._fit_began <= path.stat().st_mtime <= self._fit_ended
        if is_the_fits and path.is_file() and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)

    def bring_back(self) -> dict[Path, Path]:
        """Put the latest fit's files in place. Return the copies of those whose place is taken."""
        self._keeps, taken = False, {}
        for copy in filter(Path.is_file, self._folder.rglob("*")) if self._folder else ():
            assert self._folder
            path = Path(Path.cwd().anchor, copy.relative_to(self._folder))
            if path.exists():
                taken[path] = copy
                continue
            self._brought_back |= {it: None for it in path.parents[::-1] if not it.exists()}
            path.parent.mkdir(parents=True, exist_ok=True)
            self._brought_back[path] = shutil.copyfile(copy, path).stat().st_mtime_ns
        return taken

    def take_away(self) -> None:
        self._keeps = False
        while self._brought_back:
            with suppress(OSError):  # the script has deleted it again, or filled the folder
                path, written = self._brought_back.popitem()
                if written is None:
                    path.rmdir()
                elif path.stat().st_mtime_ns == written:
                    path.unlink()

    def forget(self) -> None:
        self.take_away()
        if self._folder:
            shutil.rmtree(self._folder.parent, ignore_errors=True)
