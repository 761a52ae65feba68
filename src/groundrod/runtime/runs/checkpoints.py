"""best.ckpt and last.ckpt."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from .folder import RunFolder, replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning copies from the temporary folder, so a kill can leave half a checkpoint."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


# Lightning tells callbacks apart by class name, so these don't clash with a user's own.
class BestCheckpoint(ModelCheckpoint):
    pass


class LastCheckpoint(ModelCheckpoint):
    """Separate from the best one, because `save_last` moves only when the best does."""


def checkpoint_callbacks(folder: RunFolder, run: dict[str, Any]) -> list[Callback]:
    shared: dict[str, Any] = {"dirpath": folder.checkpoints, "enable_version_counter": False}
    last = LastCheckpoint(filename="last", save_on_train_epoch_end=True, **shared)
    if run["monitor"] is None:
        return [last]
    return [
        BestCheckpoint(filename="best", monitor=run["monitor"], mode=run["mode"], **shared),
        last,
    ]
