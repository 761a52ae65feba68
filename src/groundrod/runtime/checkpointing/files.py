"""Write checkpoints whole, and read them safely."""

import os
import pickle
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ..config.secrets import Secrets
from ..errors import Refusal
from ..project import command_line, short_path
from ..safeguards.alarm import Alarm
from ..storage.atomic_write import partial_of, replacing
from ..storage.run_folder import RunFolder
from .background import writer
from .contents import from_store, to_store, unloadable_parts
from .numpy_data import pickled_by_numpy
from .position import POSITION

_PLAIN_OR_TRUSTED = (
    "saving tensors, NumPy arrays and plain values. If you trust a class: "
    "torch.serialization.add_safe_globals([...]) in your task's file"
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Renames a checkpoint into place. A kill during Lightning's own copy leaves half a file."""

    def __init__(self, folder: RunFolder | None, secrets: Secrets) -> None:
        self._folder, self._secrets = folder, secrets
        self._alarm = Alarm("warn")

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        checkpoint = to_store(checkpoint, self._secrets)
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        path, folder = Path(path), self._folder
        # The user's own files are written at once, as their code may go on to read one.
        often_saved = folder is not None and folder.owns(path) and path != folder.final_checkpoint
        with _explaining(path):
            path.parent.mkdir(exist_ok=True, parents=not often_saved)  # a deleted run stays deleted
            if often_saved:
                writer().save(checkpoint, path, partial(self._save, path))
            else:
                self._save(path, checkpoint)

    def _save(self, path: Path, checkpoint: dict[str, Any]) -> None:
        try:
            with _explaining(path), replacing(path) as file:
                torch.save(checkpoint, file)
                if self._folder and path == self._folder.last_checkpoint and path.exists():
                    _keep_as(path, self._folder.previous_checkpoint)
        except (pickle.PicklingError, AttributeError, TypeError):
            if not (parts := ", ".join(unloadable_parts(checkpoint, ()))):
                raise
            raise Refusal(f"{parts} can't be saved.", _PLAIN_OR_TRUSTED) from None
        if unsafe := _unsafe_globals(path):
            parts = ", ".join([*unloadable_parts(checkpoint, unsafe)][:5] or unsafe)
            problem = f"{parts} is not safe to load, so resume, eval and export will refuse it."
            self._alarm.warn(str(unsafe), problem, _PLAIN_OR_TRUSTED)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        writer().wait()
        with safe_globals(pickled_by_numpy()):
            return from_store(super().load_checkpoint(path, *args, **kwargs), self._secrets)

    def remove_checkpoint(self, path: str | Path) -> None:
        if not (self._folder and self._folder.owns(Path(path))):
            super().remove_checkpoint(path)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in the latter
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = " The one before it is whole." if os.path.exists(path) else ""  # noqa: PTH110
        raise Refusal(f"can't write the checkpoint {short_path(path)}: {cause}.{kept}") from None


def _keep_as(path: Path, other: Path) -> None:
    if not zipfile.is_zipfile(path):  # a damaged one must not replace a good one
        return
    staged = partial_of(other)
    staged.unlink(missing_ok=True)
    try:
        staged.hardlink_to(path)
    except (OSError, NotImplementedError):
        shutil.copyfile(path, staged)
    with suppress(PermissionError):  # Windows, while another program reads it
        staged.replace(other)
    staged.unlink(missing_ok=True)


def _unsafe_globals(path: Path) -> list[str]:
    with safe_globals(pickled_by_numpy()):
        return sorted(get_unsafe_globals_in_checkpoint(path))


def read_checkpoint(path: Path, secrets: Secrets | None = None) -> dict[str, Any]:
    """Load a checkpoint, or refuse it and name another that can be used."""
    if (checkpoint := read_if_whole(path)) is not None:
        return from_store(checkpoint, secrets or Secrets())
    unsafe = []
    with suppress(Exception):  # as in read_if_whole
        unsafe = _unsafe_globals(path)
    if unsafe:
        raise Refusal(
            f"{short_path(path)} holds objects that are not safe to load: {', '.join(unsafe)}.",
            "torch.serialization.add_safe_globals([...]) in your task's file, if you trust them",
        )
    problem = (
        "is damaged, or holds objects that are not safe to load" if path.exists() else "is missing"
    )
    raise Refusal(f"{short_path(path)} {problem}.", way_on_without(path))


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
    with suppress(Exception):  # torch raises many kinds, depending on where the damage is
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch itself ignores the checksums
        with safe_globals(pickled_by_numpy()):
            checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if intact and "state_dict" in checkpoint:
            return checkpoint
    return None
