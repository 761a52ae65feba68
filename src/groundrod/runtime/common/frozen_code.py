"""Keep code and configs as they are now, for trials and jobs that start later.

Each file is kept once, under its checksum, and a listing says where it stood. A process that has
the listing reads the copies under the files' own names. So whatever else lies beside them, such as
data, is found as usual.
"""

import builtins
import hashlib
import io
import json
import os
import secrets
import sys
import tokenize
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from . import audit_events
from .errors import Refusal
from .project import PACKAGE, SOURCE, short_path

VARIABLE = f"{PACKAGE.upper()}_FROZEN"  # the listing's path
_CODE, _LARGEST = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".jsonnet"), 2**22
_LARGEST_JSON = (
    2**16
)  # it is often data, so it counts only if it is small, and named or beside code
_MOST_FOLDERS, _ENTRIES_OF_DATA = 20_000, 200
_FOREIGN = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_SIGNS_OF_NO_CODE = {"pyvenv.cfg", "conda-meta", ".lock"}  # an environment, or a run

_copies: dict[str, Path] = {}  # by the file's real path
_notes: dict[str, Any] = {}
_executed: set[Path] = set()


def freeze(places: Iterable[Path], notes: dict[str, Any]) -> None:
    """Copy the code at these places, for this process and all that it starts."""
    parent = Path.cwd() if os.access(".", os.W_OK) else Path.home() / f".{PACKAGE}"
    home, files = parent / ".own-runs/code", {}  # not in runs/, which people share
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)  # the files may hold secrets
        (home / ".gitignore").write_text("*\n")
        for path in _code_files(places):
            with suppress(FileNotFoundError, PermissionError):
                files[os.path.realpath(path)] = _keep(home, path.read_bytes())
        listing = _keep(home, json.dumps({"files": files, "notes": notes}, sort_keys=True).encode())
    except OSError as error:
        raise Refusal(f"can't copy the code to {short_path(home)}: {error.strerror}.") from None
    os.environ[VARIABLE] = str(home / listing)
    apply()


def _keep(home: Path, content: bytes) -> str:
    if not (path := home / hashlib.sha256(content).hexdigest()[:24]).exists():
        (staged := home / secrets.token_hex(8)).write_bytes(content)
        staged.replace(path)
    return path.name


def _code_files(places: Iterable[Path]) -> Iterator[Path]:
    """Go through the shallow folders first, and leave out those that look like data."""
    waiting, seen = deque(sorted({it.resolve() for it in places})), {SOURCE / "runtime"}
    roots = {*waiting}
    while waiting and len(seen) < _MOST_FOLDERS:
        with suppress(OSError):
            if (path := waiting.popleft().resolve()) in seen:
                continue
            seen.add(path)
            if path.is_file() and _is_small(path):  # one that was named
                yield path
            entries = [*os.scandir(path)]
            code = [it for it in entries if it.name.endswith(_CODE) and it.is_file()]
            if path not in roots and _SIGNS_OF_NO_CODE & {it.name for it in entries}:
                continue
            is_few = len(entries) <= _ENTRIES_OF_DATA
            beside = [it for it in entries if code and is_few and it.name.endswith(".json")]
            yield from filter(_is_small, (Path(it.path) for it in code + beside if it.is_file()))
            if code or is_few:
                own = (it for it in entries if not it.name.startswith((".", *_FOREIGN)))
                waiting += sorted(Path(it.path) for it in own if it.is_dir() and _is_followed(it))


def _is_small(path: Path) -> bool:
    return path.stat().st_size <= (_LARGEST_JSON if path.suffix == ".json" else _LARGEST)


def _is_followed(folder: "os.DirEntry[str]") -> bool:
    """A link usually leads to data, unless it is a package."""
    return not folder.is_symlink() or os.path.exists(f"{folder.path}/__init__.py")  # noqa: PTH110


