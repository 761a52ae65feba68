"""Find the checkpoints of a run that nothing needs. No torch is imported, and no code is run."""

import os
import pickle
import re
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ..errors import Refusal
from .run_folder import RunFolder

_QUIET_SECONDS = 24 * 3600  # a lock may not be seen from another machine
# Names that a program has given. A file with any other may be a copy that the user wants to keep.
_AUTOMATIC = re.compile(r"^previous\.ckpt$|\.partial$|(epoch|step)[=_-]?\d|=\d")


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
    if not (others := [path for path in files if path not in needed and not path.is_symlink()]):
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
    nearby = [*files, *folder.path.iterdir(), *folder.path.parent.iterdir(), *Path().iterdir()]
    linked = {os.path.realpath(path) for path in nearby if path.is_symlink()}
    saved, best = _users_files(folder.last_checkpoint)
    return sorted(
        path
        for path in others
        if path.name in saved or _AUTOMATIC.search(path.relative_to(folder.checkpoints).as_posix())
        if path.name not in best and os.path.realpath(path) not in linked
        if not any(_names(text, path, folder) for text in named)
    )


def _names(text: str, path: Path, folder: RunFolder) -> bool:
    """Tell whether a config's value may mean the file, from whatever working folder."""
    text = text.replace("\\", "/")
    if "${" in text:
        return path.as_posix().endswith(text.rpartition("}")[2])
    end = path.relative_to(folder.path.parent).as_posix()
    return text.endswith(end) or os.path.realpath(text) == os.path.realpath(path)


def _is_whole(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # damage raises many kinds
        return archive.testzip() is None
    return False


def _users_files(last: Path) -> tuple[set[str], set[str]]:
    """Return the names that the ModelCheckpoints remember, and the best of those that monitor."""
    try:
        with zipfile.ZipFile(last) as archive:
            name = next(it for it in archive.namelist() if it.endswith("/data.pkl"))
            states = _PlainValues(archive.open(name)).load().get("callbacks", {}).values()
    except Exception:  # as above
        raise Refusal(f"its {last.name} can't be read, so the others may be needed") from None
    saved, best = set(), set()
    for state in (it for it in states if type(it) is dict):
        chosen = state.get("best_model_path")
        paths = [chosen, state.get("last_model_path"), *(state.get("best_k_models") or ())]
        saved |= {PureWindowsPath(str(it)).name for it in paths}  # which takes either slash
        best |= {PureWindowsPath(str(chosen)).name} if state.get("monitor") else set()
    return saved, best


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
