"""Patches that keep a rank's writes and logs from the world, and note that it has tried."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from io import IOBase
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning.pytorch import LightningModule, Trainer

from ...common.project import absolute, short_path
from .repeated_writes import RepeatedWrites


class MutedWrites(RepeatedWrites):
    """Between `begin` and `end`, each `with` block writes to private copies of the user's files.

    Temporary files and the caches of libraries are written as usual.
    """

    def __init__(self) -> None:
        super().__init__(takes_over=False)
        self.files: Mapping[str, IOBase] = {}  # that were opened earlier
        self.takes_all_back = False  # even what goes to the private copies
        self.written: str | None = None
        self._thread: int | None = None
        self._redirected = ExitStack()

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        for name, file in self.files.items():
            is_copy = self._scratch and str(getattr(file, "name", "")).startswith(
                self._scratch.name
            )
            if not (file.closed or (is_copy and not self.takes_all_back)):
                self._redirect(name, file)

    def __exit__(self, *error: object) -> None:
        self._thread = None
        self._redirected.close()

    def _redirect(self, name: str, file: IOBase) -> None:
        file.flush()
        number, real = file.fileno(), os.dup(file.fileno())
        private = self._redirected.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        os.dup2(private.fileno(), number)

        def put_back() -> None:
            if not file.closed:
                file.flush()
                os.dup2(real, number)
            os.close(real)
            self.written = name if os.fstat(private.fileno()).st_size else self.written

        self._redirected.callback(put_back)

    def end(self, for_now: bool = False) -> None:
        super().end(for_now)
        if scratch := self._scratch:
            self._scratch = None
            scratch.cleanup()

    def _listen(self) -> None:
        pass

    def _private(self, path: Path) -> Path:
        thread, self._thread = self._thread, None
        try:
            return super()._private(path)
        finally:
            self._thread = thread

    def _is_active(self) -> bool:
        return super()._is_active() and self._thread == threading.get_ident()

    def _is_own(self, path: Path) -> bool:
        for parent, starts in (
            (Path(tempfile.gettempdir()), (tempfile.gettempprefix(), "torchinductor")),
            (Path.home(), "."),
        ):
            first = path.is_relative_to(parent) and path.relative_to(parent).parts[:1]
            if first and first[0].startswith(starts):
                return not Path.cwd().is_relative_to(parent / first[0])
        return path.is_relative_to(sys.prefix)

    def _place(self, name: Any, mode: str) -> Any:
        path = absolute(name)
        if set(mode) <= set("rbt") or self._is_own(path) or (path.exists() and not path.is_file()):
            return self._copies.get(path, name)
        self.written = short_path(path)
        if path not in self._copies:
            copy = self._private(path)
            if path.is_file() and "w" not in mode:
                shutil.copyfile(path, copy)
            self._copies[path] = copy
        return self._copies[path]

    def _make_folder(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        self._if_own(stock, name, *args, **kwargs)

    def _if_own(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_own(path := absolute(name)):
            stock(name, *args, **kwargs)
        elif not path.is_dir():
            self.written = short_path(path)

    def _rename(self, stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        if self._is_own(target := absolute(dst)):
            stock(src, dst, **kwargs)
        else:
            self.written = short_path(target)
            self._copies[target] = self._copies.get(absolute(src), absolute(src))


def logging_nothing(module: LightningModule) -> AbstractContextManager[Any]:
    return patch.object(module, "log", lambda *_, **__: None)


class MutedLoggers:
    """Within the block, and while `is_wanted`, the loggers only note that they are used."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.is_wanted, self.were_used = True, False

    def __enter__(self) -> None:
        self._real = self._trainer._loggers
        if self.is_wanted:
            self._trainer._loggers = [_StandIn(self, type(it)) for it in self._real]  # type: ignore[misc]

    def __exit__(self, *error: object) -> None:
        self._trainer._loggers = self._real


class _StandIn:
    def __init__(self, loggers: MutedLoggers, kind: type) -> None:
        self._loggers, self._kind = loggers, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> "_StandIn":
        self._loggers.were_used = True
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_StandIn":
        return self
