"""Read checkpoints. One that needs more than plain data must be one's own, or be trusted."""

import pickle
import zipfile
from argparse import Namespace
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals, skip_data

from ...common.config import trust
from ...common.config.secrets import Secrets
from ...common.errors import Refusal, first_few
from ...common.project import command_line, short_path
from ...common.storage.run_folder import POSITION, RunFolder
from ...parallel.rounds import Step
from . import shards
from .contents import from_store
from .migration import migrate
from .numpy_data import pickled_by_numpy

_MOST_NAMED = 5


def harmless_classes() -> AbstractContextManager[None]:
    """Let `weights_only=True` load arrays, namespaces and paths, those of another system too."""
    paths = [
        (Path, f"{module}.{system}Path")
        for module in ("pathlib", "pathlib._local")  # the latter in Python 3.13
        for system in ("Posix", "Windows")
    ]
    return safe_globals([*pickled_by_numpy(), *paths, Namespace])


def holds_objects(path: Path) -> bool:
    """Tell whether `weights_only=True` refuses the file. Its tensors are not read."""
    try:
        with skip_data():  # not mmap, which on Windows would keep the file from being renamed
            torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds, depending on where a file is damaged
        return isinstance(error, pickle.UnpicklingError)
    return False


def weights_only(path: str | Path | None) -> bool:
    """Return the `weights_only` with which to load the file."""
    return not (path and holds_objects(Path(path)) and trust.may_run(Path(path)))


def read_checkpoint(path: Path, secrets: Secrets | None = None) -> dict[str, Any]:
    """Load a checkpoint without its shards, or refuse it and name another that can be used."""
    if (checkpoint := read_if_whole(path)) is not None:
        migrate(checkpoint, path.parent.parent, last_values={})
        return shards.located(from_store(checkpoint, secrets or Secrets(), path), path)
    if not (_is_intact(path) and holds_objects(path)):
        problem = "is damaged, or is not safe to load" if path.exists() else "is missing"
        raise Refusal(f"{short_path(path)} {problem}.", way_on_without(path))
    if trust.may_run(path):
        try:
            _load(path)
        except Exception as error:  # whatever the classes in it raise
            problem = f"{short_path(path)} holds an object that can't be made again: {error!r}."
            raise Refusal(problem, "the code and packages that the run had") from None
        raise Refusal(f"{short_path(path)} is no checkpoint of Lightning's.")
    names = []
    with suppress(Exception), harmless_classes():
        names = sorted(get_unsafe_globals_in_checkpoint(path))
    listed = f": {first_few(names, _MOST_NAMED)}" if names else ""
    raise Refusal(
        f"{short_path(path)} holds objects that are not safe to load{listed}. Loading them runs "
        "code, and this copy of the project has no record of having written the file.",
        "--trust, or trust=True in load(), if you trust whoever made it",
    )


def saved_step(path: Path) -> tuple[Step, int] | None:
    """Return the step of a checkpoint that has been checked, and its ranks. No tensor is read."""
    safely = weights_only(path)
    with skip_data(), harmless_classes():
        checkpoint = torch.load(path, map_location="cpu", weights_only=safely)
    migrate(checkpoint, path.parent.parent, last_values={})
    position = checkpoint.get(POSITION)
    return (Step(**position["step"]), len(position["ranks"])) if position else None


def way_on_without(path: Path) -> str | None:
    """Say how to go on with the other checkpoints of a run."""
    folder = RunFolder(path.parent.parent)
    if path == folder.last_checkpoint and POSITION in (
        read_if_whole(folder.previous_checkpoint) or ()
    ):
        return command_line("resume", short_path(folder.path), "--from", "previous.ckpt")
    others = (folder.best_checkpoint, folder.last_checkpoint, folder.previous_checkpoint)
    whole = next((other for other in others if other != path and read_if_whole(other)), None)
    if whole and path in (folder.final_checkpoint, folder.best_checkpoint):
        return f"moving it away, so that {whole.name} is used"
    return (
        f"a new run from other weights, with run.init_from={short_path(whole)}" if whole else None
    )


def read_if_whole(path: Path) -> dict[str, Any] | None:
    with suppress(Exception):  # as in holds_objects
        if _is_intact(path) and "state_dict" in (checkpoint := _load(path)):
            return checkpoint if shards.are_there(checkpoint, path) else None
    return None


def _is_intact(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None  # torch itself ignores the checksums
    return False


def _load(path: Path) -> dict[str, Any]:
    safely = weights_only(path)
    with harmless_classes():
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=safely)
    return checkpoint
