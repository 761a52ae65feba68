"""Find the checkpoints of a run that nothing needs. No torch is imported, and no code is run."""

import json
import os
import time
import zipfile
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ..errors import Refusal
from .atomic_write import partial_of
from .inputs import digest
from .plain_values import plain_values
from .run_folder import POSITION, RunFolder
from .shard_folders import unused_shards

_QUIET_SECONDS = 24 * 3600  # a lock may not be seen from another machine


def record_saved(folder: RunFolder, path: Path) -> None:
    """Note a file that one of the run's ModelCheckpoints has written, if it lies in the run."""
    root = folder.checkpoints.resolve()
    if (path := path.resolve()).is_relative_to(root) and (content := digest(path)):
        with folder.saved_files.open("a", encoding="utf-8") as record:
            print(json.dumps([path.relative_to(root).as_posix(), content]), file=record)


def _recorded(folder: RunFolder) -> dict[str, str]:
    found: dict[str, str] = {}
    with suppress(FileNotFoundError, ValueError, TypeError):  # a kill may have cut the last line
        for line in folder.saved_files.read_text(encoding="utf-8").splitlines():
            found.update([json.loads(line)])
    return found


def spare_checkpoints(folder: RunFolder) -> list[Path]:
    """Return the files that the run has written, and needs no longer.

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
    (remembered, best), recorded = _users_files(folder.last_checkpoint), _recorded(folder)

    def is_spare(path: Path) -> bool:
        name = path.relative_to(folder.checkpoints).as_posix()
        if any(it.endswith(f"/checkpoints/{name}") for it in best):
            return False
        if name in recorded:
            return digest(path) == recorded[name]
        if path == folder.previous_checkpoint:
            return not _is_whole(path) or POSITION in plain_values(path)
        left_by_a_kill = path in map(partial_of, (*needed, folder.previous_checkpoint))
        return left_by_a_kill or any(it.endswith(f"/checkpoints/{name}") for it in remembered)

    spare = sorted(filter(is_spare, others))
    shards = unused_shards(folder.checkpoints, without=spare)
    return [*spare, *(file for it in shards for file in sorted(it.iterdir()))]


def _is_whole(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # damage raises many kinds
        return archive.testzip() is None
    return False


def _users_files(last: Path) -> tuple[set[str], set[str]]:
    """Return the paths that the ModelCheckpoints remember, and the best of those that monitor."""
    states = plain_values(last).get("callbacks", {}).values()
    saved, best = set(), set()
    for state in (it for it in states if type(it) is dict):
        chosen = state.get("best_model_path")
        paths = [chosen, state.get("last_model_path"), *(state.get("best_k_models") or ())]
        saved |= {PureWindowsPath(str(it)).as_posix() for it in paths}  # which takes either slash
        best |= {PureWindowsPath(str(chosen)).as_posix()} if state.get("monitor") else set()
    return saved, best
