"""Keep a job that is no run away from the user's files, checkpoints and trackers."""

import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from ..adapter.checkpointing.users_files import UsersFiles
from ..adapter.compat.patching import replace
from ..adapter.compat.trainer import callbacks_of
from ..adapter.compat.undone_writes import UndoneWrites
from ..common.storage.run_folder import RunFolder
from .placement import listed
from .script.fitting import Muted


class ContainedFiles(UsersFiles):
    """Puts a checkpoint that the user's code saves elsewhere into the job's own folder."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._root = folder.path.resolve()

    def place(self, name: str | Path, is_writer: bool) -> str | Path:
        if "://" in str(name) or not Path(name).resolve().is_relative_to(self._root):
            name = self._root / "elsewhere" / Path(name).name
        return super().place(name, is_writer)


def contain_savers(trainer: Trainer) -> None:
    """Move the checkpoint callbacks into the Trainer's own folder, where they may delete files."""
    for number, saver in enumerate(
        it for it in callbacks_of(trainer) if isinstance(it, Checkpoint)
    ):
        folder, root = getattr(saver, "dirpath", None), Path(trainer.default_root_dir).resolve()
        if folder and not Path(folder).resolve().is_relative_to(root):
            saver.dirpath = str(root / f"elsewhere-{number}")  # type: ignore[attr-defined]


def local_loggers(given: Any, folder: str) -> Any:
    """Mute the loggers that may upload. The script's code may call on the others."""
    local = (CSVLogger, TensorBoardLogger, WandbLogger)  # the last is disabled
    return [
        it if isinstance(it, local) and "://" not in str(it.save_dir) else Muted(folder)
        for it in listed(given)
    ] or given


def contain_process(scratch: Path) -> None:
    """Disable W&B, and keep a journal by which `undo` takes back what is written from now on."""
    import wandb

    sys.dont_write_bytecode = True
    UndoneWrites(scratch).begin()
    init = wandb.init  # its argument would count for more than WANDB_MODE
    replace(wandb, "init", lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))
    replace(wandb, "login", lambda *_, **__: True)
