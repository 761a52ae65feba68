"""The plugin through which the Trainer writes checkpoints whole, and reads them."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from ...common.config import trust
from ...common.config.secrets import Secrets
from ...common.errors import Refusal
from ...common.project import short_path
from ...common.storage.atomic_write import link_or_copy, partial_of, replacing
from ...common.storage.run_folder import SHARDS, RunFolder
from ...common.storage.shard_folders import remove_unused_shards
from . import reading, shards
from .background import writer
from .contents import (
    from_store,
    to_store,
    unpicklable_parts,
    with_picklable_settings,
    with_stand_ins,
)

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Renames a checkpoint into place. A kill during Lightning's own copy leaves half a file."""

    def __init__(self, folder: RunFolder | None, secrets: Secrets) -> None:
        self._folder, self._secrets = folder, secrets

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
        with explaining(path):
            path.parent.mkdir(exist_ok=True, parents=not often_saved)  # a deleted run stays deleted
            if SHARDS in checkpoint:  # the rest is small, and the earlier shards must outlast it
                writer().finish()
                self._save(path, checkpoint)
                remove_unused_shards(path.parent)
            elif often_saved:
                writer().save(checkpoint, path, partial(self._save, path))
            else:
                self._save(path, checkpoint)

    def _save(self, path: Path, checkpoint: dict[str, Any]) -> None:
        with suppress(*_UNPICKLABLE):
            return self._write(path, checkpoint)
        checkpoint = with_picklable_settings(checkpoint)
        if parts := ", ".join(unpicklable_parts(checkpoint)):
            raise Refusal(f"{parts} can't be saved.", "saving only what pickle can")
        return self._write(path, checkpoint)

    def _write(self, path: Path, checkpoint: dict[str, Any]) -> None:
        stored = with_stand_ins(checkpoint, Secrets.of_variables())
        with explaining(path), replacing(path) as file:
            torch.save(stored, file)
            file.flush()
            if stored is not checkpoint or reading.holds_objects(partial_of(path)):
                trust.remember_file(partial_of(path))  # before a resume can find it
            # A damaged one must not replace a good one.
            if self._folder and path == self._folder.last_checkpoint and zipfile.is_zipfile(path):
                link_or_copy(path, self._folder.previous_checkpoint)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        return shards.whole(self.load_without_shards(path, map_location, weights_only))

    def load_without_shards(
        self, path: str | Path, map_location: Any, weights_only: bool | None
    ) -> dict[str, Any]:
        writer().wait()
        weights_only = weights_only is not False and reading.weights_only(path)
        with reading.harmless_classes():
            checkpoint = super().load_checkpoint(path, map_location, weights_only)
        return shards.located(from_store(checkpoint, self._secrets, path), Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        if not (self._folder and self._folder.owns(Path(path))):
            super().remove_checkpoint(path)


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in the latter
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = " The one before it is whole." if os.path.exists(path) else ""  # noqa: PTH110
        raise Refusal(f"can't write the checkpoint {short_path(path)}: {cause}.{kept}") from None
