"""Notice which of the user's modules a run imports, and which files it reads as it sets up."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from traceback import walk_stack
from typing import Any

from ..common import audit_events
from ..common.config.tree import leaves
from ..common.project import SOURCE, absolute
from ..common.protocol.channel import tell
from ..common.protocol.messages import Read
from ..common.user_code import is_users_file

_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr", sys.prefix, sys.base_prefix)
_MOST_FILES = 200

_EVENTS = {"exec", "os.rename", "open", "os.listdir", "os.scandir"}


class ReadFiles:
    def __init__(self) -> None:
        self._read: dict[str, None] | None = None  # in their order; None while nothing is noted
        self._written: set[str] = set()
        self._told: set[str] = set()  # those of them that `report_written` has sent
        self._named: dict[str, int | None] = {}  # when each had last changed, at the last report
        self._run_by_path: set[str] = set()
        self._before = set(sys.modules)  # which a parent has reported, if they are the task's
        audit_events.hear(_EVENTS, self._hear)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._stop)

    def _stop(self) -> None:
        self._read = None

    def begin(self) -> None:
        self._read = self._read or {}

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and self._read is not None:
            callers = islice(walk_stack(sys._getframe()), 5)
            if all(it.f_code.co_name != "_load_unlocked" for it, _ in callers):  # it is no import
                self._run_by_path.add(getattr(arguments[0], "co_filename", "<>"))
        if event == "os.rename" and isinstance(arguments[1], str | os.PathLike):
            self._written.add(os.path.abspath(arguments[1]))  # noqa: PTH100
        if event not in ("open", "os.listdir", "os.scandir"):
            return
        if not isinstance(arguments[0], str | os.PathLike):
            return
        caller = sys._getframe(1).f_back
        if caller and "<frozen importlib" in caller.f_code.co_filename:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._written.add(os.path.abspath(arguments[0]))  # noqa: PTH100
        elif self._read is not None:
            self._read[os.path.abspath(arguments[0])] = None  # noqa: PTH100

    def written(self) -> set[Path]:
        return {*map(absolute, self._written)}

    def report_written(self) -> None:
        """Tell of new outputs as they come, since the run may be cut short."""
        if len(self._written) > len(self._told):
            new = self._written.copy() - self._told
            self._told |= new
            tell(Read({}, [], [*map(absolute, new)]))

    def report_at_the_end(self) -> None:
        """A named file that has changed since training ended was written by a library in C."""
        self._written |= {it for it, then in self._named.items() if _changed_at(it) != then}
        self.report()

    def report(self, task: dict[str, Any] | None = None) -> None:
        """Tell the supervisor what was read since `begin`, and note no more."""
        read, self._read = self._read or {}, None
        # A library in C opens its files unheard, so those that `task` names count too.
        values = (value for _, value in leaves(task or {}))
        named = [it for it in values if isinstance(it, str) and os.path.isfile(it)]  # noqa: PTH113
        self._named = {it: _changed_at(it) for it in (*self._named, *named)}
        written = self.written()
        by_path = [it for it in sorted(self._run_by_path) if is_users_file(it)]
        files = {*map(absolute, by_path)}
        modules = {name: it for name, it in _users_modules(self._before).items() if it not in files}
        modules |= {name: it for name, it in _script().items() if it in files}
        data = [
            it for it in _data([*by_path, *named, *read], written) if it not in modules.values()
        ]
        tell(Read(modules, data, [*written]))


@cache
def read_files() -> ReadFiles:
    return ReadFiles()


def _users_modules(known: set[str]) -> dict[str, Path]:
    found = {}
    for name in [name for name in list(sys.modules) if name not in known]:
        spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
        file = getattr(spec, "origin", None) if getattr(spec, "name", None) == name else None
        if isinstance(file, str) and file.endswith(".py"):
            found[name] = absolute(file)
    return {k: it for k, it in found.items() if is_users_file(str(it))}


def _script() -> dict[str, Path]:
    """Return the main module, under the name by which it would be imported."""
    main = vars(sys.modules["__main__"])
    file = absolute(main.get("__file__") or "")
    name = file.stem if file.suffix == ".py" and "." not in file.stem else "__script__"
    return {getattr(main.get("__spec__"), "name", name): file}


def _changed_at(name: str) -> int | None:
    with suppress(OSError):
        return Path(name).stat().st_mtime_ns
    return None


def _data(names: list[str], written: set[Path]) -> list[Path]:
    """Return the files and the listed folders that hold data. A folder stands for its files."""
    outputs = {folder for path in written for folder in (path, *path.parents)}
    outputs |= {folder for path in (Path.cwd(), SOURCE) for folder in (path, *path.parents)}
    outputs |= {*map(absolute, sys.path)}  # which are listed in the search for packages
    found: dict[Path, None] = {}
    for path in map(absolute, names):
        if len(found) >= _MOST_FILES:
            break
        with suppress(OSError, ValueError):
            if path not in outputs and found.keys().isdisjoint(path.parents) and _is_data(path):
                found[path] = None
    return [*found]


def _is_data(path: Path) -> bool:
    at_home = path.is_relative_to(Path.cwd()) and not path.is_relative_to(sys.prefix)
    if path.suffix == ".pyc" or (not at_home and any(map(path.is_relative_to, _SYSTEM))):
        return False
    hidden = any(part.startswith(".") or part.endswith("-info") for part in _own_parts(path))
    return not hidden and (path.is_file() or path.is_dir()) and is_users_file(str(path))


def _own_parts(path: Path) -> Iterator[str]:
    """Yield the parts of a path that the working folder does not share."""
    return (it.name for it in (path, *path.parents) if not Path.cwd().is_relative_to(it))
