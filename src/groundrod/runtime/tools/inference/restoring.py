"""Build a stored run's task, and give it the weights of the run's chosen checkpoint."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.utilities.seed import isolate_rng

from ...adapter.checkpointing.reading import read_checkpoint
from ...adapter.checkpointing.shards import whole
from ...adapter.checkpointing.weights import require_fit
from ...adapter.lent_mesh import lend_mesh
from ...adapter.setup_draws import SetupDraws
from ...adapter.task import Task
from ...common.config import trust
from ...common.config.config import Config
from ...common.errors import Refusal, suggest
from ...common.project import short_path
from ...common.storage.run_folder import RunFolder
from ...entries.config_task import build_task
from ...entries.targets import check_targets


class RestoredTask:
    """The config has been checked."""

    def __init__(self, folder: RunFolder, checkpoint: Path, config: Config) -> None:
        self.task, self._path = build_task(config), checkpoint
        if folder.read_summary().had_mesh:
            lend_mesh(self.task.model)
        self._saved = read_checkpoint(checkpoint, config.secrets)  # the task's file may allow more
        require_fit(self.task.model, self._saved, checkpoint)

    def load_weights(self) -> None:
        """Do what a Trainer would, but without the data's setup()."""
        self._saved = whole(self._saved)
        model, data, weights = self.task.model, self.task.data, self._saved["state_dict"]
        model.configure_model()
        model.on_load_checkpoint(self._saved)
        try:
            if len(weights) > len(model.state_dict()):
                model.setup("predict")
            model.load_state_dict(weights, strict=model.strict_loading)
        except RuntimeError as error:
            raise Refusal(
                f"the model can't take {short_path(self._path)} without a Trainer: {error}",
                "building its layers in __init__, configure_model() or on_load_checkpoint()",
            ) from None
        if data and (state := self._saved.get(type(data).__qualname__)):
            data.load_state_dict(state)
        model.eval()


def place_for_an_export(folder: RunFolder, name: str | Path) -> Path:
    path = folder.path / name
    if path.is_file() and not trust.is_own_file(path):
        kept = path.rename(folder.of_launch(path, 2))
        print(f"note: the {path.name} that was there is now {kept.name}.", file=sys.stderr)
    return path


def chosen_checkpoint(folder: RunFolder, config: Config, name: str | None) -> Path:
    if name:
        if not (named := folder.checkpoint_named(name)).is_file():
            hint = suggest(name, (it.name for it in folder.checkpoints.glob("*.ckpt")))
            raise Refusal(f"{short_path(folder.path)} has no checkpoint {name}. {hint}")
        return named
    if (path := folder.chosen_checkpoint()) is None:
        off = config.trainer.get("enable_checkpointing") is False
        fix = "training again with trainer.enable_checkpointing=true" if off else None
        raise Refusal(f"{short_path(folder.path)} has no checkpoint.", fix)
    return path


def load_task(folder: RunFolder, config: Config, name: str | None) -> Task:
    """Restore the task in a process that is the user's, so leave its seeds and threads alone."""
    checkpoint = chosen_checkpoint(folder, config, name)
    seeds = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    try:
        with isolate_rng(include_cuda=torch.cuda.is_initialized()):
            check_targets(config)
            restored = RestoredTask(folder, checkpoint, config)
            restored.load_weights()
            SetupDraws(config.run.seed, folder.random, True).outside_a_trainer(vars(restored.task))
    finally:
        for name in seeds:
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in seeds.items() if value is not None})
    return restored.task


def with_attributes(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return AttributeDict({name: with_attributes(item) for name, item in values.items()})
