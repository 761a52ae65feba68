"""Patches of Python's file functions, for code that another process has run already.

Each further rank runs a script's own lines again, and so does a resume. They must not append to a
file twice, delete what the first pass has made, or fail because its folder is there.
"""

import builtins
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

from ...common.project import absolute


class RepeatedWrites:
    """From `begin` to `end`, what was there before stays as it is. New files are really made.

    `takes_over` is for a resume, whose process goes on as the only writer. It may write a file
    anew, and at `end` the files that it still has open become the real ones.
    """

    def __init__(self, takes_over: bool, within: Path | None = None) -> None:
        self._takes_over, self._pid = takes_over, os.getpid()
        self._made: dict[Path, None] = {}
        self._copies: dict[Path, Path] = {}
        self._open: list[tuple[IO[Any], Path]] = []
        self._scratch = tempfile.TemporaryDirectory(dir=within, ignore_cleanup_errors=True)
        self._patches: ExitStack | None = None
        sys.addaudithook(self._hear)

    def begin(self) -> None:
        if self._patches:
            return
        patches, self._pid, self._began = ExitStack(), os.getpid(), time.time()
        for (module, name), wrapper in self._wrappers().items():
            patches.enter_context(patch.object(module, name, self._wrap(module, name, wrapper)))
        self._patches = patches

    def _is_active(self) -> bool:
        return self._patches is not None and os.getpid() == self._pid

    def _wrappers(self) -> dict[tuple[Any, str], Callable[..., Any]]:
        return {
            (builtins, "open"): self._open_file,
            (io, "open"): self._open_file,
            (os, "mkdir"): self._make_folder,
            (shutil, "rmtree"): self._if_own,
            **{(os, name): self._if_own for name in ("remove", "unlink", "rename", "replace")},
        }

    def _wrap(self, module: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        stock = getattr(module, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            by_name = args and isinstance(args[0], str | os.PathLike)
            relative = any(kwargs.get(it) is not None for it in ("dir_fd", "src_dir_fd"))
            # A module that is imported meanwhile may keep this function for good.
            if not (self._is_active() and by_name) or relative:
                return stock(*args, **kwargs)
            return wrapper(stock, *args, **kwargs)

        return staticmethod(wrapped)  # like a built-in, it takes no `self` as a class's attribute

    def end(self) -> None:
        patches, self._patches = self._patches, None
        if patches:
            patches.close()
        while self._open:
            file, path = self._open.pop()
            if self._takes_over and not file.closed:
                file.flush()
                with path.open("ab") as real:
                    os.dup2(real.fileno(), file.fileno())
        self._copies.clear()

    def remove_strays(self, kept: Collection[Path] = ()) -> None:
        """Remove what only this process has made, such as a folder that is named by the time."""
        self.end()
        self._scratch.cleanup()
        for path in (it for it in reversed(self._made) if it not in kept):
            with suppress(OSError):  # a folder stays if anyone else has put something in it
                path.rmdir() if path.is_dir() else path.unlink()

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        creates = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT)
        named = creates and self._patches and isinstance(arguments[0], str | os.PathLike)
        if named and not os.path.lexists(arguments[0]):
            self._note(absolute(arguments[0]))

    def _note(self, path: Path) -> None:
        self._made[path] = None

    def _is_own(self, path: Path) -> bool:
        return any(it in self._made for it in (path, *path.parents))

    def _open_file(
        self, stock: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> IO[Any]:
        path, anew = absolute(name), "w" in mode or "x" in mode
        if set(mode) <= set("rbt") or self._is_own(path) or not path.is_file():
            return stock(self._copies.get(path, name), mode, *args, **kwargs)  # type: ignore[no-any-return]
        mode = mode.replace("x", "w")
        if anew and self._takes_over:
            self._made[path] = None
            return stock(name, mode, *args, **kwargs)  # type: ignore[no-any-return]
        copy = self._copies.get(path) or Path(tempfile.mkdtemp(dir=self._scratch.name), path.name)
        if "+" in mode and not anew and not copy.exists():
            shutil.copyfile(path, copy)
        if anew:  # it is read from there. What is appended, the real file has already.
            self._copies[path] = copy
        file: IO[Any] = stock(copy, mode, *args, **kwargs)
        self._open.append((file, path))
        return file

    def _make_folder(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_own(path := absolute(name)) or not path.is_dir():
            stock(name, *args, **kwargs)

    def _if_own(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        path = absolute(name)
        written_from_c = path.is_file() and path.stat().st_mtime > self._began
        if written_from_c or self._is_own(path):
            stock(name, *args, **kwargs)
