"""Patches of the file functions, for a script that is only tried, and may be killed at any time."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.project import absolute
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

    def _is_active(self) -> bool:
        return self._patches is not None

    def _wrappers(self) -> dict[tuple[Any, str], Callable[..., Any]]:
        return super()._wrappers() | {(os, name): self._link for name in ("symlink", "link")}

    def _note(self, path: Path) -> None:
        if not any(map(path.is_relative_to, self._free)):
            super()._note(Path(os.path.realpath(path.parent), path.name))
            os.write(self._journal, f"{json.dumps(str(path))}\n".encode())

    def _is_own(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))  # a new link may lead to the user's files
        return any(map(real.is_relative_to, self._free)) or super()._is_own(real)

    def _link(self, stock: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not os.path.lexists(dst):
            self._note(absolute(dst))
            stock(src, dst, *args, **kwargs)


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
