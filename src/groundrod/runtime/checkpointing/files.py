"""Write checkpoints whole, and read them safely."""

import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection

from ..errors import Refusal
from ..project import command_line, short_path
from ..storage.atomic_write import replacing
from ..storage.run_folder import RunFolder
from .plain_data import plain


class AtomicCheckpointIO(TorchCheckpointIO):
    """Renames a checkpoint into place. A kill during Lightning's own copy leaves half a file."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        path, folder = Path(path), RunFolder(Path(path).parent.parent)
        try:
            path.parent.mkdir(exist_ok=True, parents=path != folder.last_checkpoint)
            with replacing(path) as file:
                torch.save(_loadable(checkpoint), file)
                if path == folder.last_checkpoint and path.exists():
                    _keep_as(path, folder.previous_checkpoint)
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in the latter
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            kept = " The one before it is whole." if os.path.exists(path) else ""  # noqa: PTH110
            raise Refusal(
                f"can't write the checkpoint {short_path(path)}: {cause}.{kept}"
            ) from None
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            rank_zero_warn(
                f"The checkpoint holds {', '.join(sorted(unsafe))}, so it can't be resumed. Save "
                "tensors and plain values, or call torch.serialization.add_safe_globals."
            )


def _keep_as(path: Path, other: Path) -> None:
    if not zipfile.is_zipfile(path):  # a damaged one must not replace a good one
        return
    staged = other.with_name(f".{other.name}.partial")
    staged.unlink(missing_ok=True)
    try:
        staged.hardlink_to(path)
    except (OSError, NotImplementedError):
        shutil.copyfile(path, staged)
    with suppress(PermissionError):  # Windows, while another program reads it
        staged.replace(other)
    staged.unlink(missing_ok=True)


def _loadable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    result = {}
    for key, value in checkpoint.items():
        if key.endswith("hyper_parameters"):
            result[key] = plain(value)
        elif key == "state_dict":
            result[key] = value
        elif not key.endswith("hparams_type"):  # such as a learning rate that came from np.cos
            result[key] = apply_to_collection(value, (np.generic, Path), plain)
    return result


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint, or refuse it and name another that can be used."""
    if (checkpoint := read_if_whole(path)) is not None:
        return checkpoint
    folder, fix, unsafe = RunFolder(path.parent.parent), None, []
    best = folder.best_checkpoint
    if path == folder.last_checkpoint and read_if_whole(folder.previous_checkpoint):
        words = ["resume", short_path(folder.path), "--from", folder.previous_checkpoint.name]
        fix = command_line(*words)
    elif path != best and read_if_whole(best):
        fix = f"a new run from the best weights, with run.init_from={short_path(best)}"
    with suppress(Exception):  # as in read_if_whole
        unsafe = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    if unsafe:
        raise Refusal(
            f"{short_path(path)} holds objects that are not safe to load: {', '.join(unsafe)}.",
            "torch.serialization.add_safe_globals([...]) in your task's file, if you trust them",
        )
    problem = "is damaged, or holds objects that are not safe to load"
    raise Refusal(f"{short_path(path)} {problem if path.exists() else 'is missing'}.", fix)


def read_if_whole(path: Path) -> dict[str, Any] | None:
    with suppress(Exception):  # torch raises many kinds, depending on where the damage is
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch itself ignores the checksums
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if intact and "state_dict" in checkpoint:
            return checkpoint
    return None
