"""Find the checkpoints of a run that nothing needs. No torch is imported, and no code is run."""

import os
import pickle
import re
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal
from .run_folder import RunFolder

_QUIET_SECONDS = 24 * 3600  # a lock may not be seen from another machine


def spare_checkpoints(folder: RunFolder, named: Collection[str]) -> list[Path]:
    """Return the files that can go. `named` holds the texts of all runs' configs.

    Raises Refusal, with the reason, for a run that is better left alone.
    """
    needed = {folder.last_checkpoint, folder.best_checkpoint, folder.final_checkpoint}
    if folder.checkpoints.is_symlink():
        raise Refusal("its checkpoints/ is a link to another place")
    files = [
        Path(inside, name)
        for inside, _, names in os.walk(folder.checkpoints)
        for name in names
        if name.endswith((".ckpt", ".ckpt.partial"))
    ]
    links = [path for path in files if path.is_symlink()]
    if not (others := [path for path in files if path not in needed and path not in links]):
        return []
    if folder.read_summary().status == "running":
        written = max(path.lstat().st_mtime for path in (folder.summary, *files))
        if time.time() - written < _QUIET_SECONDS:
            raise Refusal("it has recorded no end, and may be running on another machine")
    for path in (
        path for path in sorted(needed) if path == folder.last_checkpoint or path.exists()
    ):
        if not _is_whole(path):
            raise Refusal(f"its {path.name} is missing or damaged, so the others may be needed")
    linked = {path.resolve() for path in links}
    best = _users_best(folder.last_checkpoint)
    return sorted(
        path
        for path in others
        if path.resolve() not in linked and path.name not in best
        if not _is_named(path, folder, named)
    )


def _is_named(path: Path, folder: RunFolder, named: Collection[str]) -> bool:
    """Tell whether a config names the file, from whatever working folder."""
    end = path.relative_to(folder.path.parent).as_posix()
    return any(
        text.replace("\\", "/").endswith(end) or os.path.realpath(text) == str(path.resolve())
        for text in named
    )


def _is_whole(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # damage raises many kinds
        return archive.testzip() is None
    return False


def _users_best(last: Path) -> set[str]:
    """Return the name of the best file of each ModelCheckpoint that monitors a metric."""
    try:
        with zipfile.ZipFile(last) as archive:
            name = next(it for it in archive.namelist() if it.endswith("/data.pkl"))
            states = _PlainValues(archive.open(name)).load().get("callbacks", {}).values()
    except Exception:  # as above
        raise Refusal(f"its {last.name} can't be read, so the others may be needed") from None
    return {
        re.split(r"[/\\]", str(state.get("best_model_path")))[-1]
        for state in states
        if type(state) is dict and state.get("monitor")
    }


class _Anything(dict[Any, Any]):
    """Stands in for each object, and takes whatever a pickle does to it."""

    def __init__(self, *_: Any, **__: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...
    def append(self, item: Any) -> None: ...
    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Anything

    def persistent_load(self, pid: Any) -> None:
        """Leave out the tensors' data."""