def apply() -> None:
    """Read the copies from now on, if this process was given a listing."""
    if _copies or not (name := os.environ.get(VARIABLE)):
        return
    try:
        listing = json.loads(Path(name).read_bytes())
    except OSError as error:
        problem = f"can't read the copy of the code in {Path(name).parent}: {error.strerror}."
        raise Refusal(problem, "giving the command again, in a folder that all nodes see") from None
    _copies.update({path: Path(name).with_name(it) for path, it in listing["files"].items()})
    _notes.update(listing["notes"])
    opening = partial(_open, io.open)
    for owner, attribute in ((builtins, "open"), (io, "open"), (tokenize, "_builtin_open")):
        setattr(owner, attribute, opening)
    io.open_code = partial(_open_code, io.open_code)  # by which runpy reads a script
    stock = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> Any:
        if copy := _copy_of(loader.path):  # never from the file's cache
            _executed.add(copy)
            return loader.source_to_code(copy.read_bytes(), loader.path)
        return stock(loader, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(0, _Deleted())
    audit_events.hear(("open", "os.rename"), _hear_writes)


def notes() -> dict[str, Any]:
    """Return what was noted as the code was frozen, or nothing if it wasn't."""
    return _notes


def is_file(path: str | os.PathLike[str]) -> bool:
    return _copy_of(path) is not None or os.path.isfile(path)  # noqa: PTH113


def may_be_kept(name: str | Path) -> bool:
    return str(name).endswith((*_CODE, ".json"))


def _copy_of(name: object) -> Path | None:
    if not (_copies and isinstance(name, str | Path) and may_be_kept(name)):
        return None
    copy = _copies.get(real := os.path.realpath(name))
    return None if copy is None or _mark_of_an_output(real, copy).exists() else copy


def _mark_of_an_output(real: str, copy: Path) -> Path:
    return copy.with_name(
        f"{copy.name}-written-{hashlib.sha256(os.fsencode(real)).hexdigest()[:24]}"
    )


def _hear_writes(event: str, arguments: tuple[Any, ...]) -> None:
    """What a run writes, and has not executed, is no code. All must then read the real file."""
    writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes and (copy := _copy_of(name := arguments[event != "open"])) and copy not in _executed:
        _mark_of_an_output(os.path.realpath(name), copy).touch()


def _open(stock: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "r" in mode and "+" not in mode and (copy := _copy_of(file)):
        sys.audit("open", file, mode, os.O_RDONLY)  # it is still one of the run's inputs
        opened = stock(copy, mode, *args, **kwargs)
        buffer = getattr(opened, "buffer", opened)
        getattr(buffer, "raw", buffer).name = os.fspath(file)
        return opened
    return stock(file, mode, *args, **kwargs)


def _open_code(stock: Callable[[str], Any], path: str) -> Any:
    if copy := _copy_of(path):
        _executed.add(copy)
    return stock(str(copy or path))


class _Deleted:
    """Finds the modules that are gone by now, as after a change of branch."""

    def __init__(self) -> None:
        self._folders = {str(it) for path in _copies for it in Path(path).parents}
        self._names = {Path(it).stem for it in (*_copies, *self._folders)}

    def find_spec(self, name: str, path: Sequence[str] | None, *_: Any) -> ModuleSpec | None:
        if (last := name.rpartition(".")[2]) not in self._names or name in sys.builtin_module_names:
            return None
        gone = []
        for entry in sys.path if path is None else path:
            home = Path(entry, last).absolute()
            for file in (home / "__init__.py", home.with_name(f"{last}.py")):
                if _copy_of(file):
                    return spec_from_file_location(name, file)
            if (spec := PathFinder.find_spec(name, [entry])) and spec.loader:
                return None
            gone += [str(home)] * (os.path.realpath(home) in self._folders and not home.exists())
        if not gone or PathFinder.find_spec(name, path):
            return None
        (spec := ModuleSpec(name, None)).submodule_search_locations = gone  # no __init__.py
        return spec
