"""Write checkpoints whole, read them safely, and keep the best."""

import os
import shutil
import zipfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch.nn.parameter import is_lazy

from ..errors import Refusal
from ..project import PACKAGE, python_module, shell_line, short_path
from .folder import RunFolder, replacing

_DATA = (type(None), bool, int, float, str, torch.Tensor, torch.dtype)
_COMPILED = "_orig_mod."  # what torch.compile's wrapper adds to a key


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning copies from the temporary folder, so a kill can leave half a checkpoint."""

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


def plain(value: Any) -> Any:
    """As data that loads with weights_only=True. The run's config says how to build the rest."""
    if type(value) in _DATA:
        return value
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, Mapping | Namespace):
        items = (vars(value) if isinstance(value, Namespace) else value).items()
        pairs = ((plain(name), item, plain(item)) for name, item in items)
        return {name: data for name, item, data in pairs if data is not None or item is None}
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return None


def read_checkpoint(path: Path) -> dict[str, Any]:
    if (checkpoint := _read(path)) is not None:
        return checkpoint
    folder, fix = RunFolder(path.parent.parent), None
    best = folder.best_checkpoint
    if path == folder.last_checkpoint and _read(folder.previous_checkpoint):
        words = ["resume", short_path(folder.path), "--from", folder.previous_checkpoint.name]
        fix = shell_line([*python_module(PACKAGE), *words])
    elif path != best and _read(best):
        fix = f"a new run from the best weights, with run.init_from={short_path(best)}"
    problem = "is damaged, or holds objects that are not safe to load"
    raise Refusal(f"{short_path(path)} {problem if path.exists() else 'is missing'}.", fix)


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(Exception):  # torch raises many kinds, depending on where the damage is
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch itself ignores the checksums
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if intact and "state_dict" in checkpoint:
            return checkpoint
    return None


def require_fit(model: LightningModule, checkpoint: dict[str, Any], path: Path) -> None:
    """Only what exists already can be compared: a module may build more in its setup()."""
    weights = dict(checkpoint["state_dict"])
    match_keys(model, weights)
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        saved = weights.get(name)
        if is_lazy(tensor) or not isinstance(tensor, torch.Tensor) or not model.strict_loading:
            continue
        if saved is None or (saved.shape != tensor.shape and name in parameters):
            raise Refusal(
                f"the model's {name} does not fit {short_path(path)}.",
                "leaving the model's architecture as it was trained",
            )


def match_keys(model: torch.nn.Module, weights: dict[str, Any], *_: Any) -> None:
    """A load hook: weights fit whether or not a part was wrapped by torch.compile."""
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    own = {name.replace(_COMPILED, ""): name for name in names}
    for name in list(weights):
        weights[own.get(name.replace(_COMPILED, ""), name)] = weights.pop(name)


class InitialWeights(Callback):
    """Once the module is whole, which may be only after its setup()."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checkpoint = read_checkpoint(self._path)
        require_fit(pl_module, checkpoint, self._path)
        trainer.strategy.load_model_state_dict(checkpoint, pl_module.strict_loading)


class BestCheckpoint(ModelCheckpoint):
    """A class of its own, because Lightning tells it from the user's by the class's name."""

    def __init__(self, folder: RunFolder, monitor: str, mode: str) -> None:
        super().__init__(
            folder.checkpoints, "best", monitor, mode=mode, enable_version_counter=False
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """From best.ckpt itself, which may be newer than last.ckpt, and may have been moved."""
        path = self.format_checkpoint_name({})
        state = (_read(Path(path)) or {}).get("callbacks", {}).get(self.state_key)
        if state:
            paths = {"best_model_path": path, "kth_best_model_path": path, "dirpath": self.dirpath}
            super().load_state_dict(state | paths | {"best_k_models": {path: state["kth_value"]}})
