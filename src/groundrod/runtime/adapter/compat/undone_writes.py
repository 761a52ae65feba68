"""Patches of the file functions, for a script that is only tried, and may be killed at any time."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from shutil import copyfile
from tempfile import mkdtemp
from typing import Any

import torch

from ...common.project import absolute
from .patching import replace
from .repeated_writes import RepeatedWrites

_JOURNALS = "made-*"
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")


class UndoneWrites(RepeatedWrites):
    """Holds for the life of this process and its forks. `undo` removes what they have made.

    `scratch` and the caches of libraries are written to as usual.
    """

    def __init__(self, scratch: Path) -> None:
        super().__init__(takes_over=False, within=scratch)
        caches = [os.path.expanduser("~/.cache"), *filter(None, map(os.environ.get, _CACHES))]  # noqa: PTH111
        apart = (it for it in map(absolute, caches) if not Path.cwd().is_relative_to(it))
        self._free = [scratch, scratch.resolve(), *apart]
        journal = scratch / _JOURNALS.replace("*", str(os.getpid()))
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        replace(torch, "save", partial(_save_by_python, torch.save))

    def _is_active(self) -> bool:
        return self._patches is not None

    def _wrappers(self) -> dict[tuple[Any, str], Callable[..., Any]]:
        own: dict[str, Callable[..., Any]]
        own = {"rename": self._rename, "replace": self._rename, "rmdir": self._if_own}
        own |= {"symlink": self._link, "link": self._link}
        return super()._wrappers() | {(os, name): it for name, it in own.items()}

    def _note(self, path: Path) -> None:
        if not any(map(path.is_relative_to, self._free)):
            super()._note(Path(os.path.realpath(path.parent), path.name))
            os.write(self._journal, f"{json.dumps(str(path))}\n".encode())

    def _is_own(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))  # a new link may lead to the user's files
        return any(map(real.is_relative_to, self._free)) or super()._is_own(real)

    def _if_own(self, stock: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        """A file that has just changed may be that of a run beside this process."""
        if self._is_own(absolute(name)):
            stock(name, *args, **kwargs)

    def _link(self, stock: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not os.path.lexists(dst):
            self._note(absolute(dst))
            stock(src, dst, *args, **kwargs)

    def _rename(self, stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._copies.get(absolute(src), absolute(src)), absolute(dst)
        if os.path.lexists(target) and not self._is_own(target):
            if not source.is_file():
                return
            self._copies[target] = target = Path(mkdtemp(dir=self._scratch.name), target.name)
        if not self._is_own(source) and not source.is_file():
            return
        for path in (source, *source.rglob("*")):
            self._note(target / path.relative_to(source))
        if not self._is_own(source):
            copyfile(source, target)
        elif source.stat().st_dev == target.parent.stat().st_dev or source.is_dir():
            stock(source, target)
        else:
            copyfile(source, target)
            source.unlink()


def _save_by_python(
    stock: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any
) -> None:
    """Given a name, torch would open the file in C++."""
    if not isinstance(f, str | os.PathLike):
        return stock(obj, f, *args, **kwargs)
    with Path(f).open("wb") as file:
        return stock(obj, file, *args, **kwargs)


def undo(scratch: Path) -> bool:
    """Remove what the ended processes have made, and tell whether there was anything."""
    made: set[Path] = set()
    for journal in scratch.glob(_JOURNALS):
        made.update(Path(json.loads(line)) for line in journal.read_text("ascii").splitlines())
        journal.unlink()
    found = [it for it in made if os.path.lexists(it)]
    for path in sorted(found, reverse=True):
        with suppress(OSError):  # a folder stays if anyone else has put something in it
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
    return bool(found)
