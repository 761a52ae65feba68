"""Patches of Python's file functions, for code that another process has run already.

Each further rank runs a script's own lines again, and so does a resume. They must not append to a
file twice, delete what the first pass has made, or fail because its folder is there.
"""

import builtins
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

from ...common import audit_events
from ...common.project import absolute
from . import native_writes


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
        self._within = within
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._patches: ExitStack | None = None
        self._listen()
        native_writes.hear_native_writes()

    def _listen(self) -> None:
        self._folder()  # now, or it would be taken for one of the user's
        audit_events.hear(("os.mkdir", "open"), self._hear)

    def _folder(self) -> str:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(
            dir=self._within, ignore_cleanup_errors=True
        )
        return self._scratch.name

    def begin(self) -> None:
        if self._patches:
            return
        patches, self._pid = ExitStack(), os.getpid()
        for (module, name), wrapper in self._wrappers().items():
            patches.enter_context(patch.object(module, name, self._wrap(module, name, wrapper)))
        self._patches = patches

    @contextmanager
    def for_hooks_that_have_run(self, wanted: bool = True) -> Iterator[None]:
        """A fit without batches calls them again, with less to write than they had."""
        if not wanted:
            yield
            return
        takes_over, made, self._takes_over, self._made = self._takes_over, self._made, False, {}
        self.begin()
        try:
            yield
        finally:
            self.end(for_now=True)
            self._takes_over, self._made = takes_over, made | self._made

    def read_in_place(self, copies: Mapping[Path, Path]) -> None:
        """Until `end`, whoever opens one of these files gets its copy."""
        self._copies.update(copies)

    def _is_active(self) -> bool:
        return self._patches is not None and os.getpid() == self._pid

    def _wrappers(self) -> dict[tuple[Any, str], Callable[..., Any]]:
        return {
            (builtins, "open"): self._open_file,
            (io, "open"): self._open_file,
            (os, "mkdir"): self._make_folder,
            (shutil, "rmtree"): self._if_own,
            **{(os, name): self._if_own for name in ("remove", "unlink", "rmdir")},
            **{(os, name): self._rename for name in ("rename", "replace")},
            (native_writes, "destination"): self._open_natively,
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

    def end(self, for_now: bool = False) -> None:
        """`for_now` says that more lines will be repeated, so the open files remain copies."""
        patches, self._patches = self._patches, None
        if patches:
            patches.close()
        while self._open and not for_now:
            file, path = self._open.pop()
            if not file.closed:
                file.flush()
                with path.open("ab") as real:
                    os.dup2(real.fileno(), file.fileno())
        self._copies.clear()

    def remove_strays(self, kept: Collection[Path] = ()) -> None:
        """Remove what only this process has made, such as a folder that is named by the time."""
        self.end()
        if self._scratch:
            self._scratch.cleanup()
        for path in (it for it in reversed(self._made) if it not in kept):
            with suppress(OSError):  # a folder stays if anyone else has put something in it
                path.rmdir() if path.is_dir() else path.unlink()

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        creates = event == "os.mkdir" or arguments[2] & os.O_CREAT
        named = creates and self._patches and isinstance(arguments[0], str | os.PathLike)
        if named and not os.path.lexists(arguments[0]):
            self._note(absolute(arguments[0]))

    def _note(self, path: Path) -> None:
        self._made[path] = None

    def _is_own(self, path: Path) -> bool:
        return any(it in self._made for it in (path, *path.parents))

    def _place(self, name: Any, mode: str) -> Any:
        """Return the file to open in place of the one that is named."""
        path, anew = absolute(name), "w" in mode or "x" in mode
        if set(mode) <= set("rbt") or self._is_own(path) or not path.is_file():
            return self._copies.get(path, name)
        if anew and self._takes_over:
            self._made[path] = None
            return path
        copy = self._copies.get(path) or self._private(path)
        if "+" in mode and not anew and not copy.exists():
            shutil.copyfile(path, copy)
        if anew:  # it is read from there. What is appended, the real file has already.
            self._copies[path] = copy
        return copy

    def _private(self, path: Path) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder()), path.name)

    def _open_file(
        self, stock: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> IO[Any]:
        if (place := self._place(name, mode)) is not name:
            mode = mode.replace("x", "w")
        file: IO[Any] = stock(place, mode, *args, **kwargs)
        if self._takes_over and place is not name and place != absolute(name):
            self._open.append((file, absolute(name)))
        return file

    def _open_natively(self, stock: Any, name: Any, mode: str) -> Any:
        """A resume gets no copy, which `end` could not swap for the real file."""
        return stock(name if self._takes_over and mode != "w" else self._place(name, mode), mode)

    def _make_folder(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_own(path := absolute(name)) or not path.is_dir():
            stock(name, *args, **kwargs)

    def _if_own(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_own(absolute(name)):
            stock(name, *args, **kwargs)

    def _rename(self, stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._copies.get(absolute(src), absolute(src)), absolute(dst)
        own = self._is_own(source)
        taken = os.path.lexists(target) and not self._is_own(target)
        if not source.is_file() and (taken or not own):
            return
        if taken and not (own and self._takes_over):
            self._copies[target] = target = self._private(target)
        for path in (source, *source.rglob("*")):
            self._note(target / path.relative_to(source))
        if not own:
            shutil.copyfile(source, target)
        elif source.stat().st_dev == target.parent.stat().st_dev or source.is_dir():
            stock(source, target)
        else:
            shutil.copyfile(source, target)
            source.unlink()
