"""best.ckpt and last.ckpt."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.nn.parameter import is_lazy

from ..config.layers import Config
from ..errors import Refusal
from ..project import short_path
from .folder import RunFolder, replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning copies from the temporary folder, so a kill can leave half a checkpoint."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if isinstance(saved := checkpoint.get(key), dict):
                named = {k: str(v) if isinstance(v, Path) else v for k, v in saved.items()}
                checkpoint = checkpoint | {key: {k: v for k, v in named.items() if _is_data(v)}}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


def _is_data(value: Any) -> bool:
    """Whether it loads with weights_only=True. The run's config says how to build the rest."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor, torch.dtype)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds, depending on where the damage is
        raise Refusal(
            f"{short_path(path)} is damaged, or holds objects that are not safe to load "
            f"({type(error).__name__})."
        ) from None
    return checkpoint


def require_fit(model: LightningModule, checkpoint: dict[str, Any], path: Path) -> None:
    """Only what exists already can be compared: a module may build more in its setup()."""
    for name, tensor in model.state_dict().items():
        saved = checkpoint["state_dict"].get(name)
        if is_lazy(tensor) or not isinstance(tensor, torch.Tensor) or not model.strict_loading:
            continue
        if saved is None or (
            saved.shape != tensor.shape and name in dict(model.named_parameters())
        ):
            raise Refusal(
                f"the model's {name} does not fit {short_path(path)}.",
                "leaving the model's architecture as it was trained",
            )


def check_resumable(path: Path, model: LightningModule, config: Config) -> int:
    """Returns the number of finished epochs."""
    checkpoint = read_checkpoint(path)
    require_fit(model, checkpoint, path)
    epochs: int = checkpoint["epoch"] + 1
    limit = config.values["trainer"].get("max_epochs")
    if limit not in (None, -1) and limit < epochs:
        raise Refusal(f"{config.label('trainer.max_epochs')} is {limit}, but {epochs} are done.")
    return epochs


class _Movable(ModelCheckpoint):
    """Remembers its best score when the run's folder has been moved."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        path = self.format_checkpoint_name({})
        paths = {"best_model_path": path, "kth_best_model_path": path, "dirpath": self.dirpath}
        scores = dict.fromkeys(
            [path] if state_dict["best_k_models"] else [], state_dict["kth_value"]
        )
        super().load_state_dict(state_dict | paths | {"best_k_models": scores})


# Lightning tells callbacks apart by class name, so these don't clash with a user's own.
class BestCheckpoint(_Movable):
    pass


class LastCheckpoint(_Movable):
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
